"""Reading a system actor from outside, whether or not a worker has yet read its mail."""

import time

from trouper.actors.kernel.behavior import Behavior, SystemKind
from trouper.actors.kernel.ledger import Draft, Ledger
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.census import subject_counts
from trouper.bus.lanes import CONTROL
from trouper.bus.mail import Position


async def addresses(bus: Bus, kind: SystemKind) -> list[Address]:
    subjects, everyone = bus.subjects, Address(kind.name, "*")
    places = {
        subjects.mail_stream: subjects.lane(CONTROL, everyone),
        subjects.journal_stream: subjects.journal(everyone),
    }
    keys = {
        subjects.parts(subject)[2]
        for stream, pattern in places.items()
        async for subject, _ in subject_counts(bus.streams, stream, pattern)
    }
    return [Address(kind.name, key) for key in sorted(keys)]


async def peek(bus: Bus, kind: SystemKind, address: Address) -> Behavior:
    """The actor as it will be once it has taken its mail. Nothing is written."""
    unread = [each async for each in bus.mailboxes.waiting(address, CONTROL)]  # First: it leaves once it is journaled.
    ledger = Ledger(kind, address, None)
    await ledger.catch_up(bus.journal, await bus.journal.head(address))
    for stored in unread:
        if not ledger.head.entry.has_taken(Position(CONTROL, stored.seq)):
            Draft(ledger).add(ledger.behavior.receive((await bus.mailboxes.open(stored)).mail, time.time()))
    return ledger.behavior
