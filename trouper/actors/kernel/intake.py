"""Pulling tickets for one queue, no faster than the worker can start them."""

import asyncio
import logging
import time
from contextlib import suppress

from trouper.actors.kernel.behavior import Kind
from trouper.actors.kernel.host import Host
from trouper.bus.lanes import CONTROL, TIMER, WORK
from trouper.bus.mail import Letter, Position
from trouper.bus.pull import MAX_BATCH, PullBroken, Pulled, Puller
from trouper.bus.tickets import Queue, Ticket
from trouper.errors import TrouperError, explain

log = logging.getLogger("trouper")


class Intake:
    def __init__(self, host: Host, kind: Kind, queue: Queue) -> None:
        self._host = host
        self._bus = host.bus
        self._kind = kind
        self._queue = queue

    async def run(self) -> None:
        serve = {CONTROL: self._serve_control, TIMER: self._serve_timers}.get(self._queue.lane, self._serve_work)
        while True:
            try:
                with suppress(PullBroken):
                    async with self._bus.tickets.pull(self._queue) as puller:
                        await serve(puller)
                await asyncio.sleep(0.05)
                await self._bus.tickets.create(self._queue)  # It may have gone with the broker's store.
            except Exception as error:  # A worker that has stopped pulling would look healthy.
                problem = f"Cannot take mail for {self._kind.name}, and will try again. {explain(error)}"
                log.error("%s", problem, exc_info=not isinstance(error, TrouperError))
                await asyncio.sleep(self._host.timing.grace)

    async def _serve_work(self, puller: Puller) -> None:
        """A queue with a backlog waits in line for slots. An empty one keeps a request for one ticket open."""
        slots, backlog = self._host.slots, 1
        while True:
            if backlog:
                reserved = await slots.reserve(min(backlog, MAX_BATCH), first=self._queue.lane == WORK)
                try:
                    batch = await puller.fetch(reserved)
                    self._admit(batch)
                finally:
                    slots.release(reserved)
            else:
                batch = await puller.wait(1)
                if slots.free <= 0:
                    for pulled in batch:
                        await self._bus.tickets.give_back(pulled.ack_subject)
                    backlog = 1
                    continue
                self._admit(batch)
            backlog = batch[-1].behind if batch else 0

    async def _serve_control(self, puller: Puller) -> None:
        while True:
            self._admit(await puller.wait(1))

    async def _serve_timers(self, puller: Puller) -> None:
        """A timer is a ticket that is returned with a delay until it is due, and then becomes mail."""
        mailboxes, tickets = self._bus.mailboxes, self._bus.tickets
        while True:
            for stored, ack_subject, _, _ in await puller.wait(64):
                mail, _ = await mailboxes.open(stored)
                if (remaining := mail.body.get("at", 0) - time.time()) > 0:
                    await tickets.give_back(ack_subject, remaining)
                else:
                    await mailboxes.post(Letter(mailboxes.route(stored)[0], WORK, mail), f"due.{mail.id}")
                    await tickets.ack(ack_subject)

    def _admit(self, batch: list[Pulled]) -> None:
        for stored, ack_subject, _, _ in batch:
            address, lane = self._bus.mailboxes.route(stored)
            ticket = Ticket(Position(lane, stored.seq), stored.subject, ack_subject)
            self._host.admit(self._kind, address, ticket, stored)
