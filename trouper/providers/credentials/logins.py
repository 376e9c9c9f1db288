"""The file that `trouper login` keeps. Readers take no lock, since it is replaced whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from trouper import environment
from trouper.errors import TransientError, UsageError, explain

_LOCK_TIMEOUT = 60


class Login(BaseModel, frozen=True, hide_input_in_errors=True):
    provider: str
    key: str = Field(default="", repr=False)
    model: str | None = None
    base_url: str | None = Field(default=None, repr=False)
    origin: str | None = None
    """The only server that is sent the key. None if the key is the vendor's own."""
    token_url: str | None = None
    """Set if the key is an OAuth token."""
    refresh_token: str = Field(default="", repr=False)
    renew_at: float | None = None
    expires: float | None = None


class _File(BaseModel, hide_input_in_errors=True):
    version: Literal[1] = 1
    logins: dict[str, Login]


def path() -> Path:
    return environment.user_folder() / "credentials.json"


def read() -> dict[str, Login]:
    """By account, the newest last."""
    try:
        with path().open("rb") as file:
            if os.name == "posix" and os.fstat(file.fileno()).st_mode & 0o077:
                raise UsageError(f"Others can read or write the keys in {path()}. Run: chmod 600 {path()}")
            return _File.model_validate_json(file.read()).logins
    except FileNotFoundError:
        return {}
    except (OSError, ValidationError) as error:
        raise UsageError(f"Cannot read {path()}. {explain(error)}. Mend it, or delete it and log in again.") from None


@contextmanager
def editing() -> Iterator[dict[str, Login]]:
    """One thread of one process at a time. What is changed is saved."""
    from filelock import FileLock, Timeout

    folder = path().parent
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        with FileLock(folder / "credentials.lock", _LOCK_TIMEOUT, mode=0o600):
            before = read()
            yield (logins := dict(before))
            if [*logins.items()] != [*before.items()]:
                _write(logins)
    except Timeout:
        raise TransientError(f"Another process has held {path()} for {_LOCK_TIMEOUT} seconds.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path()}. {explain(error)}") from None


def _write(logins: dict[str, Login]) -> None:
    descriptor, draft = tempfile.mkstemp(prefix="credentials.", dir=path().parent)  # Only its owner can read it.
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_File(logins=logins).model_dump_json(indent=2, exclude_none=True).encode())
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path())
    finally:
        Path(draft).unlink(missing_ok=True)
