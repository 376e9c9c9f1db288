"""How much a worker takes on at once."""

import asyncio
from collections import deque


class Slots:
    """A count that may be overdrawn: a cancel, or mail for an actor that is already here, never waits."""

    def __init__(self, count: int) -> None:
        self.free = count
        self._waiting: tuple[deque[tuple[int, asyncio.Future[int]]], ...] = (deque(), deque())

    async def reserve(self, most: int, *, first: bool) -> int:
        """Take between one and `most`, in order of asking, but ahead of all who are not `first`."""
        granted: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting[0 if first else 1].append((most, granted))
        self.release(0)
        return await granted

    def release(self, count: int) -> None:
        self.free += count
        for line in self._waiting:
            while line and self.free > 0:
                most, granted = line.popleft()
                if not granted.done():
                    granted.set_result(min(most, self.free))
                    self.free -= granted.result()
