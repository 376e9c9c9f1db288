"""Groups: many tasks for one agent. A note says how many have been sent, and each run notes its own result."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias

from trouper.actors.runs.result import Result, Standing, standing_topic
from trouper.actors.runs.task import CANCEL, order
from trouper.bus.address import Address, check_name
from trouper.bus.bus import Bus
from trouper.bus.mail import Note
from trouper.bus.notes import Noted
from trouper.errors import InvalidOutput, NotFound, TrouperError
from trouper.loops import each_of
from trouper.providers.messages import Usage
from trouper.providers.output import Output
from trouper.runtime.patience import patience
from trouper.runtime.run import Run

UNCOUNTED = 1000  # How far a sender may be ahead of its header.
_SENDER_SILENCE = 30
State: TypeAlias = Literal["sending", "cut", "whole", "pruned"]


class Header(NamedTuple):
    agent: str
    created: float
    sent: int = 0
    digest: str = ""  # Of the tasks that have been sent.
    state: State = "sending"

    @property
    def is_whole(self) -> bool:
        return self.state == "whole"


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
    usage: Usage
    """Of the latest attempts that have ended."""

    @property
    def pending(self) -> int:
        return self.total - self.completed - self.failed - self.cancelled


def header_topic(id: str) -> str:
    return f"group.{id}"


def place(agent: str, group: str, number: int) -> tuple[Address, str, str]:
    """A task's address, id and run id."""
    address = Address.solo(agent, id := f"{group}~{number}")
    return address, id, address.run_id(id)


def _summed(usages: Iterable[tuple[Any, ...]]) -> Usage:
    """From their fields, since a group's may be too many to keep whole."""
    columns = zip(Usage.model_fields, zip(*filter(None, usages), strict=True), strict=False)
    return Usage.model_validate({name: None if None in column else round(sum(column), 12) for name, column in columns})


