"""A tool's reports of its progress. Each one that is kept costs a write, so only the latest in any half second is."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple, Self

from trouper.values import plain

_INTERVAL, _CHARS = 0.5, 1000


class Progress(NamedTuple):
    message: str
    done: float | None
    total: float | None

    @classmethod
    def of(cls, message: object, done: float | None, total: float | None) -> Self:
        done, total = (None if each is None else float(each) for each in (done, total))
        return cls(plain(str(message)[:_CHARS], "The message"), done, total)


class Throttle:
    """Any thread may call it, inside its `with` block. It passes reports on in the loop's thread."""

    def __init__(self, pass_on: Callable[[Progress], None]) -> None:
        self._pass_on = pass_on
        self._loop = asyncio.get_running_loop()
        self._latest: Progress | None = None
        self._told: Progress | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_ticking = self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tell()
        self._is_closed = True
        if self._timer:
            self._timer.cancel()

    def __call__(self, progress: Progress) -> None:
        self._latest = progress
        if not (self._is_ticking or self._is_closed):
            self._is_ticking = True
            self._loop.call_soon_threadsafe(self._tick)

    def _tick(self) -> None:
        if not self._is_closed:
            self._tell()
            self._timer = self._loop.call_later(_INTERVAL, self._tick)

    def _tell(self) -> None:
        if (latest := self._latest) and latest != self._told:
            self._told = latest
            self._pass_on(latest)
