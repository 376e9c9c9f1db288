"""How much a worker takes on at once, and who is next."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from trouper.bus.lanes import PRIORITIES, TASK, Priority, family, priority_of

_TURNS = 8


class Rota:
    """The highest priority that waits is next. After eight turns at another's expense it misses one."""

    def __init__(self) -> None:
        self._turns = dict.fromkeys(PRIORITIES, 0)

    def next(self, waiting: Sequence[Priority]) -> Priority:
        """`waiting` is not empty, and has the highest first."""
        return next((each for each in waiting if self._turns[each] < _TURNS), waiting[-1])

    def share(self, served: Priority, waiting: Sequence[Priority], wanted: int) -> int:
        """How many turns at once. One that goes ahead of a higher priority has an eighth of what that has had."""
        return wanted if served == waiting[0] else min(wanted, self._turns[waiting[0]] // _TURNS)

    def note(self, served: Priority, waiting: Sequence[Priority], turns: int = 1) -> None:
        for higher in PRIORITIES[: PRIORITIES.index(served)]:
            self._turns[higher] = 0
        self._turns[served] = 0 if served == waiting[-1] else self._turns[served] + turns


@dataclass(slots=True)
class _Line:
    waiting: deque[tuple[int, asyncio.Future[int]]] = field(default_factory=deque)
    backlogs: int = 0

    def __bool__(self) -> bool:
        return bool(self.waiting or self.backlogs)


class Slots:
    """A count that may be overdrawn: a cancel, or mail for an actor that is already here, never waits."""

    def __init__(self, count: int) -> None:
        self.free = count
        self._rota = Rota()
        self._lines = {each: (_Line(), _Line()) for each in PRIORITIES}

    def _line(self, lane: str) -> _Line:
        return self._lines[priority_of(lane)][family(lane) == TASK]

    @contextmanager
    def backlog(self, lane: str) -> Iterator[None]:
        """Keep a queue's rank between its reservations, or others would get the slots freed while it fetches."""
        self._line(lane).backlogs += 1
        try:
            yield
        finally:
            self._line(lane).backlogs -= 1
            self.release(0)

    async def reserve(self, most: int, lane: str) -> int:
        """Take between one and `most`. Within a priority, begun work goes ahead of new tasks."""
        granted: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._line(lane).waiting.append((most, granted))
        self.release(0)
        return await granted

    def release(self, count: int) -> None:
        self.free += count
        while self.free > 0 and (waiting := [each for each, lines in self._lines.items() if any(lines)]):
            priority = self._rota.next(waiting)
            work, tasks = self._lines[priority]
            if not (line := (work or tasks).waiting):
                return
            most, granted = line.popleft()
            if not granted.done():
                granted.set_result(self._rota.share(priority, waiting, min(most, self.free)))
                self.free -= granted.result()
                self._rota.note(priority, waiting, granted.result())
