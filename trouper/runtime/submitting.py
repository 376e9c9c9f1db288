"""Putting a task in the queue, once."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, TypedDict

from cachetools import LRUCache
from pydantic import ValidationError

from trouper.actors.agent.edits import Opened
from trouper.actors.budgets.budget import Budgets
from trouper.actors.runs.runnable import Runnable, output_of, runnable_name
from trouper.actors.runs.task import EXPIRE, Attachable, Claims, IfBusy, Task, order
from trouper.bus.address import Address, new_id
from trouper.bus.bus import Bus
from trouper.bus.events import cursor_past
from trouper.bus.journal import Entry, Record
from trouper.bus.lanes import CONTROL, TASK, TASK_LANES, Priority, ranked
from trouper.bus.mail import Letter, Mail
from trouper.errors import Conflict, UsageError
from trouper.providers.options import ModelOptions
from trouper.providers.output import Output
from trouper.runtime.patience import patience
from trouper.runtime.run import Run
from trouper.times import Span, Time, ahead, start_time
from trouper.values import digest

_SESSIONS_REMEMBERED = 1000


class Details(TypedDict, total=False):
    user: str | None
    labels: Mapping[str, str] | None
    context: object
    attachments: Iterable[Attachable]
    priority: Priority
    model: str | list[str] | None
    model_options: ModelOptions | None
    output: Any
    budgets: Budgets | None
    skills: list[str]


class TimedDetails(Details, total=False):
    deadline: Span | Time | None
    delay: Span | None
    at: Time | None


class TaskOptions(TimedDetails, total=False):
    """What every way of starting a run takes."""

    session: str | None
    id: str | None
    if_busy: IfBusy


def check_options(given: Iterable[str], known: Any, what: str) -> None:
    if unknown := {*given} - known.__annotations__.keys():
        raise UsageError(f"{what} has no option {min(unknown)!r}. It has: {', '.join(known.__annotations__)}.")


def with_times(
    deadline: Span | Time | None = None, delay: Span | None = None, at: Time | None = None, **details: Any
) -> dict[str, Any]:
    """Options as a task has them. Spans count from now."""
    start, end = start_time(delay, at), None if deadline is None else ahead(deadline, "deadline")
    if start and end and end <= start:
        raise UsageError("The deadline comes before the start. Both count from now, so give a later deadline.")
    return details | {"not_before": start, "deadline": end}


class Submission(NamedTuple):
    address: Address
    id: str
    run_id: str
    task: Task
    fingerprint: str | None  # None if the id was made just now, so that there is no other task to tell this from.
    output: Output | None = None

    @classmethod
    def of(
        cls, runnable: Runnable, input: object, *, session: str | None = None, id: str | None = None, **details: Any
    ) -> "Submission":
        check_options(details, TaskOptions, "A run")
        name, chosen = runnable_name(runnable), new_id() if id is None else id
        address = Address.solo(name, chosen) if session is None else Address.of(name, session)
        run_id, task = address.run_id(chosen), Task.of(input, **with_times(**details))
        return cls(
            address,
            chosen,
            run_id,
            task,
            None if id is None else task.fingerprint,
            output_of(runnable, details.get("output")),
        )

    @property
    def is_new(self) -> bool:
        return self.fingerprint is None

    @property
    def mail(self) -> Mail:
        return Mail(TASK, self.id, self.task.model_dump(exclude_defaults=True))

    async def overtakes(self, bus: Bus) -> bool:
        """Whether it is for a run that is at work, and so must not wait for a slot."""
        return self.task.if_busy != "queue" and (await bus.journal.head(self.address)).entry.owned

    async def post(self, bus: Bus) -> bool:
        """False if the broker has lately stored a task with this id."""
        await bus.room.check()
        letter = Letter(
            self.address, CONTROL if await self.overtakes(bus) else ranked(TASK, self.task.priority), self.mail
        )
        is_stored = await bus.mailboxes.post(letter, digest(self.run_id))
        if is_stored and self.task.deadline:  # It may still be in the queue by then, where its actor cannot see it.
            await bus.mailboxes.post(order(EXPIRE, self.run_id).at(self.task.deadline))
        return is_stored


class _Reading:
    """What has been read of one actor's tasks. Each look goes on from where the last one stopped."""

    def __init__(self, bus: Bus, address: Address) -> None:
        self.turn = asyncio.Lock()
        self._bus = bus
        self._address = address
        self._is_whole = False  # An old id has come, of which a snapshot says too little.
        self._forget()

    def _forget(self) -> None:
        self._journaled, self._queued = Claims(), Claims()
        self._starts: dict[str, int] = {}  # The entry before each run's first.
        self._journal_seq = 0
        self._queue_seqs = dict.fromkeys(TASK_LANES, 0)
        self._reconnects = self._bus.connection.reconnects

    async def look(self, submission: Submission) -> tuple[bool, str]:
        """Whether the journal has the run, and a cursor before its first event. Raises `Conflict`."""
        if submission.is_new and self._address.session is None:
            return False, ""
        head = await self._bus.journal.head(self._address)
        if head.seq < self._journal_seq or self._reconnects != self._bus.connection.reconnects:
            self._forget()  # The store may not be the one that was read.
        try:
            await self._check(submission, head.entry)
        except Conflict:
            self._forget()  # A task that was seen in the queue may have been refused since.
            await self._check(submission, head.entry)
        return submission.run_id in self._starts, cursor_past(self._starts.get(submission.run_id, head.seq))

    async def _check(self, submission: Submission, head: Entry) -> None:
        _, _, run_id, task, fingerprint, _ = submission
        is_new = submission.is_new
        # The queue first: a task leaves it only once the journal has it. A new id needs only the session's user.
        if not (is_new and self._journaled.is_opened):
            await asyncio.gather(*(self._read_queue(lane, until_opened=is_new) for lane in TASK_LANES))
            await self._read_journal(head.origin if is_new or self._is_whole else head.base, until_opened=is_new)
        if not is_new and self._journaled.may_have_left_out(run_id):
            self._is_whole, self._journaled, self._starts, self._journal_seq = True, Claims(), {}, 0
            await self._read_journal(head.origin, until_opened=False)
        self._journaled.check(run_id, fingerprint, task.user)
        if not self._journaled.fingerprints.get(run_id):
            self._queued.check(run_id, fingerprint, task.user, with_user=not self._journaled.is_opened)

    async def _read_queue(self, lane: str, *, until_opened: bool) -> None:
        async for stored in self._bus.mailboxes.waiting(self._address, lane, self._queue_seqs[lane]):
            mail, _ = await self._bus.mailboxes.open(stored)
            with suppress(ValidationError):
                task = Task.model_validate(mail.body)
                self._queued.add(self._address.run_id(mail.id), task.fingerprint)
                self._queued.open(task.user)
            self._queue_seqs[lane] = stored.seq
            if until_opened and self._queued.is_opened:
                break

    async def _read_journal(self, base: int, *, until_opened: bool) -> None:
        skips = base > self._journal_seq
        async with aclosing(self._bus.journal.read(self._address, max(base, self._journal_seq))) as entries:
            async for committed in entries:
                entry = committed.entry
                if entry.snapshot and "runs" in entry.snapshot and (skips or entry.is_tombstone):
                    self._journaled, self._starts, skips = Claims(), {}, False
                    self._journaled.restore(entry.snapshot)
                else:
                    self._note(entry.records)
                self._journal_seq = committed.seq
                if until_opened and self._journaled.is_opened:
                    break

    def _note(self, records: list[Record]) -> None:
        for type, run_id, data in records:
            if run_id and "fingerprint" in data:
                self._starts.setdefault(run_id, self._journal_seq)
                self._journaled.add(run_id, data["fingerprint"])
                if "user" in data:
                    self._journaled.open(data["user"])
            elif type == Opened.type:
                self._journaled.open(data["user"])


class Submitter:
    """The actor has the last word on repeats and conflicts. Looking first lets the caller hear at once."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._readings: LRUCache[Address, _Reading] = LRUCache(_SESSIONS_REMEMBERED)

    async def submit(self, submission: Submission) -> Run:
        address, id, run_id, _, fingerprint, output = submission
        reading = self._reading(address)
        advice = f"The task may be stored: submit it again with id={id!r}, which is safe."
        async with patience(self._bus, advice), reading.turn:
            exists, start = await reading.look(submission)
            if not exists and not await submission.post(self._bus) and not submission.is_new:
                await reading.look(submission)  # Another came first, by a moment.
        return Run(self._bus, run_id, start, fingerprint, output)

    async def handle(self, submission: Submission) -> Run:
        """For a run that the caller will host. Raises `Conflict` if a task that was accepted first has its place."""
        reading = self._reading(submission.address)
        async with reading.turn:
            exists, start = await reading.look(submission)
        if not exists:
            await self._bus.room.check()
        return Run(self._bus, submission.run_id, start, submission.fingerprint, submission.output)

    def _reading(self, address: Address) -> _Reading:
        reading = _Reading(self._bus, address)
        return reading if address.session is None else self._readings.setdefault(address, reading)
