"""Pulling from a JetStream consumer, one request at a time."""

import asyncio
from collections import deque
from typing import NamedTuple, Self

from nats.aio.msg import Msg
from pydantic_core import to_json

from trouper.bus.connection import REQUEST_TIMEOUT, Connection
from trouper.bus.streams import Stored
from trouper.loops import within

MAX_BATCH = 512
LONG_POLL = 5.0
_SPENT = ("Batch Completed", "Message Size Exceeds MaxBytes")  # The two 409s that end only the request.


class Pulled(NamedTuple):
    stored: Stored
    ack_subject: str
    number: int  # Counts the consumer's deliveries.
    behind: int  # How many more messages the consumer held.


class PullBroken(Exception):
    """Deliveries may have been lost, or the consumer may be gone."""


class Puller:
    def __init__(self, connection: Connection, stream: str, consumer: str) -> None:
        self._connection = connection
        self._subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        self._inbox = connection.new_inbox()
        self._arrived: deque[Pulled] = deque()  # Bounded by what was asked for.
        self._changed = asyncio.Event()
        self._requests = 0
        self._owed = 0
        self._broken = False

    async def __aenter__(self) -> Self:
        self._subscription = await self._connection.subscribe(f"{self._inbox}.*", self._arrive, self._break)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._subscription.close()

    async def fetch(self, most: int) -> list[Pulled]:
        """What the consumer holds now, without waiting for more."""
        await self._request(most, {"no_wait": True})
        while self._owed:
            await self._change(REQUEST_TIMEOUT)
        return self.leftovers()

    async def wait(self, most: int) -> list[Pulled]:
        """The next messages, as soon as there is one. The request stays open for the rest of `most`."""
        while not self._arrived:
            if not self._owed:
                await self._request(most, {"expires": int(LONG_POLL * 1e9)})
            await self._change(LONG_POLL + REQUEST_TIMEOUT)
        return self.leftovers()

    def leftovers(self) -> list[Pulled]:
        pulled = list(self._arrived)
        self._arrived.clear()
        return pulled

    async def _request(self, most: int, options: dict[str, object]) -> None:
        self._requests += 1
        self._owed = min(most, MAX_BATCH)
        max_bytes = max(8 * 2**20, 2 * self._connection.client.max_payload)
        body = to_json({"batch": self._owed, "max_bytes": max_bytes, **options})
        if not await self._connection.publish(self._subject, body, f"{self._inbox}.{self._requests}"):
            self._broken = True

    async def _change(self, timeout: float) -> None:
        self._changed.clear()
        if self._broken or not await within(timeout, self._changed.wait()) or self._broken:
            raise PullBroken

    def _break(self) -> None:
        self._broken = True
        self._changed.set()

    async def _arrive(self, message: Msg) -> None:
        if message.reply:
            ack_subject, subject = self._subjects_of(message)
            _, seq, number, nanoseconds, behind = map(int, _numbers(ack_subject))
            stored = Stored(subject, seq, nanoseconds // 1000 / 1e6, message.data)
            self._arrived.append(Pulled(stored, ack_subject, number, behind))
            self._owed = max(self._owed - 1, 0)
        elif message.headers and message.subject == f"{self._inbox}.{self._requests}":
            status, reason = message.headers.get("Status"), message.headers.get("Description", "")
            self._broken |= status not in ("404", "408") and reason not in _SPENT
            self._owed = 0
        self._changed.set()

    def _subjects_of(self, message: Msg) -> tuple[str, str]:
        """Servers pass the two on as ACK@SUBJECT, and cut that at its last `@`, which may be the subject's own."""
        ack_subject, is_miscut, start = message.reply.partition("@")
        if not is_miscut:
            return ack_subject, message.subject
        is_uncut = message.subject.startswith(self._inbox)  # They leave it whole if it ends in one.
        return ack_subject, start if is_uncut else f"{start}@{message.subject}"


def deliveries(ack_subject: str) -> int:
    """How often the message has been delivered."""
    return int(_numbers(ack_subject)[0])


def _numbers(ack_subject: str) -> list[str]:
    """The subject has nine tokens, or, from newer servers, a domain and an account as well."""
    tokens = ack_subject.split(".")
    return tokens[4:9] if len(tokens) == 9 else tokens[6:11]
