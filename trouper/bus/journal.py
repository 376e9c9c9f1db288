"""The journal: one subject for each actor, appended to under a fence."""

import logging
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from trouper.bus.address import Address
from trouper.bus.envelope import Envelopes, blob_of
from trouper.bus.mail import Outbox, Position
from trouper.bus.refusals import WRONG_SEQUENCE, Refused
from trouper.bus.replay import replay, scan
from trouper.bus.streams import Stored, Streams, wait_for_room
from trouper.bus.subjects import Subjects
from trouper.errors import Unreadable

log = logging.getLogger("trouper")
TOMBSTONE = "pruned"


class Record(NamedTuple):
    """An event as it is stored."""

    type: str
    run_id: str | None
    data: dict[str, Any]


class Entry(NamedTuple):
    """One atomic step of an actor. The newest entry alone says who owns it and which mail it has taken."""

    writer: str
    time: float
    owned: bool  # Its writer has effects in flight or mail unsent.
    anchor: Position | None  # The message that is kept unacknowledged while work remains.
    cursors: dict[str, int]  # The last message taken from each lane.
    records: list[Record]
    outbox: Outbox | None
    timer: float | None = None  # The time for which a wake-up is set.
    base: int = 0  # The state can be folded from the entries after this one.
    snapshot: dict[str, Any] | None = None  # The state after this entry. It stands in for all before.
    origin: int = 0  # What is left of the entries up to this one was pruned.

    @property
    def owner(self) -> str | None:
        return self.writer if self.owned else None

    @property
    def is_tombstone(self) -> bool:
        """The journal was pruned. This stays, as an empty subject would accept a stale first writer."""
        return self.writer == TOMBSTONE

    def has_taken(self, position: Position) -> bool:
        return position.seq <= self.cursors.get(position.lane, 0)


class Committed(NamedTuple):
    address: Address
    seq: int
    entry: Entry
    size: int
    stored_at: float = 0  # By the broker's clock.
    blob: str | None = None


class Fenced(Exception):
    """Someone else has written to this journal since it was read."""


class Journal:
    def __init__(self, streams: Streams, subjects: Subjects, envelopes: Envelopes) -> None:
        self._streams = streams
        self._subjects = subjects
        self._stream = subjects.journal_stream
        self._envelopes = envelopes

    async def append(self, address: Address, entry: Entry, after: int, *, patient: bool = True) -> Committed:
        """Store `entry` if the journal ends at `after`, else raise `Fenced`. If `patient`, outwait a full store."""
        subject = self._subjects.journal(address)
        data = await wait_for_room(address, partial(self._envelopes.seal, entry, subject), patient=patient)
        seq = await wait_for_room(address, partial(self._store, subject, data, after), patient=patient)
        return Committed(address, seq, entry, self._envelopes.size(data))

    async def _store(self, subject: str, data: bytes, after: int) -> int:
        fence = {"Nats-Expected-Last-Subject-Sequence": str(after)}
        try:
            seq: int = (await self._streams.store(subject, data, fence))["seq"]
        except Refused as refused:
            if refused.code != WRONG_SEQUENCE:
                raise
            # This may be a resend, fenced out by its own first copy, whose acknowledgement was lost.
            stored = await self._streams.next(self._stream, subject, after)
            if stored is None or stored.data != data:
                raise Fenced from None
            return stored.seq
        return seq

    async def head(self, address: Address) -> Committed:
        """The newest entry, or a blank one at sequence 0."""
        stored = await self._streams.last(self._stream, self._subjects.journal(address))
        return await self.open(stored) if stored else blank(address)

    async def read(self, address: Address, after: int = 0) -> AsyncGenerator[Committed]:
        async for stored in scan(self._streams, self._stream, self._subjects.journal(address), after):
            yield await self.open(stored)

    async def read_to(self, head: Committed, after: int = 0) -> AsyncGenerator[Committed]:
        """Up to `head`, and none that has been written since or that a prune has yet to delete."""
        async with aclosing(self.read(head.address, max(after, head.entry.origin))) as entries:
            async for committed in entries:
                yield committed
                if committed.seq >= head.seq:
                    break

    async def replay(self, of: Address, start: int | datetime, *, follow: bool = False) -> AsyncGenerator[Committed]:
        """The entries of many actors: either part of `of` may be `*`. One bad entry hides no others."""
        subject = self._subjects.journal(of)
        async for stored in replay(self._streams, self._stream, subject, start, follow=follow):
            try:
                yield await self.open(stored)
            except Unreadable as error:
                log.warning("Skipped: %s", error)

    async def forget(self, seqs: Iterable[int]) -> None:
        """One by one: to purge a subject costs the broker time in proportion to all the subjects in the stream."""
        for seq in seqs:
            await self._streams.delete(self._stream, seq)

    async def end(self) -> int:
        """The sequence of the newest entry of any actor."""
        return (await self._streams.state(self._stream))["last_seq"]

    async def open(self, stored: Stored) -> Committed:
        address = Address(*stored.subject.split(".", 3)[2:])
        try:
            entry = await self._envelopes.open(Entry, stored.data)
        except Unreadable as error:
            raise Unreadable(f"Entry {stored.seq} in the journal of {address} cannot be read. {error}") from None
        blob = blob_of(stored.data)
        return Committed(
            address, stored.seq, entry, self._envelopes.size(stored.data), stored.time, blob.subject if blob else None
        )


def blank(address: Address) -> Committed:
    return Committed(address, 0, Entry("", 0.0, False, None, {}, [], None), 0)
