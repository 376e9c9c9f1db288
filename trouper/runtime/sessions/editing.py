"""Reading a session, and writing to one that is at rest: fold, check, and append under the fence."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from trouper.actors.agent import snapshots
from trouper.actors.agent.edits import EDIT, Edit
from trouper.actors.agent.state import SessionState
from trouper.actors.kernel.behavior import Behavior, Decisions, Fact, SystemKind
from trouper.actors.kernel.ledger import Draft, Ledger
from trouper.bus.address import Address, new_id
from trouper.bus.bus import Bus
from trouper.bus.events import cursor_at
from trouper.bus.journal import Committed, Fenced
from trouper.bus.lanes import CONTROL
from trouper.bus.mail import Letter, Mail, Position
from trouper.errors import Conflict, UsageError

_WRITER = "client"
_LETTING_GO = 2  # Seconds. A run's result is out a moment before its worker lets the session go.


class Busy(Conflict):
    pass


def check_is_an_agents(address: Address, type: str) -> None:
    if type.startswith(("actor.message.", "supervisor.", "workflow.")):
        raise UsageError(f"{address.name!r} is not an agent, and only agents have a conversation.")


class _Bystander(Behavior):
    """Folds what an agent would, and decides nothing."""

    def __init__(self, address: Address) -> None:
        self.state = SessionState()
        self._address = address

    def apply(self, fact: Fact) -> None:
        check_is_an_agents(self._address, fact.type)
        self.state.apply(fact)

    def receive(self, mail: Mail, now: float) -> Decisions:
        return Edit.model_validate(mail.body).facts(self.state.pages)

    def restore(self, snapshot: dict[str, Any]) -> None:
        snapshots.restore(self.state, snapshot)

    def needs_past(self, news: Mail | Fact) -> bool:
        return isinstance(news, Fact) and self.state.needs_past(news)

    def recall(self, past: Self) -> None:
        self.state.recall(past.state)


async def fold(bus: Bus, head: Committed) -> tuple[Ledger, SessionState]:
    ledger = Ledger(SystemKind(head.address.name, _Bystander), head.address, None)
    await ledger.catch_up(bus.journal, head)
    assert isinstance(ledger.behavior, _Bystander)
    return ledger, ledger.behavior.state


def is_at_work(state: SessionState, now: float) -> bool:
    return bool(state.turn or state.next_due(now))


class Look(NamedTuple):
    """A session as it will be once it has taken the edits in its mailbox, which the draft holds."""

    ledger: Ledger
    state: SessionState
    draft: Draft
    is_held: bool  # Only its owner, or its next one, may write.


async def look(bus: Bus, address: Address) -> Look:
    unread = [each async for each in bus.mailboxes.waiting(address, CONTROL)]  # First: it leaves once it is journaled.
    ledger, state = await fold(bus, await bus.journal.head(address))
    draft, last = Draft(ledger), ledger.head.entry
    is_held, has_skipped = last.owned or last.anchor is not None, False
    for stored in unread:
        if not last.has_taken(position := Position(CONTROL, stored.seq)):
            mail, _ = await bus.mailboxes.open(stored)
            if mail.kind == EDIT:
                draft.take(position)
                draft.add(ledger.behavior.receive(mail, draft.now))
                is_held |= has_skipped  # A lane is taken in order.
            else:
                has_skipped = True
    return Look(ledger, state, draft, is_held)


async def write(
    bus: Bus, address: Address, decide: Callable[[SessionState], Iterable[Fact]], *, waits: float = _LETTING_GO
) -> None:
    """Raises `Busy`. `decide` is asked again whenever someone else has written first."""
    await bus.room.check()
    patient_until = time.monotonic() + waits
    while True:
        ledger, state, draft, is_held = await look(bus, address)
        if is_at_work(state, draft.now) or (is_held and time.monotonic() >= patient_until):
            raise Busy(f"The session {address} is busy. Wait for its run to end, or cancel that, and try again.")
        if is_held:
            await asyncio.sleep(0.02)
            continue
        draft.add(decide(state))
        try:
            return await _commit(bus, ledger, draft)
        except Fenced:
            continue


async def _commit(bus: Bus, ledger: Ledger, draft: Draft) -> None:
    if entry := draft.entry(_WRITER, owned=False, anchor=None):
        address, previous = ledger.head.address, ledger.cursor
        committed = await bus.journal.append(address, entry, ledger.head.seq, patient=False)
        for index, record in enumerate(entry.records):
            await bus.events.announce(address, record, entry.time, cursor := cursor_at(committed.seq, index), previous)
            previous = cursor
        for position in draft.taken:
            await bus.mailboxes.remove(position)


async def edit_page(bus: Bus, address: Address, edit: Edit) -> None:
    try:
        await write(bus, address, lambda state: edit.facts(state.pages), waits=0)
    except Busy:
        await bus.mailboxes.post(Letter(address, CONTROL, Mail(EDIT, new_id(), edit.model_dump())))


async def begin(bus: Bus, address: Address, facts: list[Fact]) -> None:
    """Write the first facts of a session or a run. Raises `Conflict` if there is one."""
    taken = Conflict(f"The id of {address} is taken. Choose another.")

    def if_blank(state: SessionState) -> list[Fact]:
        claims = state.claims
        if claims.is_opened or claims.fingerprints or claims.packed or state.messages or state.pages:
            raise taken
        if any(claims.is_pruned(each.run_id) for each in facts if each.run_id):
            raise taken
        return facts

    if await bus.mailboxes.has_tasks(address, (await bus.journal.head(address)).entry.cursors):
        raise taken
    try:
        await write(bus, address, if_blank)
    except Busy:
        raise taken from None
