"""The files of a skill: listing them, reading them and running them, and nothing outside their folder."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from trouper.actors.plugins.text_files import check_line_endings, read_text
from trouper.actors.tools.isolation import Died, Raised, pools
from trouper.environment import without_secrets
from trouper.errors import UsageError, how_it_ended

_MOST_LISTED = 1000
_MOST_BYTES = 16 * 2**20
_CHARS_AT_ONCE = 40_000
_OUTPUT_BYTES = 20_000  # From its start, and as many from its end.
_INTERPRETERS = {".py": sys.executable, ".sh": "bash", ".js": "node", ".mjs": "node"}


class SkillFolder:
    def __init__(self, root: Path, script_timeout: float) -> None:
        self.root = root.resolve()
        self._script_timeout = script_timeout
        files = [each for each in islice(self._files(), _MOST_LISTED) if each.name.upper() != "SKILL.MD"]
        self.has_files = bool(files)
        self.has_scripts = (root / "scripts").is_dir() or any(map(_command, files))

    def names(self) -> list[str]:
        names = [each.relative_to(self.root).as_posix() for each in islice(self._files(), _MOST_LISTED + 1)]
        return names[:_MOST_LISTED] + ["[There are more.]"] * (len(names) > _MOST_LISTED)

    def read(self, name: str, offset: int) -> str:
        text, end = read_text(self._find(name), _MOST_BYTES), offset + _CHARS_AT_ONCE
        rest = f"\n[It has {len(text):,} characters. Read on with offset={end}.]" if len(text) > end else ""
        return text[offset:end] + rest

    async def run(self, name: str, arguments: list[str]) -> str:
        """From an isolate, whose process group is killed on a timeout or a cancel, and when the worker dies."""
        if not (command := _command(file := self._find(name))):
            raise UsageError(f"{name} is not a script. One is executable, or ends in {', '.join(_INTERPRETERS)}.")
        if command[0] in ("bash", str(file)):
            check_line_endings(file)
        environment = without_secrets() | {"SKILL_DIR": str(self.root)}
        try:
            async with (await pools.get(None)).lend() as isolate, asyncio.timeout(self._script_timeout):
                code, output = await isolate.call(partial(_run, [*command, *arguments], environment, Path.cwd()))
        except TimeoutError:
            why = f"timed out after {self._script_timeout:g} s and was stopped"
            raise UsageError(f"{name} {why}. It may have done part of its work.") from None
        except (Died, Raised) as error:
            raise UsageError(f"{name} could not be run to its end: {error}") from None
        if code:
            raise UsageError(f"{name} {how_it_ended(code)}.\n{output}".strip())
        return str(output) or f"{name} ended with no output."

    def _files(self) -> Iterator[Path]:
        for at, folders, files in os.walk(self.root):
            folders[:] = sorted(each for each in folders if not _is_private(each) and each != "node_modules")
            yield from filter(self._holds, (Path(at, each) for each in sorted(files)))

    def _holds(self, file: Path) -> bool:
        try:
            real = file.resolve()
            return not any(map(_is_private, real.relative_to(self.root).parts)) and real.is_file()
        except (OSError, RuntimeError, ValueError):  # It is outside, links form a loop, or no file has such a name.
            return False

    def _find(self, name: str) -> Path:
        if not self._holds(file := self.root / name):
            raise UsageError(f"The skill has no file {name!r:.200}. `list_skill_files` shows those that it has.")
        return file.resolve()


def _is_private(name: str) -> bool:
    return name.startswith(".") or name == "__pycache__"


def _command(file: Path) -> list[str] | None:
    if interpreter := _INTERPRETERS.get(file.suffix):
        return [interpreter, str(file)]
    return [str(file)] if os.access(file, os.X_OK) else None


def _run(command: list[str], environment: dict[str, str], folder: Path) -> tuple[int, str]:
    with subprocess.Popen(
        command, env=environment, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as ran:
        assert ran.stdout
        start, end, later = ran.stdout.read(_OUTPUT_BYTES), b"", 0
        while more := ran.stdout.read(2**16):
            end, later = (end + more)[-_OUTPUT_BYTES:], later + len(more)
    gap = f"\n[{later - len(end):,} bytes are left out.]\n" if later > len(end) else ""
    return ran.returncode, (start + gap.encode() + end).decode(errors="replace")
