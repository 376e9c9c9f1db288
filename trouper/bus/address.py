"""Addresses and run ids. Any text is a valid session or id, because each is encoded into one token."""

import re
import secrets
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from trouper.errors import UsageError

MAX_KEY_BYTES = 1000  # Encoded, it must fit the broker's 4,096-byte protocol line.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_SOLO = "="
SYSTEM = "$"  # Begins the names of the actors that every worker hosts. No user's name can.


def new_id() -> str:
    return secrets.token_hex(10)


def check_name(name: object, what: str = "name") -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(f"{name!r:.80} is not a valid {what}: use 1 to 64 letters, digits, '_' or '-'.")
    return name


def encode(text: object, what: str) -> str:
    """Percent-encode all but letters, digits, `_`, `-` and `~`."""
    if not isinstance(text, str) or not 0 < len(text.encode(errors="replace")) <= MAX_KEY_BYTES:
        raise UsageError(f"The {what} must be text of 1 to {MAX_KEY_BYTES:,} bytes, not {text!r:.60}.")
    try:
        return quote(text, safe="").replace(".", "%2E")
    except UnicodeError:
        raise UsageError(f"The {what} {text!r:.60} is not valid Unicode.") from None


class Address(NamedTuple):
    """Where an actor lives. `key` is already encoded."""

    name: str
    key: str

    @classmethod
    def of(cls, name: str, session: str) -> Self:
        return cls(check_name(name), encode(session, "session or key"))

    @classmethod
    def solo(cls, name: str, id: str) -> Self:
        """The actor that exists for one piece of work. No session can share its key."""
        return cls(check_name(name), _SOLO + encode(id, "id"))

    @classmethod
    def parse(cls, name: str, key: str) -> Self:
        """From a subject, in which another program may have encoded less, or more, than Trouper would."""
        text = unquote(key.removeprefix(_SOLO), errors="strict")
        return cls.solo(name, text) if key.startswith(_SOLO) else cls.of(name, text)

    @classmethod
    def of_run(cls, run_id: str) -> Self:
        match run_id.split(":"):
            case [name, id]:
                return cls.solo(name, unquote(id))
            case [name, key, _]:
                return cls.solo(name, unquote(key[1:])) if key.startswith(_SOLO) else cls.of(name, unquote(key))
        raise UsageError(f"{run_id!r:.80} is not a run id, which reads NAME:ID or NAME:SESSION:ID.")

    @property
    def session(self) -> str | None:
        return None if self.key.startswith(_SOLO) else unquote(self.key)

    def run_id(self, id: str) -> str:
        """A run without a session needs no key, unless it is a later attempt at the same address."""
        encoded = encode(id, "id")
        return f"{self.name}:{encoded}" if self.key == _SOLO + encoded else f"{self.name}:{self.key}:{encoded}"

    def __str__(self) -> str:
        return f"{self.name}:{self.key.removeprefix(_SOLO)}"


def given_id(run_id: str) -> str:
    """The id that a run was submitted with."""
    return unquote(run_id.rpartition(":")[2])
