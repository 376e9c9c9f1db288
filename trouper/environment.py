"""Where the project is, and what its environment says."""

import os
from pathlib import Path

from dotenv import dotenv_values

from trouper.errors import UsageError

_SECRET_NAMES = ("NATS_", "OPENAI_API_KEY")
_secrets: set[str] = set()
_MARKS = ("trouper.toml", "pyproject.toml", ".git", ".trouper")


def project_root() -> Path:
    """The nearest folder, from the current one upwards, that looks like a project; else the current one."""
    here = Path.cwd()
    return next((at for at in (here, *here.parents) if any((at / mark).exists() for mark in _MARKS)), here)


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


def without_secrets() -> dict[str, str]:
    """For a tool's process. Secrets are blank and not missing, since it imports the app, which may look them up."""
    return {
        name: "" if name.startswith(_SECRET_NAMES) or value.strip() in _secrets else value
        for name, value in os.environ.items()
    }
