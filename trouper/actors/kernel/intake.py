"""Pulling tickets for one queue, no faster than the worker can start them."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress

from trouper.actors.kernel.behavior import Kind
from trouper.actors.kernel.host import Host
from trouper.bus.lanes import CONTROL, TASK, TIMER, Priority, family, priority_of
from trouper.bus.mail import Delayed, Letter, Position
from trouper.bus.pull import MAX_BATCH, PullBroken, Pulled, Puller
from trouper.bus.tickets import Queue, Ticket
from trouper.errors import TrouperError, explain
from trouper.values import adapter

log = logging.getLogger("trouper")
Gate = Callable[[Priority], Awaitable[bool]]  # Whether new tasks may leave the broker.


class Pump(ABC):
    """Pulls from one consumer for as long as the worker lives."""

    def __init__(self, host: Host, name: str) -> None:
        self._host = host
        self._bus = host.bus
        self._name = name

    @abstractmethod
    async def prepare(self) -> None:
        """Create the consumer, unless it exists."""

    @abstractmethod
    async def _pull(self) -> None: ...

    async def run(self) -> None:
        problems = self._host.problems
        while True:
            try:
                with suppress(PullBroken):
                    await self._pull()
                await asyncio.sleep(0.05)
                await self.prepare()  # It may have gone with the broker's store.
            except Exception as error:  # A worker that has stopped pulling would look healthy.
                problem = problems[self._name] = f"Cannot take mail, and will try again. {explain(error)}"
                log.error("%s: %s", self._name, problem, exc_info=not isinstance(error, TrouperError))
                await asyncio.sleep(self._host.timing.grace)
                problems.pop(self._name, None)


class Intake(Pump):
    def __init__(self, host: Host, kind: Kind, queue: Queue, gate: Gate | None = None) -> None:
        super().__init__(host, kind.name)
        self._kind = kind
        self._queue = queue
        self._gate = gate

    async def prepare(self) -> None:
        await self._bus.tickets.create(self._queue)

    async def _pull(self) -> None:
        serve = {CONTROL: self._serve_control, TIMER: self._serve_timers}.get(self._queue.lane, self._serve_work)
        async with self._bus.tickets.pull(self._queue) as puller:
            await serve(puller)

    async def _serve_work(self, puller: Puller) -> None:
        """A queue with a backlog waits in line for slots. An empty one keeps a request for one ticket open."""
        slots = self._host.slots
        while True:
            batch = await puller.wait(1)
            if is_taken := await self._is_welcome(batch, await self._may_start()) and slots.free > 0:
                self._admit(batch)
            else:
                await self._give_back(batch)
            if backlog := batch[-1].behind + (not is_taken):
                await self._serve_backlog(puller, backlog)

    async def _serve_backlog(self, puller: Puller, backlog: int) -> None:
        slots, lane, is_welcome = self._host.slots, self._queue.lane, True
        with slots.backlog(lane):
            while backlog and is_welcome:
                reserved = await slots.reserve(min(backlog, MAX_BATCH), lane)
                try:
                    may_start = await self._may_start()
                    batch = await puller.fetch(reserved if may_start else 1)
                    if is_welcome := await self._is_welcome(batch, may_start):
                        self._admit(batch)
                finally:
                    slots.release(reserved)
                backlog = batch[-1].behind if batch else 0
        if not is_welcome:
            # The broker sends it again before any new one, and in turn with those of runs whose worker died.
            await self._give_back(batch)
            await asyncio.sleep(self._host.timing.beat)

    async def _is_welcome(self, batch: list[Pulled], may_start: bool) -> bool:
        return may_start or all([await self._has_begun(each) for each in batch])

    async def _may_start(self) -> bool:
        if family(self._queue.lane) != TASK:
            return True
        if may_start := await self._bus.room.may_start():
            self._host.problems.pop("store", None)
        elif "store" not in self._host.problems:
            self._host.problems["store"] = problem = "The store is nearly full, so no new task is started."
            log.error("%s Run `trouper prune`, or raise the broker's limit.", problem)
        return may_start and (self._gate is None or await self._gate(priority_of(self._queue.lane)))

    async def _has_begun(self, pulled: Pulled) -> bool:
        address, lane = self._bus.mailboxes.route(pulled.stored)
        head = await self._bus.journal.head(address)
        is_overtaken = head.seq and address.session is None  # As by a cancel, so that taking it starts nothing.
        return bool(is_overtaken) or head.entry.has_taken(Position(lane, pulled.stored.seq))

    async def _serve_control(self, puller: Puller) -> None:
        while True:
            self._admit(await puller.wait(1))

    async def _serve_timers(self, puller: Puller) -> None:
        while True:
            await asyncio.gather(*map(self._serve_timer, await puller.wait(64)))

    async def _serve_timer(self, pulled: Pulled) -> None:
        """A timer is a ticket that is returned with a delay until it is due, and then becomes mail."""
        mailboxes, tickets = self._bus.mailboxes, self._bus.tickets
        timer, fault = await mailboxes.open(pulled.stored)
        if fault:  # Newer code may have set it, and will be able to read it.
            log.error("A timer for %s is left for another worker. %s", self._name, fault)
            await tickets.give_back(pulled.ack_subject, self._host.timing.grace)
            return
        at, lane, mail = adapter(Delayed).validate_python(timer.body)
        if (remaining := at - time.time()) > 0:
            await tickets.give_back(pulled.ack_subject, remaining)
        else:
            await mailboxes.post(Letter(mailboxes.route(pulled.stored)[0], lane, mail), f"due.{pulled.stored.seq}")
            await tickets.ack(pulled.ack_subject)

    def _admit(self, batch: list[Pulled]) -> None:
        for stored, ack_subject, _, _ in batch:
            address, lane = self._bus.mailboxes.route(stored)
            ticket = Ticket(Position(lane, stored.seq), stored.subject, ack_subject)
            self._host.admit(self._kind, address, ticket, stored)

    async def _give_back(self, batch: list[Pulled]) -> None:
        for pulled in batch:
            await self._bus.tickets.give_back(pulled.ack_subject)
