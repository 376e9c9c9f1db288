"""Payloads too large for one message, kept in pieces under a subject that says when they were stored, and for what."""

import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from trouper.bus.address import new_id
from trouper.bus.census import subject_counts
from trouper.bus.replay import scan
from trouper.bus.streams import Streams
from trouper.bus.subjects import Subjects
from trouper.errors import StoreFull, Unreadable

_HEADROOM = 8 * 1024  # The broker counts headers towards its limit, and hangs up on whoever passes it.


class Blob(NamedTuple):
    subject: str
    pieces: list[int]  # A resend may have stored a piece twice, so they are named.


class Listed(NamedTuple):
    subject: str
    time: float
    stored_for: str  # The subject of the message that was to point to it.


class Blobs:
    def __init__(self, streams: Streams, subjects: Subjects) -> None:
        self._streams = streams
        self._subjects = subjects
        self._stream = subjects.blob_stream

    @property
    def largest_message(self) -> int:
        return self._streams.connection.client.max_payload - _HEADROOM

    @property
    def threshold(self) -> int:
        """Anything larger goes here."""
        return min(256 * 1024, self.largest_message)

    async def put(self, data: bytes, stored_for: str) -> Blob:
        id, size = f"{int(time.time())}-{new_id()}", self.threshold
        blob = Blob(self._subjects.blob(f"{id}.{stored_for}"), [])
        try:
            for at in range(0, len(data), size):
                ack = await self._streams.store(blob.subject, data[at : at + size], {"Nats-Msg-Id": f"{id}.{at}"})
                blob.pieces.append(ack["seq"])
        except StoreFull:
            await self.delete(blob.subject)
            raise
        return blob

    async def get(self, blob: Blob) -> bytes:
        wanted = set(blob.pieces)
        pieces = [each.data async for each in scan(self._streams, self._stream, blob.subject) if each.seq in wanted]
        if len(pieces) != len(wanted):
            raise Unreadable(
                f"{self._stream} holds {len(pieces)} of a blob's {len(wanted)} pieces. Restore it from a backup."
            )
        return b"".join(pieces)

    async def delete(self, subject: str) -> None:
        await self._streams.api(f"STREAM.PURGE.{self._stream}", {"filter": subject})

    async def listed(self) -> AsyncIterator[Listed]:
        async for subject, _ in subject_counts(self._streams, self._stream):
            _, _, id, stored_for = subject.split(".", 3)
            yield Listed(subject, int(id.partition("-")[0]), stored_for)
