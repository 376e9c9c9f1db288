"""Posting mail to actors, and reading it back in the order that the broker stored it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from nats.aio.msg import Msg
from pydantic_core import to_json

from trouper.bus import envelope
from trouper.bus.address import Address, new_id
from trouper.bus.blobs import Blobs
from trouper.bus.connection import Subscription, Unavailable
from trouper.bus.envelope import Envelopes
from trouper.bus.lanes import TASK_LANES, TIMER, is_lone, is_spelled, lone, spelled
from trouper.bus.mail import WAKE, Letter, Mail, Outbox, Position, Reply
from trouper.bus.notes import Notes
from trouper.bus.public import Opened, parse_task, unnamed
from trouper.bus.replay import read, read_backwards
from trouper.bus.streams import Stored, Streams, wait_for_room
from trouper.bus.subjects import Subjects, is_literal
from trouper.errors import Unreadable, UsageError
from trouper.values import digest


class Mailboxes:
    def __init__(self, streams: Streams, subjects: Subjects, envelopes: Envelopes, blobs: Blobs, notes: Notes) -> None:
        self._streams = streams
        self._connection = streams.connection
        self._subjects = subjects
        self._envelopes = envelopes
        self._blobs = blobs
        self._notes = notes

    async def post(self, letter: Letter, key: str | None = None) -> bool:
        """Store a letter. Returns False if the broker has lately stored one with this `key`."""
        return not (await self._store(letter, key or new_id())).get("duplicate")

    async def _store(self, letter: Letter, key: str) -> dict[str, Any]:
        subject = self._subjects.lane(letter.lane, letter.to)
        data = await self._envelopes.seal(letter.mail, subject)
        return await self._streams.store(subject, data, {"Nats-Msg-Id": key})

    async def wake(self, address: Address, lane: str, at: float, *, patient: bool = True) -> Position:
        """Have some worker look at the actor at that time."""
        letter = Letter(address, lane, Mail(WAKE, new_id(), {"at": at})).at(at)
        ack = await wait_for_room(address, partial(self._store, letter, letter.mail.id), patient=patient)
        return Position(TIMER, ack["seq"])

    async def send(self, sender: Address, outbox: Outbox, entry_seq: int) -> None:
        """Deliver all of a journal entry's outgoing mail, in order and at least once."""
        for note in outbox.notes:
            await wait_for_room(sender, partial(self._notes.put, note))
        for number, letter in enumerate(outbox.letters):
            key = f"{entry_seq}.{number}.{digest(letter.mail.id)}"
            await wait_for_room(sender, partial(self._store, letter, key))
        while outbox.replies and not await self._reply(outbox.replies):
            await asyncio.sleep(0.05)
            await self._connection.up.wait()

    async def _reply(self, replies: list[Reply]) -> bool:
        for subject, body in replies:
            data = to_json(body, inf_nan_mode="null")
            if len(data) > self._blobs.largest_message:
                data = to_json({**body, "output": None, "error": None, "oversize": True})
            await self._connection.publish(subject, data)
        try:
            await self._connection.request(None)
        except Unavailable:
            return False
        return True

    async def next(self, lane: str, subject: str, after: int) -> Stored | None:
        stream = self._subjects.stream_of(lane)
        return await (
            self._streams.at(stream, after + 1) if is_lone(lane) else self._streams.next(stream, subject, after)
        )

    async def open(self, stored: Stored) -> Opened:
        if self._subjects.parts(stored.subject)[0] not in TASK_LANES:
            return await self._unseal(stored)
        is_sealed = stored.data.startswith(envelope.MARK)
        opened = await self._unseal(stored) if is_sealed else parse_task(stored, self._subjects)
        address, _ = self.route(stored)
        # Another program's task with no session goes to an actor of its own, which its id must lead to.
        is_astray = not (is_sealed or opened.fault or address.session)
        if is_astray and address != Address.solo(address.name, opened.mail.id):
            fault = "A session in a subject is UTF-8 of at most 1,000 bytes. Percent-encode '*', '>' and a leading '='."
            return opened._replace(fault=fault)
        return opened

    async def _unseal(self, stored: Stored) -> Opened:
        try:
            mail = await self._envelopes.open(Mail, stored.data)
        except Unreadable as error:
            return Opened(unnamed(stored), f"The mail cannot be read. {error}")
        if mail.reply_to is not None and not self._subjects.may_reply_to(mail.reply_to):
            return Opened(unnamed(stored), "The mail's `reply_to` is not a subject that may be answered.")
        return Opened(mail)

    def route(self, stored: Stored) -> tuple[Address, str]:
        """Whose mail this is, and the lane in which it has its place."""
        lane, name, key = self._subjects.parts(stored.subject)
        if lane not in TASK_LANES:
            return Address(name, key), lane
        if not key:
            return Address.solo(name, parse_task(stored, self._subjects).mail.id), lone(stored.seq)
        with suppress(UsageError, UnicodeError):
            if is_literal(key):
                to = Address.parse(name, key)
                return to, lane if to.key == key else spelled(lane, key)
        return Address.solo(name, f"{unnamed(stored).id}-refused"), lone(stored.seq)

    def waiting(self, address: Address, lane: str, after: int = 0) -> AsyncGenerator[Stored]:
        """What is in one of an actor's lanes, oldest first. Mail that anchors running work is among it."""
        return read(self._streams, self._subjects.stream_of(lane), self._subjects.lane(lane, address), after)

    async def has_tasks(self, address: Address, cursors: Mapping[str, int]) -> bool:
        """Whether any lie beyond the cursors. Other spellings of a session are known only from those."""
        for lane in (*TASK_LANES, *filter(is_spelled, cursors)):
            if await self.next(lane, self._subjects.lane(lane, address), cursors.get(lane, 0)):
                return True
        return False

    def queued_anywhere(self, of: Address) -> list[AsyncGenerator[Stored]]:
        """Each place where tasks for these actors may be, newest first. Either part of `of` may be `*`."""
        subjects = [
            self._subjects.lane(lane, Address(of.name, ">" if of.key == "*" else of.key)) for lane in TASK_LANES
        ]
        if of.key == "*" or of.session is None:
            subjects.append(self._subjects.open_tasks(of.name))
        return [read_backwards(self._streams, self._subjects.task_stream, subject) for subject in subjects]

    async def remove(self, position: Position) -> None:
        await self._streams.delete(self._subjects.stream_of(position.lane), position.seq)

    async def listen(self, address: Address, ring: Callable[[str], None], on_gap: Callable[[], None]) -> Subscription:
        """Call `ring` with the lane when an actor has new control mail or continuing work."""

        async def on_bell(bell: Msg) -> None:
            if (lane := bell.subject.split(".", 3)[2]) != TIMER:
                ring(lane)

        return await self._connection.subscribe(self._subjects.bells(address), on_bell, on_gap)
