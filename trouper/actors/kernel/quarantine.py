"""Singling out work that kills its worker.

A crash takes everything in the process with it, so it accuses them all. Whatever has been caught in two crashes
running is therefore started alone: the worker lets its other calls end, starts nothing else, and gives the suspect a
trial. The innocent pass, and the guilty collect further crashes by themselves until their actor gives them up.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from trouper.actors.kernel.behavior import Behavior
from trouper.actors.kernel.timing import Timing
from trouper.loops import within

if TYPE_CHECKING:
    from trouper.actors.kernel.activation import Activation

SUSPECT, POISON = 2, 5


class Quarantine:
    def __init__(self, timing: Timing, active: Iterable["Activation"]) -> None:
        self._timing = timing
        self._active = active
        self._suspects: dict[Activation, int] = {}
        self._on_trial: Activation | None = None
        self._changed = asyncio.Event()
        self.is_lifted = asyncio.Event()
        self.is_lifted.set()

    def admits(self, activation: "Activation", behavior: Behavior, now: float) -> bool:
        """Whether an actor may make its next move. If not, it is stirred when it may."""
        risk = behavior.risk()
        if risk is None or risk < SUSPECT:
            self.forget(activation)
            return risk is None or self.is_lifted.is_set()
        if activation is self._on_trial or not behavior.is_due(now):
            return True
        self._suspects[activation] = risk
        self.is_lifted.clear()
        self.look()
        return False

    def forget(self, activation: "Activation") -> None:
        self._suspects.pop(activation, None)
        self.look()

    def look(self) -> None:
        if not self.is_lifted.is_set():
            self._changed.set()

    async def run(self) -> None:
        while True:
            await self._until(lambda: not self.is_lifted.is_set())
            while self._suspects:
                await self._try(*next(iter(self._suspects.items())))
            self.is_lifted.set()
            for activation in self._active:
                activation.stir()

    async def _try(self, suspect: "Activation", crashes: int) -> None:
        """A slow call must not hold up the worker, so both waits are short at first and grow with the evidence."""
        patience = self._timing.lease / 2 * 4 ** (crashes - SUSPECT)
        await within(patience, self._until(lambda: not any(each.is_busy for each in self._active)))
        self._on_trial = suspect
        suspect.stir()
        await within(patience, self._until(lambda: suspect not in self._suspects))
        self._on_trial = None
        self._suspects.pop(suspect, None)
        suspect.stir()  # If it has yet to begin, it joins the line again.

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
