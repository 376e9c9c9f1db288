"""How much a worker takes on at once, and who is next."""

import asyncio
from collections import deque
from collections.abc import Sequence

from trouper.bus.lanes import PRIORITIES, TASK, Priority, family, priority_of

_TURNS = 8


class Rota:
    """The highest priority that waits is next. After eight turns at another's expense it misses one."""

    def __init__(self) -> None:
        self._turns = dict.fromkeys(PRIORITIES, 0)

    def next(self, waiting: Sequence[Priority]) -> Priority:
        """`waiting` is not empty, and has the highest first."""
        return next((each for each in waiting if self._turns[each] < _TURNS), waiting[-1])

    def note(self, served: Priority, waiting: Sequence[Priority], turns: int = 1) -> None:
        for higher in PRIORITIES[: PRIORITIES.index(served)]:
            self._turns[higher] = 0
        self._turns[served] = 0 if served == waiting[-1] else self._turns[served] + turns


_Line = deque[tuple[int, asyncio.Future[int]]]


class Slots:
    """A count that may be overdrawn: a cancel, or mail for an actor that is already here, never waits."""

    def __init__(self, count: int) -> None:
        self.free = count
        self._rota = Rota()
        self._lines: dict[Priority, tuple[_Line, _Line]] = {each: (deque(), deque()) for each in PRIORITIES}

    async def reserve(self, most: int, lane: str) -> int:
        """Take between one and `most`. Within a priority, begun work goes ahead of new tasks."""
        granted: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._lines[priority_of(lane)][family(lane) == TASK].append((most, granted))
        self.release(0)
        return await granted

    def release(self, count: int) -> None:
        self.free += count
        while self.free > 0 and (waiting := [each for each, lines in self._lines.items() if any(lines)]):
            priority = self._rota.next(waiting)
            work, tasks = self._lines[priority]
            most, granted = (work or tasks).popleft()
            if not granted.done():
                granted.set_result(min(most, self.free))
                self.free -= granted.result()
                self._rota.note(priority, waiting, granted.result())
