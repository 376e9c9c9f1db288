"""An actor's state as of one journal entry, and the draft of the entry that follows."""

import time
from collections.abc import Iterable
from contextlib import aclosing
from typing import Any

from trouper.actors.kernel.behavior import (
    Behavior,
    Decision,
    Fact,
    Interrupt,
    Kind,
    Start,
)
from trouper.actors.kernel.dead import bury
from trouper.bus.address import Address
from trouper.bus.events import cursor_at
from trouper.bus.journal import Committed, Entry, Journal, Record, blank
from trouper.bus.mail import Letter, Mail, Note, Outbox, Position, Reply
from trouper.bus.streams import Stored

_SNAPSHOT_BYTES = 32 * 1024


class Ledger:
    def __init__(self, kind: Kind, address: Address, deps: object) -> None:
        self.kind = kind
        self.deps = deps
        self.behavior: Behavior = kind.activate(address, deps)
        self.head = blank(address)
        self.cursor = ""  # Of the newest event.
        self.size = 0  # Of the entries that a replay would read.
        self._snapshot_size = 0
        self._restored = self.head  # The entry whose snapshot the behavior began from.
        self._is_outdated = False  # The last snapshot is of no use to this code.

    async def catch_up(self, journal: Journal, head: Committed) -> None:
        """Fold in the entries up to `head`, and none that may have been written since."""
        if head.seq > self.head.seq and not await self._read(journal, head, whole=False):
            await self._read(journal, head, whole=True)
            self._is_outdated = True
        self.behavior.check()

    async def _read(self, journal: Journal, head: Committed, *, whole: bool) -> bool:
        """If `whole`, only a tombstone stands in for entries. False at a snapshot that does not fit."""
        async with aclosing(journal.read_to(head, max(self.head.seq, 0 if whole else head.entry.base))) as entries:
            async for committed in entries:
                snapshot = committed.entry.snapshot
                if snapshot is None or (whole and not committed.entry.is_tombstone):
                    for fact in map(Fact.of, committed.entry.records):
                        if self.behavior.needs_past(fact):
                            await self._recall(journal)
                        self.behavior.apply(fact)
                elif self.behavior.fits(snapshot):
                    self.behavior = self.kind.activate(committed.address, self.deps)
                    self.behavior.restore(snapshot)
                    self._restored = committed._replace(entry=committed.entry._replace(records=[], snapshot=None))
                else:
                    return False
                self.move_to(committed)
        return True

    async def prepare(self, journal: Journal, mail: Mail) -> None:
        """Comes before the behavior is given any mail."""
        if self.behavior.needs_past(mail):
            await self._recall(journal)

    async def _recall(self, journal: Journal) -> None:
        """The behavior is not replaced, as effects in flight hold on to it."""
        past = Ledger(self.kind, self.head.address, self.deps)
        await past._read(journal, self._restored, whole=True)
        self.behavior.recall(past.behavior)

    def move_to(self, committed: Committed) -> None:
        self.head = committed
        if committed.entry.snapshot is not None:
            self.size, self._snapshot_size, self._is_outdated = 0, committed.size, False
        self.size += committed.size
        if committed.entry.records:
            self.cursor = cursor_at(committed.seq, len(committed.entry.records) - 1)

    def snapshot(self) -> dict[str, Any] | None:
        """One is due when the entries since the last outweigh half of it, which keeps the cost linear."""
        is_due = self._is_outdated or self.size > 1.5 * self._snapshot_size + _SNAPSHOT_BYTES
        return self.behavior.snapshot() if is_due else None


class Draft:
    """Facts are applied as they are drafted, so a ledger whose draft fails to commit must be dropped."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.now = time.time()
        self.cursors = dict(ledger.head.entry.cursors)
        self.timer = ledger.head.entry.timer
        self.taken: list[Position] = []
        self.records: list[Record] = []
        self.outbox = Outbox([], [], [])
        self.orders: list[Start | Interrupt] = []

    def take(self, position: Position) -> None:
        self.cursors[position.lane] = position.seq
        self.taken.append(position)

    def add(self, decisions: Iterable[Decision], source: Stored | None = None) -> bool:
        """Draft decisions, and say whether there were any."""
        decision = None
        for decision in decisions:
            if isinstance(decision, Start | Interrupt):
                self.orders.append(decision)
            elif isinstance(decision, Fact):
                self.records.append(decision.record())
                self._ledger.behavior.apply(decision)
            elif isinstance(decision, Letter):
                self.outbox.letters.append(decision)
            elif isinstance(decision, Reply):
                self.outbox.replies.append(decision)
            elif isinstance(decision, Note):
                self.outbox.notes.append(decision)
            else:
                self.add(bury(decision, self._ledger.head.address, self.now, source))
        return decision is not None

    def entry(self, writer: str, *, owned: bool, anchor: Position | None) -> Entry | None:
        """The entry to append, or None if it would say nothing new."""
        outbox, last = self.outbox if any(self.outbox) else None, self._ledger.head.entry
        same_claim = last.owner == (writer if owned else None) and last.anchor == anchor
        if same_claim and not (self.records or self.taken or outbox):
            return None
        snapshot = self._ledger.snapshot()
        base = last.base if snapshot is None else self._ledger.head.seq
        return Entry(
            writer, self.now, owned, anchor, self.cursors, self.records, outbox, self.timer, base, snapshot, last.origin
        )
