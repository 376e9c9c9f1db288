"""Concurrency across the fleet: one actor for each limited agent hands out permits, and runs wait for them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Generator
from itertools import chain
from typing import Any

from trouper.actors.kernel.behavior import Behavior, Decision, Decisions, Fact, SystemKind
from trouper.actors.kernel.ledger import Ledger
from trouper.actors.kernel.slots import Rota
from trouper.actors.runs import facts
from trouper.actors.runs.state import RunsState
from trouper.bus.address import SYSTEM, Address
from trouper.bus.journal import Journal
from trouper.bus.lanes import CONTROL, PRIORITIES, WORK, Priority, ranked
from trouper.bus.mail import Letter, Mail

GRANT, _ASK, _RETURN = "permit.grant", "permit.ask", "permit.return"
LONGEST_LINE = 1000
_FRESH = 0.25


class Permits:
    """A run's side. A permit is named by the run and a count, so no letter about an earlier one can disturb it."""

    def __init__(self, address: Address, runs: RunsState[Any], limit: int | None) -> None:
        self.limit = limit
        self._limiter = Address(LIMITERS.name, address.name)
        self._runs = runs

    def obtain(self, wanted: facts.Accepted | None) -> Generator[Decision, None, bool]:
        """Move towards holding the permit of that run and no other. True if there is nothing left to wait for."""
        held = self._runs.permit
        if held and (wanted is None or wanted.run_id != held.run_id):
            yield facts.PermitReturned(run_id=held.run_id, permit=held.permit)
            yield self._letter(_RETURN, held.permit)
            return False
        if wanted and self.limit and not held:
            permit = f"{wanted.run_id}/{self._runs.permits_asked}"
            yield facts.PermitAsked(run_id=wanted.run_id, permit=permit)
            yield self._letter(_ASK, permit, priority=wanted.priority, limit=self.limit)
        return not self.limit or isinstance(held, facts.PermitGranted)

    def on_grant(self, permit: str) -> Decisions:
        held = self._runs.permit
        if held is None or held.permit != permit:
            yield self._letter(_RETURN, permit)
        elif isinstance(held, facts.PermitAsked):
            yield facts.PermitGranted(run_id=held.run_id, permit=permit)

    def _letter(self, kind: str, permit: str, **body: object) -> Letter:
        return Letter(self._limiter, CONTROL, Mail(kind, permit, body))


class Queued(Fact, frozen=True):
    type = "limiter.queued"
    permit: str
    priority: Priority
    limit: int


class Granted(Fact, frozen=True):
    type = "limiter.granted"
    permit: str
    priority: Priority


class Freed(Fact, frozen=True):
    type = "limiter.freed"
    permit: str


class Limiter(Behavior):
    """The limit is that of the latest request, so new code changes it."""

    def __init__(self, address: Address) -> None:
        self._limit = 0
        self._held: set[str] = set()
        self.lines: dict[Priority, OrderedDict[str, None]] = {each: OrderedDict() for each in PRIORITIES}
        self._rota = Rota()

    def _waiting(self) -> list[Priority]:
        return [priority for priority, line in self.lines.items() if line]

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, Queued):
            self._limit, self.lines[fact.priority][fact.permit] = fact.limit, None
        elif isinstance(fact, Granted):
            self._rota.note(fact.priority, self._waiting())
            del self.lines[fact.priority][fact.permit]
            self._held.add(fact.permit)
        elif isinstance(fact, Freed):
            self._held.discard(fact.permit)
            for line in self.lines.values():
                line.pop(fact.permit, None)

    def receive(self, mail: Mail, now: float) -> Decisions:
        is_known = any(mail.id in each for each in chain([self._held], self.lines.values()))
        if mail.kind == _ASK and not is_known:
            yield Queued(permit=mail.id, **mail.body)
        elif mail.kind == _RETURN and is_known:
            yield Freed(permit=mail.id)

    def advance(self, now: float) -> Decisions:
        if len(self._held) < self._limit and (waiting := self._waiting()):
            priority = self._rota.next(waiting)
            permit = next(iter(self.lines[priority]))
            yield Granted(permit=permit, priority=priority)
            yield Letter(Address.of_run(permit.rpartition("/")[0]), ranked(WORK, priority), Mail(GRANT, permit, {}))

    def lane(self) -> str:
        return CONTROL

    def snapshot(self) -> dict[str, Any]:
        return {"limit": self._limit, "held": [*self._held], "lines": {k: [*v] for k, v in self.lines.items()}}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._limit, self._held = snapshot["limit"], set(snapshot["held"])
        self.lines = {each: OrderedDict.fromkeys(snapshot["lines"][each]) for each in PRIORITIES}


LIMITERS = SystemKind(f"{SYSTEM}limit", Limiter)


class Line:
    """A worker's view of one limiter. Tasks stay in the broker while enough already wait for a permit."""

    def __init__(self, journal: Journal, agent: str) -> None:
        self._journal = journal
        self._ledger = Ledger(LIMITERS, Address(LIMITERS.name, agent), None)
        self._reading = asyncio.Lock()
        self._read_at = -_FRESH

    async def has_room(self, priority: Priority) -> bool:
        async with self._reading:
            if time.monotonic() - self._read_at > _FRESH:
                await self._ledger.catch_up(self._journal, await self._journal.head(self._ledger.head.address))
                self._read_at = time.monotonic()
        limiter = self._ledger.behavior
        return not isinstance(limiter, Limiter) or len(limiter.lines[priority]) < LONGEST_LINE
