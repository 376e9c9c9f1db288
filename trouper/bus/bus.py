"""The parts of the bus, wired to one connection and one namespace."""

from typing import Self

from trouper.bus.access import Access
from trouper.bus.blobs import Blobs
from trouper.bus.connection import Connection
from trouper.bus.envelope import Envelopes
from trouper.bus.events import Events
from trouper.bus.journal import Journal
from trouper.bus.mailboxes import Mailboxes
from trouper.bus.notes import Notes
from trouper.bus.replies import Replies
from trouper.bus.room import Room
from trouper.bus.roster import Roster
from trouper.bus.streams import Streams
from trouper.bus.subjects import Subjects
from trouper.bus.tickets import Tickets
from trouper.bus.watches import Watches


class Bus:
    def __init__(self, access: Access | str, *, namespace: str, replicas: int | None = None) -> None:
        self.subjects = subjects = Subjects(namespace)
        self.connection = connection = Connection(Access(access) if isinstance(access, str) else access)
        self.streams = streams = Streams(connection, subjects, replicas)
        self.blobs = blobs = Blobs(streams, subjects)
        envelopes = Envelopes(blobs)
        self.journal = Journal(streams, subjects, envelopes)
        self.notes = Notes(streams, subjects, envelopes, blobs)
        self.mailboxes = Mailboxes(streams, subjects, envelopes, blobs, self.notes)
        self.room = Room(streams, subjects)
        self.watches = Watches(streams, subjects)
        self.tickets = Tickets(streams, subjects)
        self.events = Events(connection, subjects, self.journal, blobs)
        self.replies = Replies(connection)
        self.roster = Roster(connection, subjects, envelopes)

    async def __aenter__(self) -> Self:
        await self.connection.open()
        try:
            await self.streams.prepare()
        except BaseException:
            await self.connection.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.connection.close()
