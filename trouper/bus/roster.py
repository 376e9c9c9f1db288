"""Workers talking to workers: who is there, and who takes a ticket."""

import asyncio
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from nats.aio.msg import Msg
from pydantic import BaseModel

from trouper.bus.address import Address
from trouper.bus.connection import Connection, NoResponders, Subscription, Unavailable
from trouper.bus.envelope import Envelopes
from trouper.bus.subjects import Subjects
from trouper.bus.tickets import Ticket

_ROLL_CALL = 0.3


class WorkerInfo(BaseModel, frozen=True):
    id: str
    host: str
    pid: int
    started: float
    version: str
    hosts: dict[str, str]  # The kind of each name, such as agent, toolset or actor.
    problems: dict[str, str]  # What is wrong with each component that is not well.
    concurrency: int
    active: int
    draining: bool


class Offer(NamedTuple):
    address: Address
    tickets: list[Ticket]


class Answer(Enum):
    TAKEN = b"taken"  # It owns the actor, and now holds the tickets.
    DISOWNED = b"disowned"  # It lives, and does not own the actor.
    ABSENT = b"absent"  # The broker has no connection from it.
    SILENT = b"silent"


class Roster:
    def __init__(self, connection: Connection, subjects: Subjects, envelopes: Envelopes) -> None:
        self._connection = connection
        self._subjects = subjects
        self._envelopes = envelopes

    async def offer(self, worker: str, offer: Offer, timeout: float) -> Answer:
        subject = self._subjects.offers(worker)
        data = await self._envelopes.seal(offer, subject)
        try:
            return Answer(await self._connection.request(subject, data, timeout=timeout))
        except NoResponders:
            return Answer.ABSENT
        except Unavailable:
            return Answer.SILENT

    async def take_offers(self, worker: str, consider: Callable[[Offer], Answer]) -> Subscription:
        async def on_offer(message: Msg) -> None:
            answer = consider(await self._envelopes.open(Offer, message.data))
            await self._connection.publish(message.reply, answer.value)

        return await self._connection.subscribe(self._subjects.offers(worker), on_offer)

    async def enrol(self, describe: Callable[[], WorkerInfo]) -> list[Subscription]:
        async def on_call(message: Msg) -> None:
            await self._connection.publish(message.reply, describe().model_dump_json().encode())

        subjects = map(self._subjects.roll_call, (None, *describe().hosts))
        return [await self._connection.subscribe(subject, on_call) for subject in subjects]

    async def is_hosted(self, name: str) -> bool:
        """False only when the broker is sure that no connected worker hosts the name."""
        try:
            await self._connection.request(self._subjects.roll_call(name), timeout=1)
        except Unavailable as error:
            return not isinstance(error, NoResponders)
        return True

    async def workers(self) -> list[WorkerInfo]:
        """Those that answer within a moment."""
        found: list[WorkerInfo] = []

        async def on_answer(message: Msg) -> None:
            if message.data:
                found.append(WorkerInfo.model_validate_json(message.data))

        inbox = self._connection.new_inbox()
        subscription = await self._connection.subscribe(inbox, on_answer)
        try:
            await self._connection.publish(self._subjects.roll_call(), reply=inbox)
            await asyncio.sleep(_ROLL_CALL)
        finally:
            await subscription.close()
        return sorted(found, key=lambda worker: worker.started)
