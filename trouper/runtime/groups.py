"""Groups: many tasks for one agent. A note says how many have been sent, and each run notes its own result."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, Unpack

from trouper.actors.runs.result import Result, Standing, standing_topic
from trouper.actors.runs.task import CANCEL, Task, order
from trouper.bus.address import Address, check_name, new_id
from trouper.bus.bus import Bus
from trouper.bus.mail import Note
from trouper.bus.notes import Noted
from trouper.errors import Conflict, NotFound, TrouperError, UsageError
from trouper.loops import each_of, streamed
from trouper.runtime.patience import patience
from trouper.runtime.run import Run
from trouper.runtime.submitting import Details, Submission, Submitter, TimedDetails, check_options, with_times
from trouper.values import digest

Inputs: TypeAlias = Iterable[object] | AsyncIterable[object]
_CHECKPOINT = 1000
_SENDER_SILENCE = 30


class Item:
    """An input for `map` with options of its own, which override the group's. Its labels are added to theirs."""

    def __init__(self, input: object, **details: Unpack[Details]) -> None:
        check_options(details, Details, "An item")
        self.input = input
        self.details: dict[str, Any] = {**details}


class Header(NamedTuple):
    agent: str
    created: float
    sent: int = 0
    digest: str = ""  # Of the tasks that have been sent.
    is_whole: bool = False


@dataclass(frozen=True, slots=True)
class GroupInfo:
    id: str
    agent: str
    created: float
    total: int
    completed: int
    failed: int
    cancelled: int
    is_whole: bool
    """False while its tasks are being submitted, or if that was cut short."""

    @property
    def pending(self) -> int:
        return self.total - self.completed - self.failed - self.cancelled


def header_topic(id: str) -> str:
    return f"group.{id}"


def _place(agent: str, group: str, number: int) -> tuple[Address, str, str]:
    """A task's address, id and run id."""
    address = Address.solo(agent, id := f"{group}~{number}")
    return address, id, address.run_id(id)


class Group:
    def __init__(self, bus: Bus, id: str) -> None:
        self.id = check_name(id, "group id")
        self._bus = bus

    def __repr__(self) -> str:
        return f"Group({self.id!r})"

    async def _header(self) -> Header:
        if noted := await self._bus.notes.get(Header, header_topic(self.id)):
            return noted.value
        raise NotFound(f"There is no group {self.id}. `trouper groups list` shows them.")

    async def _standings(self, *, follow: bool = False) -> AsyncGenerator[tuple[int, Standing]]:
        """A number comes again for a later attempt, and never for an earlier one."""
        retried: dict[int, int] = {}
        async with aclosing(self._bus.notes.read(Standing, standing_topic(self.id), follow=follow)) as notes:
            async for noted in notes:
                number, attempt = map(int, noted.topic.split(".")[2:])
                if attempt >= retried.get(number, 1):
                    retried.update({number: attempt} if attempt > 1 else {})
                    yield number, noted.value

    async def progress(self) -> GroupInfo:
        async with patience(self._bus):
            statuses = {n: each.result.status if each.result else "" async for n, each in self._standings()}
            agent, created, sent, _, is_whole = await self._header()
        counts = Counter(status for number, status in statuses.items() if number < sent or not is_whole)
        total = max(sent, counts.total())
        return GroupInfo(
            self.id, agent, created, total, counts["completed"], counts["failed"], counts["cancelled"], is_whole
        )

    async def results(self) -> AsyncGenerator[tuple[int, Result]]:
        """Each input's number, from 0, and its result, as they end. Those that have ended come first."""
        header = await self._header()
        is_told, told = bytearray(), 0
        async with aclosing(self._standings(follow=True)) as standings:
            while told < header.sent or told < (header := await self._beyond(header, told)).sent:
                number, (_, result) = await anext(standings)
                is_told += bytes(max(number + 1 - len(is_told), 0))
                if result and not is_told[number] and (number < header.sent or not header.is_whole):
                    is_told[number], told = True, told + 1
                    yield number, result

    async def _beyond(self, header: Header, told: int) -> Header:
        """The header once it is whole, or has more tasks than that."""
        give_up_at = time.monotonic() + _SENDER_SILENCE
        while not header.is_whole and header.sent <= told:
            if time.monotonic() > give_up_at:
                raise TrouperError(
                    f"The group {self.id} was cut short after {told:,} tasks. Submit it again with its id."
                )
            await asyncio.sleep(0.2)
            header = await self._header()
        return header

    async def cancel(self) -> int:
        """Ask every run that has not ended to stop, and say how many that is. A group that was cut short ends here."""
        async with patience(self._bus):
            header = await self._header()
            # A sender that has not finished may be ahead of its count.
            attempts = {n: None if each.result else each.run_id async for n, each in self._standings()}
            numbers = range(header.sent + (0 if header.is_whole else _CHECKPOINT))
            runs = (attempts.get(n, _place(header.agent, self.id, n)[2]) for n in numbers)
            await each_of(filter(None, runs), lambda run: self._bus.mailboxes.post(order(CANCEL, run)))
            if not header.is_whole:
                await self._bus.notes.put(Note(header_topic(self.id), header._replace(is_whole=True)))
        return sum(attempts.get(n, "") is not None for n in range(header.sent))

    async def retry(self) -> int:
        """Make the next attempt at each run that has failed, and say how many that is."""
        async with patience(self._bus):
            await self._header()
            latest = {
                n: each.run_id if each.result and each.result.status == "failed" else None
                async for n, each in self._standings()
            }
            failed = [*filter(None, latest.values())]
            await each_of(failed, lambda id: Run(self._bus, id).retry())
        return len(failed)


