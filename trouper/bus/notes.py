"""Notes: the latest value on a topic, which anyone can list or follow without knowing whose journal it came from."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Generic, NamedTuple, TypeVar

from trouper.bus.address import new_id
from trouper.bus.blobs import Blobs
from trouper.bus.census import subject_counts
from trouper.bus.envelope import Envelopes, blob_of
from trouper.bus.mail import Note
from trouper.bus.refusals import WRONG_SEQUENCE, Refused
from trouper.bus.replay import replay
from trouper.bus.streams import Stored, Streams
from trouper.bus.subjects import Subjects

T = TypeVar("T")


class Noted(NamedTuple, Generic[T]):
    topic: str
    seq: int
    time: float
    value: T
    blob: str | None


class Notes:
    def __init__(self, streams: Streams, subjects: Subjects, envelopes: Envelopes, blobs: Blobs) -> None:
        self._streams = streams
        self._subjects = subjects
        self._envelopes = envelopes
        self._blobs = blobs
        self._stream = subjects.note_stream

    async def put(self, note: Note) -> None:
        await self._store(note, {"Nats-Msg-Id": new_id()})

    async def replace(self, note: Note, seq: int) -> bool:
        """`put`, unless the topic has changed since `seq`, which is 0 for one that must be new."""
        try:
            await self._store(note, {"Nats-Expected-Last-Subject-Sequence": str(seq)})
        except Refused as refused:
            if refused.code != WRONG_SEQUENCE:
                raise
            return False
        return True

    async def _store(self, note: Note, headers: dict[str, str]) -> None:
        subject = self._subjects.note(note.topic)
        await self._streams.store(subject, await self._envelopes.seal(note.value, subject), headers)

    async def get(self, kind: type[T], topic: str) -> Noted[T] | None:
        stored = await self._streams.last(self._stream, self._subjects.note(topic))
        return await self._open(kind, stored) if stored else None

    async def read(self, kind: type[T], pattern: str, *, follow: bool = False) -> AsyncGenerator[Noted[T]]:
        """Oldest first. A topic comes again if it changes meanwhile."""
        subject = self._subjects.note(pattern)
        async with aclosing(replay(self._streams, self._stream, subject, 0, follow=follow)) as notes:
            async for stored in notes:
                yield await self._open(kind, stored)

    async def count(self, pattern: str) -> int:
        return sum([n async for _, n in subject_counts(self._streams, self._stream, self._subjects.note(pattern))])

    async def drop(self, noted: Noted[Any]) -> None:
        """By its sequence, so that a newer note on the topic stays."""
        await self._streams.delete(self._stream, noted.seq)
        if noted.blob:
            await self._blobs.delete(noted.blob)

    async def _open(self, kind: type[T], stored: Stored) -> Noted[T]:
        value, blob = await self._envelopes.open(kind, stored.data), blob_of(stored.data)
        return Noted(stored.subject.split(".", 2)[2], stored.seq, stored.time, value, blob.subject if blob else None)
