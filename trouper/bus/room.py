"""Reserving room. A full store refuses even the write that would finish a run, so new work stops short of it."""

import asyncio
import time
from typing import Any, NamedTuple

from trouper.bus.refusals import Refused
from trouper.bus.streams import Streams
from trouper.bus.subjects import Subjects
from trouper.errors import StoreFull

ACCEPT_BELOW, START_BELOW = 0.8, 0.9
_FRESH_SECONDS, _FRESH_SHARE = 1.0, 0.01
_AMPLE, _BOUNDLESS = 2**30, 2**60


class Space(NamedTuple):
    used: int
    limit: int

    @property
    def share(self) -> float:
        return self.used / max(self.limit, 1)

    def __str__(self) -> str:
        return f"{self.used / 2**20:,.0f} of {self.limit / 2**20:,.0f} MiB"


class Room:
    def __init__(self, streams: Streams, subjects: Subjects) -> None:
        self._streams = streams
        self._subjects = subjects
        self._measuring = asyncio.Lock()
        self._space = Space(0, _AMPLE)
        self._measured_at = -_FRESH_SECONDS
        self._sent = 0

    async def check(self) -> None:
        """Raise `StoreFull` unless there is room for a new task. Room counts as soon as it is made."""
        if (await self._lately()).share >= ACCEPT_BELOW and (space := await self._now()).share >= ACCEPT_BELOW:
            raise StoreFull(
                f"The broker's store is nearly full ({space}), and the rest is kept for work that has begun. "
                "Run `trouper prune`, or raise the broker's limit."
            )

    async def may_start(self) -> bool:
        """Whether there is room to begin a task that has been accepted."""
        return (await self._lately()).share < START_BELOW

    async def _lately(self) -> Space:
        if self._is_stale():
            async with self._measuring:
                if self._is_stale():
                    await self._now()
        return self._space

    async def _now(self) -> Space:
        sent = self._sent_so_far()
        self._space = await self._measure(_AMPLE)
        self._measured_at, self._sent = time.monotonic(), sent
        return self._space

    def _is_stale(self) -> bool:
        has_written_much = abs(self._sent_so_far() - self._sent) > _FRESH_SHARE * self._space.limit
        return has_written_much or time.monotonic() - self._measured_at > _FRESH_SECONDS

    def _sent_so_far(self) -> int:
        return int(self._streams.connection.client.stats["out_bytes"])

    async def exactly(self) -> Space | None:
        """None if the broker tells no limit, as on a cluster whose account has none."""
        space = await self._measure(_BOUNDLESS)
        return space if space.limit < _BOUNDLESS else None

    async def _measure(self, enough: int) -> Space:
        """The tightest of the server's, the account's and the streams' limits. It looks no further than `enough`."""
        api = self._streams.api
        account = await api("INFO")
        streams = await asyncio.gather(*(api(f"STREAM.INFO.{each['name']}") for each in self._subjects.streams()))
        tiers: list[dict[str, Any]] = [account, *account.get("tiers", {}).values()]
        spaces = [Space(each["storage"], each["limits"]["max_storage"]) for each in tiers]
        spaces += [Space(each["state"]["bytes"], each["config"]["max_bytes"]) for each in streams]
        told = account.get("reserved_storage", 0)  # 2.9 does not tell, and 2.10 lets it wrap below zero.
        reserved = max(told if told < _BOUNDLESS else 0, sum(max(each["config"]["max_bytes"], 0) for each in streams))
        server = Space(account["storage"], reserved + await self._unreserved(max(enough, 2 * account["storage"])))
        return max([server, *(each for each in spaces if each.limit > 0)], key=lambda each: (each.share, -each.limit))

    async def _unreserved(self, most: int) -> int:
        """A server does not tell its limit, but a single one does say whether a stream of some size would fit."""
        fits, too_much = 0, most
        if self._streams.connection.is_clustered or await self._would_fit(most):
            return most
        while too_much - fits > too_much // 100 + 1:
            size = (fits + too_much) // 2
            fits, too_much = (size, too_much) if await self._would_fit(size) else (fits, size)
        return fits

    async def _would_fit(self, size: int) -> bool:
        """The name is taken, which the server checks after the size, so nothing is created."""
        name = self._subjects.journal_stream
        try:
            await self._streams.api(f"STREAM.CREATE.{name}", {"name": name, "storage": "file", "max_bytes": size})
        except StoreFull:
            return False
        except Refused:
            pass
        return True
