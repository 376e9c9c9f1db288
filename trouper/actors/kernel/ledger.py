"""An actor's state as of one journal entry, and the draft of the entry that follows."""

import time
from collections.abc import Iterable
from contextlib import aclosing

from pydantic_core import to_json

from trouper.actors.kernel.behavior import (
    Behavior,
    Decision,
    Fact,
    Interrupt,
    Kind,
    MailRefused,
    Refuse,
    Start,
)
from trouper.bus.address import Address
from trouper.bus.events import cursor_at
from trouper.bus.journal import Committed, Entry, Journal, Record, blank
from trouper.bus.mail import DeadLetter, Letter, Outbox, Position, Reply
from trouper.bus.streams import Stored
from trouper.values import digest


class Ledger:
    def __init__(self, kind: Kind, address: Address, deps: object) -> None:
        self.kind = kind
        self.deps = deps
        self.behavior: Behavior = kind.activate(address, deps)
        self.head = blank(address)
        self.cursor = ""  # Of the newest event.
        self.size = 0
        self.timer: float | None = None  # The deadline for which a timer is known to be set.

    async def catch_up(self, journal: Journal, head: Committed) -> None:
        """Fold in the entries up to `head`, and none that may have been written since."""
        if head.seq > self.head.seq:
            async with aclosing(journal.read(head.address, self.head.seq)) as entries:
                async for committed in entries:
                    for record in committed.entry.records:
                        self.behavior.apply(Fact.of(record))
                    self.move_to(committed)
                    if committed.seq >= head.seq:
                        break
        self.behavior.check()

    def move_to(self, committed: Committed) -> None:
        self.head = committed
        self.size += committed.size
        if committed.entry.records:
            self.cursor = cursor_at(committed.seq, len(committed.entry.records) - 1)


class Draft:
    """Facts are applied as they are drafted, so a ledger whose draft fails to commit must be dropped."""

    def __init__(self, ledger: Ledger) -> None:
        self._behavior = ledger.behavior
        self._address = ledger.head.address
        self._last = ledger.head.entry
        self.now = time.time()
        self.cursors = dict(self._last.cursors)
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
                self._behavior.apply(decision)
            elif isinstance(decision, Letter):
                self.outbox.letters.append(decision)
            elif isinstance(decision, Reply):
                self.outbox.replies.append(decision)
            else:
                self.add(self._dead_letter(decision, source))
        return decision is not None

    def _dead_letter(self, refusal: Refuse, source: Stored | None) -> Iterable[Decision]:
        mail, cause = refusal.mail, str(refusal.error)
        id = digest(f"{self._address} {mail.id} {source and source.seq}")
        original = source.data if source else to_json(mail.body)
        self.outbox.dead.append(DeadLetter(id, self._address, cause, self.now, original))
        yield MailRefused(id=mail.id, dead_letter=id, error=cause)
        if mail.reply_to:
            yield Reply(mail.reply_to, {"id": mail.id, "status": "failed", "output": None, "error": cause})

    def entry(self, writer: str, *, owned: bool, anchor: Position | None) -> Entry | None:
        """The entry to append, or None if it would say nothing new."""
        outbox = self.outbox if any(self.outbox) else None
        same_claim = self._last.owner == (writer if owned else None) and self._last.anchor == anchor
        if same_claim and not (self.records or self.taken or outbox):
            return None
        return Entry(writer, self.now, owned, anchor, self.cursors, self.records, outbox)
