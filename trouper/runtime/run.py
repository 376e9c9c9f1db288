"""A handle on one run, from any process."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from trouper.actors.agent import facts
from trouper.actors.kernel.parking import why_parked
from trouper.actors.runs.facts import ENDINGS, RunParked
from trouper.actors.runs.result import Result
from trouper.actors.runs.task import CANCEL, PAUSE, RESUME, id_is_taken, order, was_pruned
from trouper.actors.workflow.flow import SIGNAL, Signal
from trouper.bus.address import Address, check_name, given_id, new_id
from trouper.bus.bus import Bus
from trouper.bus.events import Event, Feed, split_cursor
from trouper.bus.lanes import CONTROL
from trouper.bus.mail import Letter, Mail
from trouper.bus.roster import Answer, Offer
from trouper.errors import NotFound
from trouper.providers.output import Output
from trouper.runtime import summary
from trouper.runtime.patience import patience
from trouper.runtime.sessions import files, forking
from trouper.runtime.summary import RunInfo
from trouper.values import digest, storable

log = logging.getLogger("trouper")
_TEXT_FIELDS = {facts.ModelReplied.type: "text", facts.ModelFailed.type: "kept"}


class Run:
    def __init__(
        self, bus: Bus, id: str, start: str | None = None, fingerprint: str | None = None, output: Output | None = None
    ) -> None:
        """Whoever has submitted the task gives a cursor before the run's first event, and the task's fingerprint."""
        self.address = Address.of_run(id)
        self.id = self.address.run_id(given_id(id))
        self._bus = bus
        self._start = start
        self._fingerprint = fingerprint
        self._output = output
        self._missed: set[str] = set()
        self._has_mentioned_parking = False
        self._mentioned_requests: set[str] = set()

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    async def info(self) -> RunInfo:
        """The run as it stands now. Raises `NotFound`."""
        async with patience(self._bus):
            # A task leaves the queue only once the journal has it, so one of the three looks must find it.
            run = await self._journaled()
            run = run or await summary.find_queued(self._bus, self.id)
            run = run or await self._journaled()
            if run is None:
                raise NotFound(await self._why_unknown())
            if run.status not in summary.FINAL and (reason := await why_parked(self._bus, self.address)):
                run.status, run.reason = "parked", reason
        self._start = self._start or ""
        return run

    async def _why_unknown(self) -> str:
        async with aclosing(self._bus.journal.read(self.address)) as entries:
            first = await anext(entries, None)
        if first and digest(self.id) in (first.entry.snapshot or {}).get("runs", ()):
            return was_pruned(self.id)
        return f"There is no run {self.id}. `trouper runs list` shows the ids."

    async def _journaled(self) -> RunInfo | None:
        runs: dict[str, RunInfo] = {}
        async for event in self._stored():
            summary.note(runs, event)
        return runs.get(self.id)

    async def events(self) -> list[Event]:
        """What is in the journal so far."""
        async with patience(self._bus):
            return [event async for event in self._stored()]

    async def _stored(self) -> AsyncIterator[Event]:
        async for event in self._bus.events.stored(self.address, self._start or ""):
            if self._is_mine(event):
                yield event

    async def cancel(self) -> None:
        """Ask for the run to stop. `result` says when it has, and whether it had finished anyway."""
        await self._order(CANCEL)

    async def pause(self) -> None:
        """Have the run start nothing more until `resume`. Calls in flight finish, and its deadline still holds."""
        await self._order(PAUSE)

    async def resume(self) -> None:
        """End a pause. A run that is parked is tried again at once."""
        await self._order(RESUME)

    async def signal(self, name: str, value: object = None, *, id: str | None = None) -> None:
        """Send a workflow's run a value, which is kept until it asks. Of those with one `id`, only the first counts."""
        signal = Signal(run_id=self.id, name=check_name(name, "signal's name"), value=storable(value, "The value"))
        await self._check_exists()
        async with patience(self._bus):
            mail = Mail(SIGNAL, new_id() if id is None else digest(str(id)), signal.model_dump())
            await self._bus.room.check()
            await self._bus.mailboxes.post(Letter(self.address, CONTROL, mail))

    async def _order(self, kind: str) -> None:
        await self._check_exists()
        async with patience(self._bus):
            await self._bus.mailboxes.post(order(kind, self.id))

    async def retry(self, input: object = None) -> "Run":
        """The next attempt at a run that failed or was cancelled. It carries on from the calls that had finished.

        With `input`, the model sees that in place of the old. Retrying the same run again gives the same attempt.
        """
        from trouper.runtime.retrying import retry_run  # It makes a `Run`.

        attempt = await retry_run(self._bus, self, input)
        attempt._output = self._output
        return attempt

    async def fork(self, id: str | None = None, *, step: int | None = None, cursor: str | None = None) -> "Run":
        """A new run that carries on from just before that `step`, or from the event that has that `cursor`.

        With neither, it is from as far as this one has got, short of its answer. A run in a session is forked into
        a new session, which has the `id`. Raises `Conflict` if that is taken.
        """
        id, is_solo = new_id() if id is None else id, self.address.session is None
        to = (Address.solo if is_solo else Address.of)(self.address.name, id)
        async with patience(self._bus):
            source = await forking.moment(self._bus, self.address, self.id, step, cursor, within=True)
            run_id = await forking.fork(self._bus, source, to, id if is_solo else None)
        return Run(self._bus, str(run_id), "", output=self._output)

    async def export(self) -> dict[str, Any]:
        """As `Session.export`, up to this run's end."""
        async with patience(self._bus):
            return files.exported((await forking.moment(self._bus, self.address, self.id)).whole)

    async def result(self) -> Result:
        """Wait for the run to end, in whichever way."""
        await self._check_exists()
        runs: dict[str, RunInfo] = {}
        cursor, is_first = self._start or "", True
        async with self._bus.events.feed(self.address, "agent.run.*") as feed:
            while True:
                async for event in self._bus.events.stored(self.address, cursor):
                    cursor = event.cursor
                    if self._is_last(event):
                        return summary.result_in(event).typed(self._output)
                    if event.run_id == self.id:
                        summary.note(runs, event)
                if not is_first:
                    await self._mention_holdups(runs.get(self.id))
                is_first = False
                while announced := await feed.next():
                    if self._is_last(announced[0]):
                        return summary.result_in(announced[0]).typed(self._output)
                    if announced[0].type == RunParked.type:
                        break

    async def stream(self, after: str | None = None) -> AsyncGenerator[Event]:
        """The run's events, from its start or from any event's cursor, to its end.

        The `llm.call.delta` events before an `llm.call.after` always add up to its text, for a reader
        that comes late or falls behind too. Those before an `llm.call.error` are withdrawn.
        """
        await self._check_exists()
        runs: dict[str, RunInfo] = {}
        is_first = True
        async with self._bus.events.feed(self.address) as feed, aclosing(self.follow(feed, after)) as events:
            async for event in events:
                if event:
                    summary.note(runs, event)
                    yield event
                elif is_first:
                    is_first = False
                    if after and await self._ended_by(after):
                        return
                else:
                    await self._mention_holdups(runs.get(self.id))

    async def follow(self, feed: Feed, after: str | None = None) -> AsyncGenerator[Event | None]:
        """`stream`, on a feed that is already open. None means that the reader has caught up."""
        # A delta's cursor is that of the event before it, and how much text has come since.
        base, told = split_cursor(after or self._start or "")
        async with aclosing(self._bus.events.follow(feed, self.address, base)) as events:
            async for event in events:
                if event is None:
                    yield None
                elif not self._is_mine(event):
                    continue
                elif event.type == facts.ModelSaid.type:
                    if event.data["offset"] == told:
                        told += len(event.data["text"])
                        yield replace(event, cursor=f"{base}-{told:09}")
                else:
                    if len(said := _text_in(event)) > told:
                        rest = {"text": said[told:], "offset": told}
                        yield replace(event, type=facts.ModelSaid.type, data=rest, cursor=f"{base}-{len(said):09}")
                    base, told = event.cursor, 0 if event.type.startswith("llm.") else told
                    if event.type in ENDINGS:
                        output = summary.result_in(event).typed(self._output).output
                        yield replace(event, data=event.data | {"output": output})
                        return
                    yield event

    def _is_mine(self, event: Event) -> bool:
        """Raises `Conflict` if another task got this id first, unseen by `submit`: its run is not for this caller."""
        if event.run_id != self.id:
            return False
        if self._fingerprint and event.data.get("fingerprint") not in (None, self._fingerprint):
            raise id_is_taken(self.id)
        return True

    def _is_last(self, event: Event) -> bool:
        return self._is_mine(event) and event.type in ENDINGS

    async def _ended_by(self, cursor: str) -> bool:
        return any(self._is_last(event) and event.cursor <= cursor for event in await self.events())

    async def _check_exists(self) -> None:
        if self._start is None:
            await self.info()

    async def _mention_holdups(self, run: RunInfo | None) -> None:
        reason = (run and run.reason) or await why_parked(self._bus, self.address)
        if reason and not self._has_mentioned_parking:
            self._has_mentioned_parking = True
            log.warning("The run %s is parked, and will be tried again. %s", self.id, reason)
        for id in sorted(run.approvals.keys() - self._mentioned_requests) if run else ():
            self._mentioned_requests.add(id)
            log.warning("The run waits for a person to decide on %s. See `trouper approvals list`.", id)
        awaited = (
            [*run.toolsets.values(), *(Address.of_run(each).name for each in run.children.values())] if run else []
        )
        for name in {self.address.name, *awaited} - self._missed:
            if not await self._is_served(name):
                self._missed.add(name)
                log.warning("%s", await no_worker(self._bus, name))

    async def _is_served(self, name: str) -> bool:
        roster = self._bus.roster
        if await roster.is_hosted(name):
            return True
        # A script hosts its own run without answering the roll call.
        owner = (await self._bus.journal.head(self.address)).entry.owner if name == self.address.name else None
        return owner is not None and await roster.offer(owner, Offer(self.address, []), 1) is not Answer.ABSENT


async def no_worker(bus: Bus, name: str) -> str:
    hosted = sorted({each for worker in await bus.roster.workers() for each in worker.hosts})
    others = f"Workers host only: {', '.join(hosted)}. Check the name, or start" if hosted else "Start"
    return f"No worker hosts {name!r}, so its work is kept in the queue. {others} one with `trouper worker APP`."


def _text_in(event: Event) -> str:
    text: str = event.data[field] if (field := _TEXT_FIELDS.get(event.type)) else ""
    return text
