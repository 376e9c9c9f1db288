"""Where the project is, and what its environment and its `trouper.toml` say."""

import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dotenv import dotenv_values
from platformdirs import user_config_path

from trouper.errors import UsageError, explain

_secrets: set[str] = set()
_finders_of_secrets: list[Callable[[], Iterable[str]]] = []
_MARKS = ("trouper.toml", "pyproject.toml", ".git", ".trouper")


def project_root() -> Path:
    """The nearest folder, from the current one upwards, that looks like a project; else the current one."""
    here = Path.cwd()
    return next((at for at in (here, *here.parents) if any((at / mark).exists() for mark in _MARKS)), here)


def user_folder() -> Path:
    return user_config_path("trouper")


class ConfigFile(NamedTuple):
    """Not yet parsed, so that it can be the key of a cache."""

    path: Path
    content: bytes

    def __repr__(self) -> str:
        return f"ConfigFile({self.path})"  # It may hold keys.

    def parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.content.decode("utf-8-sig"))
        except ValueError as error:
            raise UsageError(f"Cannot read {self.path}, which must be TOML in UTF-8. {explain(error)}") from None


def config_files() -> tuple[ConfigFile, ...]:
    """The user's `trouper.toml`, then the project's, which is stronger."""
    files = []
    for path in (user_folder() / "trouper.toml", project_root() / "trouper.toml"):
        try:
            files.append(ConfigFile(path, path.read_bytes()))
        except FileNotFoundError:
            continue
        except OSError as error:
            raise UsageError(f"Cannot read {path}. {explain(error)}") from None
    return tuple(files)


def variables() -> dict[str, str]:
    """The process's environment over the nearest `.env` in the project.

    The file is never loaded into `os.environ`, where child processes would inherit its keys.
    """
    here, root = Path.cwd(), project_root()
    files = (at / ".env" for at in (here, *here.parents) if at.is_relative_to(root))
    file = next(filter(Path.is_file, files), None)
    try:
        saved = dotenv_values(file, encoding="utf-8-sig") if file else {}
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {file}: {error}. It must be readable UTF-8 text.") from None
    return {name: value for source in (saved, os.environ) for name, value in source.items() if value}


def keep_secret(*values: str | None) -> None:
    """Whichever variable a key was read from, a tool's process is not to have it. A short one is a placeholder."""
    _secrets.update(str(each).strip() for each in values if len(str(each or "")) >= 8)


def keep_variables_secret(find_names: Callable[[], Iterable[str]]) -> None:
    """Nor is it to have these variables, whether or not anything has read them."""
    _finders_of_secrets.append(find_names)


def without_secrets() -> dict[str, str]:
    """For a tool's process. Secrets are blank and not missing, since it imports the app, which may look them up."""
    names = {name for find_names in _finders_of_secrets for name in find_names()}
    return {
        name: "" if name in names or name.startswith("NATS_") or value.strip() in _secrets else value
        for name, value in os.environ.items()
    }
