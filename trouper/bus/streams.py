"""The JetStream calls that the bus needs. Each is tried again until the broker gives a definite answer."""

import asyncio
import itertools
import logging
import math
import time
from base64 import b64decode
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json, to_json

from trouper.bus.address import Address
from trouper.bus.connection import REQUEST_TIMEOUT, Connection, NoResponders, Unavailable
from trouper.bus.provisioning import Provisioning
from trouper.bus.refusals import (
    NO_MESSAGE,
    NO_STREAM,
    NOT_DELETED,
    SEQUENCE_GONE,
    refusal,
    will_pass,
)
from trouper.bus.subjects import Subjects
from trouper.errors import StoreFull

T = TypeVar("T")
log = logging.getLogger("trouper")
_ID = "Nats-Msg-Id"
_LONGEST_PAUSE = 1.0
_WORRYING_SECONDS = 15  # Longer than an election.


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
    """New streams get `replicas` copies: by default three on a cluster, and one on a single server."""

    def __init__(self, connection: Connection, subjects: Subjects, replicas: int | None = None) -> None:
        self.connection = connection
        self._provisioning = Provisioning(self, subjects, replicas)
        self._stalled_since: float | None = None
        self._warned_at = -math.inf

    @property
    def stalled_for(self) -> float:
        """How long the broker has given no definite answer. A cluster without a quorum is far from silent."""
        return 0 if self._stalled_since is None else time.monotonic() - self._stalled_since

    async def prepare(self) -> None:
        """Check the server, and create whichever of the namespace's streams it lacks."""
        await self._provisioning.check_server()
        await self._provisioning.create_streams()

    async def api(
        self, path: str, body: object = None, *, unless: set[int] | None = None, hasty: bool = False
    ) -> dict[str, Any]:
        """Call the JetStream API. An error whose code is in `unless` gives an empty answer.

        A `hasty` call is soon made again, for when a cluster may have handed it to a server that is down.
        """
        return await self._call(f"$JS.API.{path}", b"" if body is None else to_json(body), None, unless, hasty)

    async def store(self, subject: str, data: bytes, headers: dict[str, str]) -> dict[str, Any]:
        """Publish until acknowledged. The headers must make a resend harmless."""
        return await self._call(subject, data, headers, None)

    async def _call(
        self, subject: str, data: bytes, headers: dict[str, str] | None, unless: set[int] | None, hasty: bool = False
    ) -> dict[str, Any]:
        pause, began = 0.02, time.monotonic()
        while True:
            is_lasting = pause == _LONGEST_PAUSE
            timeout = 0.4 + 4 * pause if hasty else REQUEST_TIMEOUT
            try:
                answer: dict[str, Any] = from_json(
                    await self.connection.request(subject, data, headers, timeout=timeout)
                )
            except NoResponders:
                why = "nothing listens there"
                if headers and is_lasting:  # Is this an election, or was the store replaced?
                    await self._provisioning.create_streams()
            except Unavailable:
                why = "no answer"
                await self.connection.up.wait()
            else:
                error = answer.get("error", {})
                code, why = error.get("err_code"), error.get("description") or _doubt(subject, answer)
                if not why or (unless and code in unless):
                    self._stalled_since = None
                    return {} if error else answer
                if not error:
                    if headers and is_lasting:  # A lost write keeps its id for minutes. Receivers drop repeats.
                        headers = {**headers, _ID: f"{headers[_ID]}+"}
                elif code == NO_STREAM and self.connection.is_clustered:
                    if is_lasting:  # A server that is starting says this of a stream that it has yet to load.
                        await self._provisioning.create_streams()
                elif code == NO_STREAM and not is_lasting:
                    await self._provisioning.create_streams()
                elif not will_pass(subject, code, why):
                    self._stalled_since = None
                    raise refusal(code, why)
            self._note_delay(subject, why, began)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _note_delay(self, subject: str, why: str, began: float) -> None:
        now = time.monotonic()
        self._stalled_since = self._stalled_since or began
        if now - began > _WORRYING_SECONDS and now - self._warned_at > 60 and self.connection.is_clustered:
            self._warned_at = now
            log.warning("Still waiting for the broker's cluster (%s: %s). Are all of its servers up?", subject, why)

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
        gone = {NO_MESSAGE, NOT_DELETED, SEQUENCE_GONE}
        await self.api(f"STREAM.MSG.DELETE.{stream}", {"seq": seq, "no_erase": True}, unless=gone)

    async def state(self, stream: str) -> dict[str, int]:
        """Among others: `messages`, `bytes`, `first_seq` and `last_seq`."""
        state: dict[str, int] = (await self.api(f"STREAM.INFO.{stream}"))["state"]
        return state


def _doubt(subject: str, answer: dict[str, Any]) -> str:
    """Why an answer that is not an error cannot be relied on. Only a cluster gives these."""
    if answer.get("duplicate") and not answer.get("seq"):
        return "the first copy of this write is not committed, and may never be"
    if subject.startswith("$JS.API.STREAM.INFO.") and "cluster" in answer and not answer["cluster"].get("leader"):
        return "the stream has no leader, and a replica may be behind"
    return ""
