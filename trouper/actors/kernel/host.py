"""The actors that are active in one process, and the tickets that keep them there."""

import asyncio
import logging
import time
from typing import Self

from cachetools import TTLCache

from trouper.actors.kernel.activation import Activation
from trouper.actors.kernel.behavior import Kind
from trouper.actors.kernel.ledger import Ledger
from trouper.actors.kernel.parking import park
from trouper.actors.kernel.quarantine import Quarantine
from trouper.actors.kernel.slots import Slots
from trouper.actors.kernel.timing import Timing
from trouper.bus.address import Address, new_id
from trouper.bus.bus import Bus
from trouper.bus.journal import Committed
from trouper.bus.roster import Answer, Offer
from trouper.bus.streams import Stored
from trouper.bus.tickets import Ticket
from trouper.loops import cancel

log = logging.getLogger("trouper")
_MAX_TICKETS = 1024  # For one actor. Others' offers beyond this go back to the broker.
_SHELF_BYTES, _SHELF_SECONDS = 32 * 2**20, 10


def _weight(ledger: Ledger) -> int:
    """The largest journals are the dearest to replay, so a few are kept whatever their size."""
    return min(ledger.size + 32 * 1024, _SHELF_BYTES // 4)


class Host:
    def __init__(self, bus: Bus, timing: Timing, *, concurrency: int = 0, deps: object = None) -> None:
        self.id = new_id()[:12]
        self.bus = bus
        self.timing = timing
        self.slots = Slots(concurrency)
        self.draining = False
        self.active: dict[Address, Activation] = {}
        self.quarantine = Quarantine(timing, self.active.values())
        self.kept: set[str] = set()  # Deliveries to keep alive, besides the actors' tickets.
        self.problems: dict[str, str] = {}  # What is wrong with each component that is not well.
        self._troubles: dict[str, tuple[str, float]] = {}  # Those that pass by themselves, and when.
        self.deps = deps
        self._tasks: dict[Activation, asyncio.Task[None]] = {}
        self._visits: set[asyncio.Task[None]] = set()
        self._slots_held: dict[Activation, int] = {}
        # An actor that has just gone idle is often needed again, and then need not be replayed.
        self._shelf: TTLCache[Address, Ledger] = TTLCache(_SHELF_BYTES, _SHELF_SECONDS, getsizeof=_weight)

    async def __aenter__(self) -> Self:
        self._offers = await self.bus.roster.take_offers(self.id, self._consider)
        self._chores = [asyncio.create_task(each) for each in (self._beat(), self.quarantine.run())]
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel([*self._tasks.values(), *self._visits, *self._chores])
        await self._offers.close()

    def admit(self, kind: Kind, address: Address, ticket: Ticket, stored: Stored) -> None:
        """Take a ticket from the broker. It holds a slot until its mail is in the journal."""
        if (activation := self.active.get(address)) is None:
            activation = self.active[address] = Activation(self, kind, address, self.deps)
            self._tasks[activation] = asyncio.create_task(self._tend(activation), name=f"trouper-{address}")
        activation.inbox.add(ticket, stored)
        activation.stir()
        self.recount(activation)

    def recount(self, activation: Activation) -> None:
        """An activation holds one slot, and one more for each further ticket."""
        due = max(len(activation.inbox.tickets), 1) if activation in self._tasks else 0
        held = self._slots_held.pop(activation, 0)
        if due:
            self._slots_held[activation] = due
        if due != held:
            self.slots.release(held - due)

    def visit(self, activation: Activation) -> asyncio.Task[None]:
        """Run a script's activation, once no other has its address."""
        task = asyncio.create_task(self._host(activation), name=f"trouper-{activation.address}")
        self._visits.add(task)
        task.add_done_callback(self._visits.remove)
        return task

    async def _host(self, activation: Activation) -> None:
        while (other := self.active.get(activation.address)) is not None:
            await other.gone.wait()
        self.active[activation.address] = activation
        try:
            await activation.live()
        finally:
            await self._dismiss(activation)

    async def _tend(self, activation: Activation) -> None:
        pause = 0.0
        try:
            await activation.live()
        except Exception as error:  # noqa: BLE001 - One actor's trouble must not stop the others.
            pause = self.timing.grace
            await park(self.bus, activation.address, error)
        finally:
            del self._tasks[activation]
            await self._dismiss(activation, pause)

    async def _dismiss(self, activation: Activation, pause: float = 0) -> None:
        del self.active[activation.address]
        activation.gone.set()
        self.recount(activation)
        await activation.inbox.give_all_back(pause)

    async def drain(self) -> None:
        """Start nothing new, and wait until every effect in flight is recorded and its actor let go."""
        self.draining = True
        for activation in self.active.values():
            activation.stir()
        while self._tasks:
            await asyncio.wait(self._tasks.values())

    async def ledger(self, kind: Kind, head: Committed, deps: object) -> Ledger:
        ledger = self._shelf.pop(head.address, None)
        if ledger is None or ledger.kind != kind or ledger.deps is not deps or ledger.head.seq > head.seq:
            ledger = Ledger(kind, head.address, deps)
        await ledger.catch_up(self.bus.journal, head)
        return ledger

    def note_trouble(self, name: str, trouble: str, until: float) -> None:
        if until > time.time():
            if name not in self.all_problems():
                log.warning("%s: %s", name, trouble)
            self._troubles[name] = trouble, max(until + self.timing.lease, self._troubles.get(name, ("", 0))[1])

    def all_problems(self) -> dict[str, str]:
        return {name: text for name, (text, until) in self._troubles.items() if until > time.time()} | self.problems

    def shelve(self, ledger: Ledger) -> None:
        if ledger.behavior.expects_more():
            self._shelf[ledger.head.address] = ledger

    def _consider(self, offer: Offer) -> Answer:
        activation = self.active.get(offer.address)
        if activation is None or not activation.owning:
            return Answer.DISOWNED
        if offer.tickets:
            # What is dropped here lapses, and is delivered again.
            for ticket in offer.tickets[: max(_MAX_TICKETS - len(activation.inbox.tickets), 0)]:
                activation.inbox.add(ticket)
            activation.stir()
            self.recount(activation)
        return Answer.TAKEN

    async def _beat(self) -> None:
        seen: set[str] = set()
        while True:
            await asyncio.sleep(self.timing.beat)
            held = {ticket.ack_subject for each in self.active.values() for ticket in each.inbox.tickets.values()}
            held |= self.kept
            for ack_subject in held & seen:  # Most tickets are settled before they need one.
                await self.bus.tickets.keep(ack_subject)
            seen = held
            self._shelf.expire()
