"""Deliveries, which are only wake-up tickets: a shared consumer gives neither order nor exclusion."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from trouper.bus.address import SYSTEM, Address
from trouper.bus.lanes import CONTROL, TASK, TASK_LANES, TIMER, WORK_LANES
from trouper.bus.mail import Position
from trouper.bus.pull import Puller
from trouper.bus.streams import Streams
from trouper.bus.subjects import Subjects


class Ticket(NamedTuple):
    """Says that a message exists. Whoever knows `ack_subject` can keep, return or delete it."""

    position: Position
    subject: str
    ack_subject: str


class Queue(NamedTuple):
    """One durable consumer, shared by all the workers that host a name."""

    lane: str
    consumer: str
    subject: str
    lease: float  # A ticket that is not kept alive for this long is delivered again.


class Tickets:
    def __init__(self, streams: Streams, subjects: Subjects) -> None:
        self._streams = streams
        self._connection = streams.connection
        self._subjects = subjects

    def queues(self, name: str, lease: float) -> list[Queue]:
        everyone = Address(name, ">")
        lanes = (CONTROL, TIMER, *WORK_LANES, *TASK_LANES)
        queues = [Queue(lane, f"{lane}_{name}", self._subjects.lane(lane, everyone), lease) for lane in lanes]
        if name.startswith(SYSTEM):  # These perform no effects, so their mail needs no slot.
            return queues[:2]
        return [*queues, Queue(TASK, f"open_{name}", self._subjects.open_tasks(name), lease)]

    async def create(self, queue: Queue) -> None:
        stream = self._subjects.stream_of(queue.lane)
        config = {
            "durable_name": queue.consumer,
            "filter_subject": queue.subject,
            "ack_policy": "explicit",
            "ack_wait": int(queue.lease * 1e9),
            "max_ack_pending": 10_000 if queue.lane == CONTROL else -1,  # Slots bound the other lanes.
            "max_waiting": 10_000,
        }
        path = f"CONSUMER.DURABLE.CREATE.{stream}.{queue.consumer}"
        await self._streams.api(path, {"stream_name": stream, "config": config})

    @asynccontextmanager
    async def pull(self, queue: Queue) -> AsyncIterator[Puller]:
        puller = Puller(self._connection, self._subjects.stream_of(queue.lane), queue.consumer)
        try:
            async with puller:
                yield puller
        finally:
            for pulled in puller.leftovers():
                await self.give_back(pulled.ack_subject)

    # Losing any of these three costs one more delivery and nothing else, so none waits for an answer.

    async def ack(self, ack_subject: str) -> None:
        await self._connection.publish(ack_subject)

    async def keep(self, ack_subject: str) -> None:
        await self._connection.publish(ack_subject, b"+WPI")

    async def give_back(self, ack_subject: str, delay: float = 0) -> None:
        await self._connection.publish(ack_subject, b'-NAK {"delay":%d}' % (delay * 1e9) if delay else b"-NAK")
