"""The JetStream calls that the bus needs. Each is tried again until the broker gives a definite answer."""

import asyncio
import itertools
import logging
import time
from base64 import b64decode
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json, to_json

from trouper.bus.address import Address
from trouper.bus.connection import Connection, NoResponders, Unavailable
from trouper.bus.subjects import Subjects
from trouper.errors import BrokerError, StoreFull

T = TypeVar("T")
log = logging.getLogger("trouper")
NO_MESSAGE, NOT_DELETED, NO_STREAM, WRONG_SEQUENCE = 10037, 10057, 10059, 10071
_SEQUENCE_GONE = 10043
_IN_USE = 10058
_FULL = {10002, 10023, 10047, 10077}
_BUSY = {10008, 10118, 10158, 10164}
_OLDEST_SERVER = (2, 9, 10)


class Refused(BrokerError):
    def __init__(self, code: int | None, description: str | None) -> None:
        super().__init__(f"The broker refused a request: {description} (error {code}).")
        self.code = code


def refusal(code: int | None, description: str | None) -> BrokerError:
    if code in _FULL:
        return StoreFull(f"The broker's store is full ({description}). Give it more room, or let queued tasks finish.")
    return Refused(code, description)


async def wait_for_room(address: Address, write: Callable[[], Awaitable[T]], *, patient: bool = True) -> T:
    """Work that has begun may hold results that exist nowhere else, so it outwaits a full store."""
    tries = itertools.count()
    while True:
        try:
            return await write()
        except StoreFull as error:
            if not patient:
                raise
            if next(tries) % 60 == 0:
                log.error("A write for %s waits for room. %s", address, error)
        await asyncio.sleep(1)


class Stored(NamedTuple):
    subject: str
    seq: int
    time: float
    data: bytes


class Streams:
    def __init__(self, connection: Connection, subjects: Subjects) -> None:
        self.connection = connection
        self._subjects = subjects

    async def prepare(self) -> None:
        """Check the server, and create whichever of the namespace's streams it lacks."""
        url = self.connection.url
        if self.connection.server_version < _OLDEST_SERVER:
            raise BrokerError(f"The broker at {url} is older than NATS 2.9.10. Upgrade it.")
        try:
            await self.connection.request("$JS.API.INFO")
        except NoResponders:
            raise BrokerError(f"The broker at {url} has no JetStream. Start it with `-js`.") from None
        except Unavailable:
            raise BrokerError(f"JetStream at {url} does not answer. Check this user's permissions.") from None
        await self._create_streams()

    async def _create_streams(self) -> None:
        """One that exists stays as it is, since an operator may have tuned it."""
        journal = await self.api(f"STREAM.INFO.{self._subjects.journal_stream}", unless={NO_STREAM})
        for config in self._subjects.streams():
            name = config["name"]
            if await self.api(f"STREAM.INFO.{name}", unless={NO_STREAM}):
                continue
            if config.get("retention") == "workqueue" and journal and journal["state"]["messages"]:
                # It was deleted. If it counted from 1 again, the journal's cursors would pass over new mail.
                if self.connection.server_version < (2, 10):
                    raise BrokerError(f"The stream {name} was deleted. Restore it, or upgrade to NATS 2.10.")
                config["first_seq"] = time.time_ns() // 1000
            await self.api(f"STREAM.CREATE.{name}", config, unless={_IN_USE})

    async def api(self, path: str, body: object = None, *, unless: set[int] | None = None) -> dict[str, Any]:
        """Call the JetStream API. An error whose code is in `unless` gives an empty answer."""
        return await self._call(f"$JS.API.{path}", b"" if body is None else to_json(body), None, unless)

    async def store(self, subject: str, data: bytes, headers: dict[str, str]) -> dict[str, Any]:
        """Publish until acknowledged. The headers must make a resend harmless."""
        return await self._call(subject, data, headers, None)

    async def _call(
        self, subject: str, data: bytes, headers: dict[str, str] | None, unless: set[int] | None
    ) -> dict[str, Any]:
        pause = 0.02
        while True:
            try:
                answer: dict[str, Any] = from_json(await self.connection.request(subject, data, headers))
            except NoResponders:
                if headers and pause == 1:  # No election is this slow to start: was the store replaced?
                    await self._create_streams()
            except Unavailable:
                await self.connection.up.wait()
            else:
                if "error" not in answer:
                    return answer
                code = answer["error"].get("err_code")
                if unless and code in unless:
                    return {}
                if code == NO_STREAM:
                    await self._create_streams()
                if code not in _BUSY and (code != NO_STREAM or pause == 1):
                    raise refusal(code, answer["error"].get("description"))
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)

    async def next(self, stream: str, subject: str, after: int) -> Stored | None:
        return await self._get(stream, {"seq": after + 1, "next_by_subj": subject})

    async def at(self, stream: str, seq: int) -> Stored | None:
        return await self._get(stream, {"seq": seq})

    async def last(self, stream: str, subject: str) -> Stored | None:
        return await self._get(stream, {"last_by_subj": subject})

    async def _get(self, stream: str, query: dict[str, object]) -> Stored | None:
        # Not the quicker "direct get", which a replica may answer with stale data.
        answer = await self.api(f"STREAM.MSG.GET.{stream}", query, unless={NO_MESSAGE})
        if not (found := answer.get("message")):
            return None
        stored_at = datetime.fromisoformat(found["time"]).timestamp()
        return Stored(found["subject"], found["seq"], stored_at, b64decode(found.get("data", "")))

    async def delete(self, stream: str, seq: int) -> None:
        gone = {NO_MESSAGE, NOT_DELETED, _SEQUENCE_GONE}
        await self.api(f"STREAM.MSG.DELETE.{stream}", {"seq": seq, "no_erase": True}, unless=gone)

    async def state(self, stream: str) -> dict[str, int]:
        """Among others: `messages`, `bytes`, `first_seq` and `last_seq`."""
        state: dict[str, int] = (await self.api(f"STREAM.INFO.{stream}"))["state"]
        return state
