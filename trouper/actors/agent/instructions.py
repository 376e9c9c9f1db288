"""An agent's instructions: text, files and functions, and what plugins and the session add."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import product
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from trouper.actors.plugins.text_files import read_text
from trouper.actors.tools.context import Context
from trouper.environment import project_root, user_folder
from trouper.errors import UsageError
from trouper.values import MAX_PAYLOAD, accepts

Maker: TypeAlias = Callable[[Context], str | Awaitable[str | None] | None]
Instructions: TypeAlias = str | PathLike[str] | Maker | Sequence["Instructions"]
_PROJECT_FILES = ("AGENTS.md", "AGENT.md", ".agent/rules.md")
_MOST_PROJECT_BYTES = 256 * 2**10
_NEAREST_WINS = "Where the following files disagree, the later one holds."


def parts_of(instructions: Instructions, owner: str) -> list[str | Maker]:
    """Files are read now."""
    if isinstance(instructions, PathLike):
        return [read_text(Path(instructions), MAX_PAYLOAD).strip()]
    if isinstance(instructions, list | tuple):
        return [part for each in instructions for part in parts_of(each, owner)]
    if isinstance(instructions, str) or (callable(instructions) and accepts(instructions, 1)):
        return [instructions]
    raise UsageError(
        f"The instructions of {owner!r} must be text, a Path, a function that takes a Context, or a list of those."
    )


def project_instructions() -> str:
    """The user's and the project's `AGENTS.md`, `AGENT.md` and `.agent/rules.md`, as they are now, nearest last."""
    here, root, users = Path.cwd(), project_root(), user_folder()
    folders = [users, *(each for each in (*reversed(here.parents), here) if each.is_relative_to(root))]
    sections: dict[Path, str] = {}  # By where links lead, since one name is often a link to another.
    for folder, name in product(folders, _PROJECT_FILES):
        if not (file := folder / name).is_file():
            continue
        real = file.resolve()
        # Or a repository could have any file of whoever clones it sent to a provider.
        if folder != users and not (real.is_relative_to(root) and real.suffix.lower() == ".md"):
            raise UsageError(f"{file} leads to {real}, which is not a Markdown file in the project. Copy it there.")
        if text := read_text(file, _MOST_PROJECT_BYTES).strip():
            source = f"the user's {name}" if folder == users else file.relative_to(root).as_posix()
            sections.setdefault(real, f"# Instructions from {source}\n\n{text}")
    return joined([_NEAREST_WINS * (len(sections) > 1), *sections.values()])


def joined(texts: Iterable[object]) -> str:
    return "\n\n".join(str(each) for each in texts if each)


async def made(parts: Iterable[str | Maker], ctx: Context) -> list[object]:
    texts: list[object] = []
    for part in parts:
        text = part if isinstance(part, str) else part(ctx)
        texts.append(await text if inspect.isawaitable(text) else text)
    return texts
