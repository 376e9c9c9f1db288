"""Keeping a key that must be fetched: off the event loop, once for all who wait, and for a bounded time."""

import asyncio
import math
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Protocol

from pydantic_core import from_json

from trouper.errors import AuthError, ModelError, TransientError, UsageError, explain

TIMEOUT = 10
KEPT_FOR = 300
_KEPT_IN_AN_OUTAGE = 3600
_PAUSE_IN_AN_OUTAGE = 30
_SHORTEST_SECRET = 7


@dataclass(repr=False, eq=False)
class Lease:
    key: str
    renew_at: float = math.inf
    expires: float = math.inf
    """Until then it serves while its source is down."""
    others: tuple[str, ...] = ()
    """The secrets that came with it."""
    is_token: bool = False

    @property
    def secrets(self) -> tuple[str, ...]:
        return self.key, *self.others


class Source(Protocol):
    @property
    def secrets(self) -> tuple[str, ...]:
        """Those that it fetches with."""

    def fetch(self, refused: Lease | None) -> Lease:
        """Blocks. Raises `AuthError` or `TransientError`."""


class Keeper:
    """Any loop or thread may ask. Without a source, the lease never changes."""

    def __init__(self, source: Source | None, lease: Lease | None = None) -> None:
        self.lease = lease
        self._source = source
        self._refused: str | None = None
        self._fetching: Future[Lease] | None = None
        self._starting = threading.Lock()

    @property
    def secrets(self) -> tuple[str, ...]:
        return *(self.lease.secrets if self.lease else ()), *(self._source.secrets if self._source else ())

    def forget(self, refused: Lease) -> None:
        """A refusal that arrives after the key was replaced changes nothing."""
        if self._source and self.lease and refused.key == self.lease.key:
            self._refused = refused.key

    async def get(self) -> Lease:
        if (lease := self.lease) and lease.key != self._refused and time.time() < lease.renew_at:
            return lease
        lease = await self._fetched()
        return await self._fetched() if lease.key == self._refused else lease  # That fetch began before the refusal.

    def _fetched(self) -> asyncio.Future[Lease]:
        with self._starting:
            if not self._fetching or self._fetching.done():
                self._fetching = Future()
                self._fetching.set_running_or_notify_cancel()  # One caller's cancel is not to end it for all.
                # Not a daemon: a refresh token that has been exchanged must be saved before the process ends.
                threading.Thread(target=self._fetch_into, args=(self._fetching,), daemon=False).start()
            return asyncio.wrap_future(self._fetching)

    def _fetch_into(self, fetched: Future[Lease]) -> None:
        try:
            fetched.set_result(self._fetch())
        except Exception as error:  # noqa: BLE001 - Raised again on the loop, without what it may quote.
            kind = TransientError if isinstance(error, ModelError) and error.transient else AuthError
            fetched.set_exception(kind(redact(explain(error), self.secrets), unsent=True))

    def _fetch(self) -> Lease:
        assert self._source
        held = self.lease
        refused = held if held and held.key == self._refused else None
        try:
            lease = self._source.fetch(refused)
        except TransientError:
            if not held or refused or time.time() >= held.expires:
                raise
            held.renew_at = min(time.time() + _PAUSE_IN_AN_OUTAGE, held.expires)
            return held
        if not is_sendable(lease.key):
            raise AuthError("The key that was fetched holds a line break or a foreign character. Store it again.")
        self.lease = lease
        if refused:
            self._refused = None
        return lease


@lru_cache(maxsize=256)
def shared(source: Source) -> Keeper:
    """However many models use a store's secret, it is fetched once."""
    return Keeper(source)


def from_store(secret: object, field: str | None, what: str) -> Lease:
    """The key in a store's secret, which is either text or has fields."""
    if isinstance(secret, str) and secret.lstrip().startswith("{"):
        try:
            secret = from_json(secret)
        except ValueError:
            raise AuthError(f"{what} is not valid JSON.") from None
    if isinstance(secret, dict):
        if field not in secret and (field or len(secret) != 1):
            raise AuthError(f"{what} has the fields {', '.join(secret)}. End the reference in one, as #FIELD.")
        secret = secret[field or next(iter(secret))]
    elif field:
        raise AuthError(f"{what} has no fields. Leave #{field} out of the reference.")
    if not (isinstance(secret, str) and secret.strip()):
        raise AuthError(f"{what} is empty, or is not text.")
    return Lease(secret.strip(), time.time() + KEPT_FOR, time.time() + _KEPT_IN_AN_OUTAGE)


def require(module: str, extra: str, who: str) -> None:
    """Without importing it, which is slow."""
    if not find_spec(module):
        raise UsageError(f"{who} needs {module}. Install it with: pip install 'trouper[{extra}]'")


def is_sendable(text: str) -> bool:
    return text.isascii() and text.isprintable()


def redact(text: str, secrets: Iterable[str]) -> str:
    """A short one is a placeholder. The longest go first, since one may hold another."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[key]") if len(secret) >= _SHORTEST_SECRET else text
    return text
