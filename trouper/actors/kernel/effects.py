"""The effects that one activation has in flight."""

import asyncio
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from trouper.actors.kernel.behavior import Decisions, Interrupt, Start
from trouper.bus.bus import Bus
from trouper.loops import cancel

current_bus: ContextVar[Bus] = ContextVar("bus")
"""For an effect that reads a journal."""


class Effects:
    def __init__(self, stir: Callable[[], None]) -> None:
        self._stir = stir
        self._tasks: dict[str, asyncio.Task[Decisions]] = {}
        self._reports: list[Decisions] = []
        self._ended: list[str] = []
        self._collected: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def carry_out(self, order: Start | Interrupt) -> None:
        if isinstance(order, Interrupt):
            if task := self._tasks.get(order.id):
                task.cancel()
            return

        def on_end(task: asyncio.Task[Decisions]) -> None:
            if self._tasks.get(order.id) is task:
                self._ended.append(order.id)
                self._stir()

        task = self._tasks[order.id] = asyncio.ensure_future(order.effect(self._report))
        task.add_done_callback(on_end)

    def _report(self, decisions: Decisions | None) -> None:
        if decisions:
            self._reports.append(decisions)
        self._stir()

    def collect(self) -> Iterator[Decisions]:
        """What has been reported since the last call, and what those that have ended have decided."""
        reports, self._reports = self._reports, []
        yield from reports
        self._collected, self._ended = self._ended, []
        for id in self._collected:
            task = self._tasks.pop(id)
            if not task.cancelled():
                yield task.result()
            elif not task.cancelling():
                raise RuntimeError(f"{id} raised CancelledError, though nothing had cancelled it")

    def unrecorded(self) -> list[str]:
        """Those whose outcomes are lost if the entry being drafted is not committed."""
        return [*self._tasks, *self._collected]

    async def abandon(self) -> None:
        tasks, self._tasks, self._ended, self._collected = self._tasks, {}, [], []
        await cancel(tasks.values())
        self._reports = []
