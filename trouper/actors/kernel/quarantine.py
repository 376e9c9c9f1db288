"""Singling out work that kills its worker.

A crash takes everything in the process with it, so it accuses them all. Whatever has been caught in two crashes
running is therefore started alone: the worker lets its other calls end, starts nothing else, and gives the suspect a
trial. The innocent pass, and the guilty collect further crashes by themselves until their actor gives them up.

A slow call must not hold up the worker, so a trial is short at first, and others may start while its call goes on.
Only the last trial, which can convict, shares the process with no other suspect however long that takes.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from trouper.actors.kernel.behavior import Behavior
from trouper.actors.kernel.timing import Timing
from trouper.loops import within

if TYPE_CHECKING:
    from trouper.actors.kernel.activation import Activation

log = logging.getLogger("trouper")
SUSPECT, POISON = 2, 5
_LAST = POISON - 1


class Quarantine:
    def __init__(self, timing: Timing, active: Iterable["Activation"]) -> None:
        self._timing = timing
        self._active = active
        self._waiting: dict[Activation, int] = {}
        self._in_flight: dict[Activation, int] = {}
        self._on_trial: Activation | None = None
        self._changed = asyncio.Event()
        self.is_lifted = asyncio.Event()
        self.is_lifted.set()

    def admits(self, activation: "Activation", behavior: Behavior, now: float) -> bool:
        """Whether an actor may make its next move. If not, it is stirred when it may."""
        risk, is_known = behavior.risk(), activation in self._in_flight or activation in self._waiting
        if (risk or 0) < SUSPECT and not is_known:
            return risk is None or self.is_lifted.is_set()
        self._changed.set()
        if not behavior.is_due(now):
            self._waiting.pop(activation, None)
            return True
        self._in_flight.pop(activation, None)  # It has outlived its last call.
        if risk is None or risk < SUSPECT:
            self._waiting.pop(activation, None)
            return risk is None or self.is_lifted.is_set()
        if activation is self._on_trial:
            self._in_flight[activation] = self._waiting.pop(activation, risk)
            return True
        self._waiting[activation] = risk
        return False

    def look(self, activation: "Activation") -> None:
        """Call this when an activation may have ceased to be busy, or to be the owner."""
        if not activation.is_busy:
            self._in_flight.pop(activation, None)
        if not activation.owning:
            self._waiting.pop(activation, None)
        if self._waiting or not self.is_lifted.is_set():
            self._changed.set()

    async def run(self) -> None:
        while True:
            await self._until(self._next)
            await asyncio.sleep(self._timing.beat / 4)  # Other work has its turn.
            # The likeliest culprit comes last, as it had an owner, whose death must first be made sure of.
            await within(self._timing.lease, self._until(lambda: not any(each.is_taking_over for each in self._active)))
            self.is_lifted.clear()
            if suspect := self._next():
                await self._try(suspect)
            self.is_lifted.set()
            for activation in self._active:
                activation.stir()

    def _next(self) -> "Activation | None":
        if any(crashes >= _LAST for crashes in self._in_flight.values()):
            return None
        ready = (each for each, crashes in self._waiting.items() if crashes < _LAST or not self._in_flight)
        return max(ready, key=self._waiting.__getitem__, default=None)  # One is convicted before the next is tried.

    async def _try(self, suspect: "Activation") -> None:
        crashes = self._waiting[suspect]
        log.warning("%s has been lost with %d workers in a row, so it is started alone.", suspect.address, crashes)
        patience = self._timing.lease / 2 * 4 ** (crashes - SUSPECT)
        others = [each for each in self._active if each not in self._in_flight]  # Those have been waited for.
        await within(patience, self._until(lambda: not any(each.is_busy for each in others)))
        self._on_trial = suspect
        suspect.stir()
        await within(patience, self._until(lambda: suspect not in self._waiting and not suspect.is_busy))
        self._on_trial = None

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
