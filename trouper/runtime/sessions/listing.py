"""Which sessions there are. Of each journal it reads the two ends, and never the middle."""

import logging
from contextlib import aclosing
from dataclasses import dataclass

from trouper.actors.agent.edits import Opened
from trouper.actors.runs.facts import OPENINGS, RunSkipped
from trouper.bus.address import SYSTEM, Address
from trouper.bus.bus import Bus
from trouper.bus.census import subject_counts
from trouper.bus.journal import Committed
from trouper.errors import Unreadable, UsageError
from trouper.loops import each_of
from trouper.runtime.sessions import editing

log = logging.getLogger("trouper")
_TELLING = (*OPENINGS, RunSkipped.type, Opened.type)


@dataclass(frozen=True, slots=True)
class SessionInfo:
    name: str
    id: str
    user: str | None
    updated: float
    busy: bool
    """It has a run in progress, be that only waiting for a person."""


async def newest(bus: Bus, of: Address, user: str | None, limit: int | None) -> list[SessionInfo]:
    found: list[SessionInfo] = []
    for address in await _by_recency(bus, of):
        if len(found) == limit:
            break
        try:
            if info := await _info(bus, await bus.journal.head(address), user):
                found.append(info)
        except UsageError:  # Another kind of actor.
            pass
        except Unreadable as error:
            log.warning("Skipped: %s", error)
    return found


async def _by_recency(bus: Bus, of: Address) -> list[Address]:
    stream, ends = bus.subjects.journal_stream, dict[Address, int]()

    async def note(subject: str) -> None:
        address = Address(*bus.subjects.parts(subject)[1:])
        is_session = address.session is not None and not address.name.startswith(SYSTEM)
        if is_session and (last := await bus.streams.last(stream, subject)):
            ends[address] = last.seq

    await each_of((subject async for subject, _ in subject_counts(bus.streams, stream, bus.subjects.journal(of))), note)
    return sorted(ends, key=ends.__getitem__, reverse=True)


async def _info(bus: Bus, head: Committed, user: str | None) -> SessionInfo | None:
    if head.entry.is_tombstone or (user is not None and await _user(bus, head) != user):
        return None
    _, state = await editing.fold(bus, head)
    if not (state.claims.is_opened or state.messages or state.pages):
        return None
    is_busy = editing.is_at_work(state, head.entry.time)
    return SessionInfo(head.address.name, str(head.address.session), state.claims.user, head.entry.time, is_busy)


async def _user(bus: Bus, head: Committed) -> object:
    """It is told at the start, which is quicker to read than the state is to fold."""
    async with aclosing(bus.journal.read_to(head)) as entries:
        async for committed in entries:
            for type, _, data in committed.entry.records:
                editing.check_is_an_agents(head.address, type)
                if type in _TELLING:
                    return data["user"]
    return None