async def expired(bus: Bus, cutoff: float) -> AsyncIterator[tuple[Noted[Header], list[int]]]:
    """The groups that had ended by then, each with the sequences of its results' notes."""
    for header in [each async for each in bus.notes.read(Header, header_topic("*")) if each.time < cutoff]:
        group = Group(bus, header.topic.partition(".")[2])
        if header.value.is_whole and not (await group.progress()).pending:
            times = {each.seq: each.time async for each in bus.notes.read(Standing, standing_topic(group.id))}
            if max(times.values(), default=0) < cutoff:
                yield header, list(times)


def _labels(*options: Mapping[str, Any]) -> dict[str, Any]:
    return {"labels": {key: value for each in options for key, value in dict(each.get("labels") or {}).items()}}


async def newest(bus: Bus) -> list[GroupInfo]:
    ids = {noted.topic.partition(".")[2] async for noted in bus.notes.read(Header, header_topic("*"))}
    return sorted([await Group(bus, id).progress() for id in ids], key=lambda group: -group.created)


async def submit(bus: Bus, agent: str, inputs: Inputs, id: str | None, options: Mapping[str, Any]) -> Group:
    check_options(options, TimedDetails, "A group")
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable | AsyncIterable):
        raise UsageError(f"`map` takes a list or another iterable of inputs, not {inputs!r:.60}.")
    sender = _Sender(
        bus, Group(bus, new_id() if id is None else id), agent, with_times(**{"priority": "low", **options})
    )
    try:
        await sender.send(streamed(inputs), is_new=id is None)
    except TrouperError as error:
        if sender.has_sent and not isinstance(error, Conflict):
            error.args = (
                f"{error} The tasks before it are kept: submit the same inputs again with id={sender.group.id!r}.",
            )
        raise
    return sender.group


class _Sender:
    def __init__(self, bus: Bus, group: Group, agent: str, options: dict[str, Any]) -> None:
        self.group = group
        self.has_sent = False
        self._bus = bus
        self._agent = agent
        self._options = options
        self._count, self._digest = 0, ""

    async def send(self, inputs: AsyncIterator[object], *, is_new: bool) -> None:
        topic = header_topic(self.group.id)
        async with patience(self._bus):
            noted = await self._bus.notes.get(Header, topic)
        header = noted.value if noted else Header(self._agent, time.time())
        async for _ in self._next(inputs, header.sent):
            pass
        if (header.agent, header.digest) != (self._agent, self._digest):
            raise Conflict(f"The group {self.group.id} exists, with other inputs. Submit these under a new id.")
        # An earlier sender may have got further than it said, with other inputs, so the first tasks are looked up.
        post = self._post if is_new else self._look_and_post
        while True:
            async with patience(self._bus):
                await self._bus.room.check()
                await self._bus.notes.put(Note(topic, header._replace(is_whole=False)))
            await each_of(self._next(inputs, _CHECKPOINT), post)
            post = self._post
            is_whole = self._count - header.sent < _CHECKPOINT
            header = header._replace(sent=self._count, digest=self._digest, is_whole=is_whole)
            if is_whole:
                async with patience(self._bus):
                    return await self._bus.notes.put(Note(topic, header))

    async def _next(self, inputs: AsyncIterator[object], most: int) -> AsyncIterator[Submission]:
        for number in range(self._count, self._count + most):
            try:
                item = await anext(inputs)
            except StopAsyncIteration:
                return
            input, own = (item.input, item.details) if isinstance(item, Item) else (item, {})
            try:
                task = Task.of(
                    input, **self._options | own | _labels(self._options, own), group=(self.group.id, number)
                )
            except UsageError as error:
                raise type(error)(f"Input {number}: {error}") from None
            submission = Submission(*_place(self._agent, self.group.id, number), task, task.fingerprint)
            self._count, self._digest = number + 1, digest(f"{self._digest}{submission.fingerprint}")
            yield submission

    async def _look_and_post(self, submission: Submission) -> None:
        await Submitter(self._bus).submit(submission)
        self.has_sent = True

    async def _post(self, submission: Submission) -> None:
        async with patience(self._bus):
            await submission.post(self._bus)
        self.has_sent = True
