"""The tickets that one activation holds, and the mail that they lead to."""

from collections.abc import AsyncIterator, Container

from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.journal import Entry
from trouper.bus.lanes import TASK_LANES, family, is_lone, urgency
from trouper.bus.mail import Position
from trouper.bus.pull import deliveries
from trouper.bus.streams import Stored
from trouper.bus.tickets import Ticket

_BATCH, _BATCH_BYTES = 128, 2**20
_TO_THE_END = 2**63


class Inbox:
    def __init__(self, bus: Bus, address: Address) -> None:
        self._bus = bus
        self._address = address
        self.tickets: dict[Position, Ticket] = {}
        self.unchecked: set[str] = set()  # Lanes to read to their end, with or without a ticket.
        self._in_hand: dict[Position, Stored] = {}
        self._was_full = False

    def add(self, ticket: Ticket, stored: Stored | None = None) -> None:
        self.tickets[ticket.position] = ticket
        if stored:
            self._in_hand[ticket.position] = stored

    def forget(self, position: Position) -> Ticket | None:
        self._in_hand.pop(position, None)
        return self.tickets.pop(position, None)

    def note_fullness(self, is_full: bool) -> None:
        """A full actor's tickets come back ever more seldom, so once it has room it looks for tasks itself."""
        if self._was_full and not is_full:
            self.unchecked.update(TASK_LANES)
        self._was_full = is_full

    def has_mail(self, entry: Entry) -> bool:
        return bool(self.unchecked) or not all(map(entry.has_taken, self.tickets))

    async def read(self, entry: Entry, lanes: Container[str]) -> AsyncIterator[tuple[Position, Stored]]:
        """A batch of the mail that `entry` has not taken: the most urgent lane first, and each in order.

        Tickets for other lanes than `lanes` go back to the broker for later.
        """
        ends = {lane: (self._bus.subjects.lane(lane, self._address), _TO_THE_END) for lane in self.unchecked}
        self.unchecked = set()
        for position, subject, ack_subject in sorted(self.tickets.values()):
            if entry.has_taken(position):
                continue
            if family(position.lane) not in lanes:
                pause = 0.25 * 2 ** min(deliveries(ack_subject), 8) if self._was_full else 0.25
                await self.give_back(position, pause)
            elif ends.get(position.lane, ("", 0))[1] < position.seq:
                ends[position.lane] = (subject, position.seq)

        count = size = 0
        for lane in sorted(ends, key=urgency):
            subject, end = ends[lane]
            after = end - 1 if is_lone(lane) else entry.cursors.get(lane, 0)
            while after < end and family(lane) in lanes:
                if count >= _BATCH or size >= _BATCH_BYTES:
                    self.unchecked.update([lane] if end == _TO_THE_END else [])
                    break
                stored = await self._next(lane, subject, after, end)
                if stored is None:
                    break
                after, count, size = stored.seq, count + 1, size + len(stored.data)
                yield Position(lane, after), stored

    async def _next(self, lane: str, subject: str, after: int, end: int) -> Stored | None:
        stored = self._in_hand.get(Position(lane, after + 1))
        stored = stored or await self._bus.mailboxes.next(lane, subject, after)
        if stored and stored.seq <= end:
            return stored
        # A ticket has outlived its message, or the read was stale. If it exists, it will come again.
        for position in list(self.tickets):
            if position.lane == lane and after < position.seq <= end:
                await self.give_back(position)
        return None

    async def settle(self, entry: Entry) -> None:
        """Acknowledge what a committed entry is done with. That holds however stale the entry is."""
        for position in [each for each in self.tickets if entry.has_taken(each) and each != entry.anchor]:
            if ticket := self.forget(position):
                await self._bus.tickets.ack(ticket.ack_subject)

    async def give_back(self, position: Position, delay: float = 0) -> None:
        if ticket := self.forget(position):
            await self._bus.tickets.give_back(ticket.ack_subject, delay)

    async def give_all_back(self, delay: float = 0) -> None:
        while self.tickets:
            await self.give_back(next(iter(self.tickets)), delay)
