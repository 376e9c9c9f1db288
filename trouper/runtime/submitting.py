"""Putting a task in the queue, once."""

from contextlib import aclosing
from typing import NamedTuple

from pydantic import ValidationError

from trouper.actors.agent import facts
from trouper.actors.agent.task import Task, id_is_taken, session_is_taken
from trouper.bus.address import Address, new_id
from trouper.bus.bus import Bus
from trouper.bus.events import cursor_past
from trouper.bus.mail import Letter, Mail
from trouper.bus.subjects import TASK
from trouper.runtime.patience import patience
from trouper.runtime.run import Run
from trouper.values import digest

_ACCEPTED = (facts.RunQueued.type, facts.RunStarted.type)


class Submission(NamedTuple):
    address: Address
    id: str
    task: Task
    is_new: bool  # The id was made just now, so there can be no such run yet.

    @classmethod
    def of(cls, name: str, task: Task, session: str | None, id: str | None) -> "Submission":
        chosen = new_id() if id is None else id
        address = Address.solo(name, chosen) if session is None else Address.of(name, session)
        address.run_id(chosen)
        return cls(address, chosen, task, id is None)

    @property
    def run_id(self) -> str:
        return self.address.run_id(self.id)

    @property
    def mail(self) -> Mail:
        return Mail(TASK, self.id, self.task.model_dump())

    async def start_cursor(self, bus: Bus) -> str:
        """A cursor from which to read the run without reading its whole session."""
        if self.is_new and self.address.session is not None:
            return cursor_past((await bus.journal.head(self.address)).seq)
        return ""


async def submit(bus: Bus, submission: Submission) -> Run:
    """The actor has the last word on repeats and conflicts. Looking first lets the caller hear at once."""
    address, id, _, is_new = submission
    async with patience(bus, f"The task may be stored: submit it again with id={id!r}, which is safe."):
        start = await submission.start_cursor(bus)
        if (is_new and address.session is None) or not await is_repeat(bus, submission):
            stored = await bus.mailboxes.post(Letter(address, TASK, submission.mail), digest(submission.run_id))
            if not stored and not is_new:
                await is_repeat(bus, submission)  # Another came first, by a moment.
    return Run(bus, submission.run_id, start)


async def is_repeat(bus: Bus, submission: Submission) -> bool:
    """Raises `Conflict` if the id or the session is someone else's."""
    address, id, task, is_new = submission
    # The queue first: a task leaves it only once the journal has it.
    queued: list[tuple[str, str | None, str]] = []
    async with aclosing(bus.mailboxes.queued(address)) as tasks:
        async for stored in tasks:
            mail, _ = await bus.mailboxes.open(stored)
            try:
                other = Task.model_validate(mail.body)
            except ValidationError:
                continue
            queued.append((address.run_id(mail.id), other.user, other.fingerprint))
            if is_new or mail.id == id:
                break
    journaled = []
    async with aclosing(bus.events.stored(address)) as events:
        async for event in events:
            if event.type in _ACCEPTED:
                journaled.append((event.run_id or "", event.data["user"], event.data["fingerprint"]))
                if is_new or event.run_id == submission.run_id:
                    break

    earlier = journaled + queued
    same_id = next((fingerprint for run_id, _, fingerprint in earlier if run_id == submission.run_id), None)
    if same_id not in (None, task.fingerprint):
        raise id_is_taken(submission.run_id)
    if earlier and earlier[0][1] != task.user:
        raise session_is_taken(address.session)
    return same_id is not None
