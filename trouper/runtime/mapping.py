"""Sending a group's tasks, a few at a time, and saying in its header how many are in."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias, Unpack

from trouper.actors.budgets.budget import listed
from trouper.actors.runs.result import Standing, standing_topic
from trouper.actors.runs.runnable import Runnable, output_of, runnable_name
from trouper.actors.runs.task import Task
from trouper.bus.address import new_id
from trouper.bus.bus import Bus
from trouper.bus.mail import Note
from trouper.errors import BrokerError, Conflict, TrouperError, UsageError
from trouper.loops import cancel, each_of, streamed, within
from trouper.runtime.groups import UNCOUNTED, Group, Header, State, header_topic, place
from trouper.runtime.patience import patience
from trouper.runtime.submitting import (
    Details,
    Submission,
    Submitter,
    TimedDetails,
    check_options,
    with_times,
)
from trouper.values import digest

Inputs: TypeAlias = Iterable[object] | AsyncIterable[object]
_LAST_WORD = 5


class Item:
    """An input for `map` whose options override the group's. Its labels and budgets are added to theirs."""

    def __init__(self, input: object, **details: Unpack[Details]) -> None:
        check_options(details, Details, "An item")
        if "output" in details:
            raise UsageError("A group's results have one type. Give `output` to `map`, and not to an item.")
        self.input = input
        self.details: dict[str, Any] = {**details}


async def submit(bus: Bus, agent: Runnable, inputs: Inputs, id: str | None, options: Mapping[str, Any]) -> Group:
    check_options(options, TimedDetails, "A group")
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable | AsyncIterable):
        raise UsageError(f"`map` takes a list or another iterable of inputs, not {inputs!r:.60}.")
    group = Group(bus, new_id() if id is None else id, output_of(agent, options.get("output")))
    budgets = listed(options.get("budgets"), "batch")
    sender = _Sender(
        bus, group.id, runnable_name(agent), with_times(**{"priority": "low", **options, "budgets": budgets})
    )
    try:
        await sender.send(streamed(inputs))
    except Exception as error:
        if sender.header.sent and not isinstance(error, Conflict):
            advice = f"{sender.header.sent:,} tasks are in. Submit the same inputs with id={group.id!r} to carry on."
            if isinstance(error, TrouperError):
                error.args = (f"{error} {advice}",)
            else:
                error.add_note(advice)
        raise
    return group


class _Sender:
    def __init__(self, bus: Bus, id: str, agent: str, options: dict[str, Any]) -> None:
        self.header = Header(agent, time.time())
        self._bus = bus
        self._id = id
        self._options = options
        self._digest = ""
        self._posted: dict[int, str] = {}  # The digests of those that have overtaken an earlier one.
        self._look_until = self._counted = 0
        self._writing = asyncio.Lock()
        self._bad_input: Exception | None = None

    async def send(self, inputs: AsyncIterator[object]) -> None:
        async with patience(self._bus):
            earlier = await self._bus.notes.get(Header, header_topic(self._id))
        if earlier:
            await self._pass_over(inputs, earlier.value)
        # An earlier sender may have got further than it said, with other inputs.
        self._look_until = self.header.sent + UNCOUNTED if earlier else 0
        await self._write("sending")
        ticking = asyncio.create_task(self._tick())
        try:
            await each_of(self._numbered(inputs), self._post)
            if self._bad_input:
                raise self._bad_input
        except BaseException:
            await cancel([ticking])
            with suppress(BrokerError):  # Readers then learn it from the silence.
                await within(_LAST_WORD, self._give_up(keep=bool(earlier or self.header.sent or self._posted)))
            raise
        await cancel([ticking])
        await self._write("whole")

    async def _pass_over(self, inputs: AsyncIterator[object], earlier: Header) -> None:
        if earlier.state == "pruned":
            raise Conflict(f"The group {self._id} has ended, and was pruned. Submit these under a new id.")
        for number in range(earlier.sent):
            async for item in inputs:
                self._submission(number, item)
                break
        if (earlier.agent, earlier.digest) != (self.header.agent, self._digest):
            raise Conflict(f"The group {self._id} exists, with other inputs. Submit these under a new id.")
        self.header = earlier

    async def _numbered(self, inputs: AsyncIterator[object]) -> AsyncIterator[tuple[int, Submission, str]]:
        """It ends quietly at a bad input, so that those before it are all sent."""
        number = self.header.sent
        try:
            async for item in inputs:
                yield number, self._submission(number, item), self._digest
                number += 1
                if number >= self._counted + UNCOUNTED // 2:
                    await self._write("sending")
        except Exception as error:  # noqa: BLE001 - It is raised again.
            self._bad_input = error

    def _submission(self, number: int, item: object) -> Submission:
        input, own = (item.input, item.details) if isinstance(item, Item) else (item, {})
        try:
            labels = {**(self._options.get("labels") or {}), **(own.get("labels") or {})}
            budgets = [*self._options["budgets"], *listed(own.get("budgets"), "run")]
            options: dict[str, Any] = {**self._options, **own, "labels": labels, "budgets": budgets}
            task = Task.of(input, **options, group=(self._id, number))
        except (UsageError, TypeError) as error:
            raise (type(error) if isinstance(error, UsageError) else UsageError)(f"Input {number}: {error}") from None
        submission = Submission(*place(self.header.agent, self._id, number), task, task.fingerprint)
        self._digest = digest(f"{self._digest}{submission.fingerprint}")
        return submission

    async def _post(self, numbered: tuple[int, Submission, str]) -> None:
        number, submission, digest_so_far = numbered
        async with patience(self._bus):
            if number >= self._look_until:
                await submission.post(self._bus)
            else:
                await self._look_and_post(number, submission)
        self._posted[number] = digest_so_far
        while (sent := self.header.sent) in self._posted:
            self.header = self.header._replace(sent=sent + 1, digest=self._posted.pop(sent))

    async def _look_and_post(self, number: int, submission: Submission) -> None:
        try:
            await Submitter(self._bus).submit(submission)
        except Conflict:
            is_pruned = (await self._bus.journal.head(submission.address)).entry.is_tombstone
            if not (is_pruned and await self._bus.notes.get(Standing, standing_topic(self._id, f"{number}.*"))):
                raise

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(1)
            with suppress(BrokerError):  # The tasks meet the same trouble, and report it.
                await self._write("sending")

    async def _write(self, state: State) -> None:
        async with self._writing, patience(self._bus):
            header = self.header._replace(state=state)
            await self._bus.notes.put(Note(header_topic(self._id), header))
            self._counted = header.sent

    async def _give_up(self, *, keep: bool) -> None:
        if keep:
            await self._write("cut")
        elif noted := await self._bus.notes.get(Header, header_topic(self._id)):
            await self._bus.notes.drop(noted)