class Group:
    def __init__(self, bus: Bus, id: str, output: Output | None = None) -> None:
        self.id = check_name(id, "group id")
        self._bus = bus
        self._output = output

    def __repr__(self) -> str:
        return f"Group({self.id!r})"

    async def _header(self) -> Header:
        return (await self._noted()).value

    async def _noted(self) -> Noted[Header]:
        noted = await self._bus.notes.get(Header, header_topic(self.id))
        if noted is None:
            raise NotFound(f"There is no group {self.id}. `trouper groups list` shows them.")
        if noted.value.state == "pruned":
            raise NotFound(f"The group {self.id} has ended, and was pruned.")
        return noted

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
            statuses, used = dict[int, str](), dict[int, tuple[Any, ...]]()
            async for number, (_, result) in self._standings():
                statuses[number] = result.status if result else ""
                used[number] = (*vars(result.usage).values(),) if result else ()
            agent, created, sent, _, _ = header = await self._header()
        is_whole = header.is_whole
        counts = Counter(status for number, status in statuses.items() if number < sent or not is_whole)
        total = max(sent, counts.total())
        return GroupInfo(
            self.id,
            agent,
            created,
            total,
            counts["completed"],
            counts["failed"],
            counts["cancelled"],
            is_whole,
            _summed(used.values()),
        )

    async def results(self) -> AsyncGenerator[tuple[int, Result]]:
        """Each input's number, from 0, and its result, as they end. Those that have ended come first."""
        header = await self._header()
        is_told, told = bytearray(), 0
        async with aclosing(self._standings(follow=True)) as standings:
            while told < header.sent or told < (header := await self._beyond(told)).sent:
                number, (_, result) = await anext(standings)
                is_told += bytes(max(number + 1 - len(is_told), 0))
                if result and not is_told[number] and (number < header.sent or not header.is_whole):
                    is_told[number], told = True, told + 1
                    yield number, self._typed(result)

    def _typed(self, result: Result) -> Result:
        """One answer that the caller's validators refuse must not hide the rest."""
        try:
            return result.typed(self._output)
        except InvalidOutput as error:
            return result.model_copy(update={"status": "failed", "error": str(error), "cause": error.kind})

    async def _beyond(self, told: int) -> Header:
        """The header once it is whole, or has more tasks than that. A sender writes it every second."""
        seen, give_up_at = 0, 0.0
        while not ((noted := await self._noted()).value.is_whole or noted.value.sent > told):
            if noted.seq != seen:
                seen, give_up_at = noted.seq, time.monotonic() + _SENDER_SILENCE
            if noted.value.state == "cut" or time.monotonic() > give_up_at:
                raise TrouperError(
                    f"The group {self.id} was cut short after {told:,} tasks. Submit it again by its id, or cancel it."
                )
            await asyncio.sleep(0.2)
        return noted.value

    async def cancel(self) -> int:
        """Ask every run that has not ended to stop, and say how many that is. A group that was cut short ends here."""
        async with patience(self._bus):
            header = await self._header()
            attempts = {n: None if each.result else each.run_id async for n, each in self._standings()}
            uncounted = [] if header.is_whole else await self._uncounted(header)
            numbers = chain(range(header.sent), uncounted)
            runs = [run for n in numbers if (run := attempts.get(n, place(header.agent, self.id, n)[2]))]
            await each_of(runs, lambda run: self._bus.mailboxes.post(order(CANCEL, run)))
            if not header.is_whole:
                more = sum(sent == number for sent, number in enumerate(uncounted, header.sent))
                await self._bus.notes.put(
                    Note(header_topic(self.id), header._replace(sent=header.sent + more, state="whole"))
                )
        return len(runs)

    async def _uncounted(self, header: Header) -> list[int]:
        found: list[int] = []

        async def look(number: int) -> None:
            address, _, _ = place(header.agent, self.id, number)
            if await self._bus.mailboxes.has_tasks(address, {}) or (await self._bus.journal.head(address)).seq:
                found.append(number)

        await each_of(range(header.sent, header.sent + UNCOUNTED), look)
        return sorted(found)

    async def retry(self, *, cancelled: bool = False) -> int:
        """Make the next attempt at each run that has failed, or also was `cancelled`, and say how many that is."""
        wanted = ("failed", "cancelled") if cancelled else ("failed",)
        async with patience(self._bus):
            await self._header()
            latest = {
                number: each.run_id if each.result and each.result.status in wanted else None
                async for number, each in self._standings()
            }
            runs = [*filter(None, latest.values())]
            await each_of(runs, lambda id: Run(self._bus, id).retry())
        return len(runs)


async def is_kept(bus: Bus, topic: str) -> bool:
    header = await bus.notes.get(Header, topic)
    return header is not None and header.value.state != "pruned"


async def prune(bus: Bus, cutoff: float, *, dry_run: bool) -> AsyncIterator[str]:
    """Yields the topic of each group that had ended by then. Its header stays, so that its id stays taken."""
    for header in [each async for each in bus.notes.read(Header, header_topic("*"))]:
        group, is_pruned = Group(bus, header.topic.partition(".")[2]), header.value.state == "pruned"
        if not is_pruned and (header.time >= cutoff or not header.value.is_whole or (await group.progress()).pending):
            continue
        results = [
            Noted(each.topic, each.seq, each.time, None, each.blob)
            async for each in bus.notes.read(Standing, standing_topic(group.id))
        ]
        if not is_pruned:
            if any(each.time >= cutoff for each in results):
                continue
            if not (
                dry_run
                or await bus.notes.replace(Note(header.topic, header.value._replace(state="pruned")), header.seq)
            ):
                continue
            yield header.topic
        if not dry_run:
            await each_of(results, bus.notes.drop, 16)


async def newest(bus: Bus) -> list[GroupInfo]:
    headers = bus.notes.read(Header, header_topic("*"))
    ids = {noted.topic.partition(".")[2] async for noted in headers if noted.value.state != "pruned"}
    return sorted([await Group(bus, id).progress() for id in ids], key=lambda group: -group.created)
