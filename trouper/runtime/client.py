"""The client: hand work to the fleet, and see what becomes of it."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Unpack

from trouper.actors.agent.transcript import transcript
from trouper.actors.custom.actor import Actor, letter_for, mail_for, name_of
from trouper.actors.kernel.dead import DeadLetter
from trouper.actors.runs.runnable import Runnable, output_of, runnable_name
from trouper.bus import census
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.events import Event
from trouper.bus.roster import WorkerInfo
from trouper.errors import NotFound, UsageError
from trouper.providers.messages import Message
from trouper.runtime import (
    asking,
    budgeting,
    deciding,
    groups,
    inspecting,
    mapping,
    retrying,
    scheduling,
    summary,
    tapping,
)
from trouper.runtime.budgeting import BudgetInfo
from trouper.runtime.groups import Group, GroupInfo
from trouper.runtime.mapping import Inputs
from trouper.runtime.patience import patience
from trouper.runtime.pruning.pruner import Pruned, prune
from trouper.runtime.run import Run, no_worker
from trouper.runtime.sessions import editing, files, listing
from trouper.runtime.sessions.listing import SessionInfo
from trouper.runtime.sessions.session import Session
from trouper.runtime.submitting import Details, Submission, Submitter, TaskOptions, TimedDetails
from trouper.runtime.summary import Approval, RunInfo, Status
from trouper.times import Span, Time, seconds, start_time


class Client:
    """Made by `trouper.connect()`."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._submitter = Submitter(bus)

    async def submit(self, agent: Runnable, input: object, **options: Unpack[TaskOptions]) -> Run:
        """Queue a task. Once this returns, the task is kept, whether or not a worker is running.

        The same `id` again gives the same run. With other input or another user it raises `Conflict`.
        """
        return await self._submitter.submit(Submission.of(agent, input, **options))

    async def map(
        self, agent: Runnable, inputs: Inputs, *, id: str | None = None, **options: Unpack[TimedDetails]
    ) -> Group:
        """Queue a task for each input, at low priority unless told otherwise. The inputs are read as they are sent.

        If this is cut short, the same `id` and inputs carry on where it stopped.
        """
        return await mapping.submit(self._bus, agent, inputs, id, options)

    def group(self, id: str, *, output: Any = None) -> Group:
        """A handle on the group that has this `group.id`. Its results are made values of the type `output`."""
        return Group(self._bus, id, output_of("", output))

    async def groups(self) -> list[GroupInfo]:
        """Newest first."""
        async with patience(self._bus):
            return await groups.newest(self._bus)

    async def schedule(
        self,
        name: str,
        cron: str,
        agent: Runnable,
        input: object,
        *,
        timezone: str = "UTC",
        session: str | None = None,
        **details: Unpack[Details],
    ) -> scheduling.ScheduleInfo:
        """Submit a task at each time that a cron expression names, once in the fleet. The same `name` replaces it."""
        async with patience(self._bus):
            return await scheduling.add(self._bus, name, cron, timezone, runnable_name(agent), session, input, details)

    async def schedules(self) -> list[scheduling.ScheduleInfo]:
        async with patience(self._bus):
            return await scheduling.listed(self._bus)

    async def unschedule(self, name: str) -> None:
        async with patience(self._bus):
            await scheduling.remove(self._bus, name)

    async def budgets(self) -> list[BudgetInfo]:
        """The budgets and rate limits that have been used, but for those of single runs."""
        async with patience(self._bus):
            return await budgeting.listed(self._bus)

    async def budget(self, id: str) -> BudgetInfo:
        async with patience(self._bus):
            return await budgeting.one(self._bus, id)

    async def raise_budget(
        self, id: str, *, usd: float | None = None, tokens: int | None = None, requests: int | None = None
    ) -> BudgetInfo:
        """From now on the cap is this or the code's, whichever is higher. Runs that are parked for it go on."""
        async with patience(self._bus):
            return await budgeting.raise_to(self._bus, id, usd, tokens, requests)

    def run(self, id: str, *, output: Any = None) -> Run:
        """A handle on the run that has this `run.id`. Its result is made a value of the type `output`."""
        return Run(self._bus, id, output=output_of("", output))

    async def runs(
        self,
        *,
        name: str | None = None,
        session: str | None = None,
        status: Status | None = None,
        limit: int | None = 50,
    ) -> list[RunInfo]:
        """Newest first."""
        if status not in (None, *summary.STATUSES):
            raise UsageError(f"{status!r} is not a status. Choose from: {', '.join(summary.STATUSES)}.")
        async with patience(self._bus):
            return await summary.newest(
                self._bus, tapping.pattern(name, session), [status] if status else summary.STATUSES, limit
            )

    async def sessions(
        self, name: str | None = None, *, user: str | None = None, limit: int | None = 50
    ) -> list[SessionInfo]:
        """The latest to change first."""
        async with patience(self._bus):
            return await listing.newest(self._bus, tapping.pattern(name, None), user, limit)

    def session(self, agent: Runnable, id: str) -> Session:
        """A handle on a session, which need not exist yet."""
        return Session(self._bus, runnable_name(agent), id)

    async def import_session(
        self, agent: Runnable, id: str, source: files.Source, *, user: str | None = None
    ) -> Session:
        """From what `export` gave, a list of messages, or the path of either as JSON. A taken id is a `Conflict`."""
        session, facts = self.session(agent, id), files.facts_in(source, user)
        async with patience(self._bus):
            await editing.begin(self._bus, session.address, facts)
        return session

    async def history(self, name: str, session: str) -> list[Message]:
        """A session's whole conversation, with what its model no longer sees."""
        async with patience(self._bus):
            return await transcript(self._bus, Address.of(name, session))

    def tap(
        self,
        glob: str = "*",
        *,
        since: tapping.Since | None = None,
        after: str | None = None,
        follow: bool = True,
        name: str | None = None,
        session: str | None = None,
        run: str | None = None,
    ) -> AsyncGenerator[Event]:
        """Stored events whose type matches a shell glob, in order, with no gap or repeat.

        It starts `since` a time, `after` a cursor, or else now; without `follow`, at the very beginning.
        """
        of = tapping.pattern(name, session) if run is None else Address.of_run(run)
        return tapping.tap(self._bus, glob, of, run, since, after, follow)

    async def approvals(self, *, user: str | None = None, labels: Mapping[str, str] | None = None) -> list[Approval]:
        """The tool calls and questions that wait for a person: those of runs with that `user` and those `labels`."""
        async with patience(self._bus):
            return await deciding.waiting(self._bus, user, labels or {})

    async def approve(self, id: str, *, arguments: Mapping[str, Any] | None = None, by: str | None = None) -> None:
        """Let the call be made, with other `arguments` if given. `by` is recorded, and is by default this login.

        Raises `Conflict` if someone else decided first. With no worker running, the answer is kept.
        """
        await deciding.decide(self._bus, id, by, approved=True, arguments=arguments)

    async def deny(self, id: str, reason: str | None = None, *, by: str | None = None) -> None:
        """The model is told the reason."""
        await deciding.decide(self._bus, id, by, approved=False, reason=reason)

    async def answer(self, id: str, text: str, *, as_result: bool = False, by: str | None = None) -> None:
        """Answer a question. `as_result` gives the model this as the result of any other call, which is not made."""
        await deciding.decide(self._bus, id, by, as_result=as_result, approved=False, answer=text)

    async def tell(
        self,
        actor: type[Actor] | str,
        key: str,
        message: object,
        *,
        id: str | None = None,
        delay: Span | None = None,
        at: Time | None = None,
    ) -> None:
        """Send an actor a message, now or later. Once this returns, it is kept. An `id` seen before is dropped."""
        letter = letter_for(actor, key, mail_for(actor, message, id), start_time(delay, at))
        async with patience(self._bus):
            await self._bus.room.check()
            await self._bus.mailboxes.post(letter)

    async def ask(self, actor: type[Actor] | str, key: str, message: object, *, timeout: float | None = 30) -> Any:
        """`tell`, and wait for what the handler returns. Raises `ActorError` if it raises.

        After a `TimeoutError` the message is still kept, and will be handled.
        """
        address = Address.of(name_of(actor), key)
        try:
            async with asyncio.timeout(timeout):
                return await asking.ask(self._bus, actor, address, message)
        except TimeoutError:
            why = await self.why_unhosted(address.name) or "The message is kept, and will be handled."
            raise TimeoutError(f"{address} did not answer within {timeout:g} s. {why}") from None

    async def why_unhosted(self, name: str) -> str | None:
        """None if some worker hosts the name, else a message that says what to do."""
        return None if await self._bus.roster.is_hosted(name) else await no_worker(self._bus, name)

    async def workers(self) -> list[WorkerInfo]:
        return await self._bus.roster.workers()

    async def backlog(self) -> dict[str, int]:
        """For each name, the tasks and calls that wait for a slot or hold one. This is the figure to scale on."""
        async with patience(self._bus):
            return dict(await census.backlog(self._bus.streams, self._bus.subjects))

    async def ps(self) -> inspecting.Fleet:
        """The workers, the backlog, and whatever needs attention."""
        async with patience(self._bus):
            return await inspecting.fleet(self._bus)

    async def dead_letters(self, limit: int | None = None) -> list[DeadLetter]:
        """Oldest first."""
        async with patience(self._bus):
            return await retrying.letters(self._bus, limit)

    async def dead_letter(self, id: str) -> DeadLetter:
        async with patience(self._bus):
            return await retrying.letter(self._bus, id)

    async def retry_dead_letter(self, id: str, input: object = None) -> Run | None:
        """Make the next attempt, with a corrected input or message if given, and drop the letter.

        For a task this gives the attempt's run, which carries on from the calls that had finished.
        """
        return await retrying.retry_letter(self._bus, await self.dead_letter(id), input)

    async def drop_dead_letter(self, id: str) -> None:
        async with patience(self._bus):
            await retrying.drop(self._bus, (await self.dead_letter(id)).id)

    async def unsubscribe(self, name: str) -> None:
        """Forget the place of a subscription that no worker hosts any more. Until then `prune` keeps its events."""
        async with patience(self._bus):
            if name not in [each.name for each in await self._bus.watches.all()]:
                raise NotFound(f"There is no subscription {name}. `trouper ps` shows them.")
            if await self._bus.roster.is_hosted(name):
                raise UsageError(f"A worker still hosts {name!r}, and would subscribe again. Stop it first.")
            await self._bus.watches.delete(name)

    async def prune(self, older_than: Span, *, dry_run: bool = False) -> Pruned:
        """Delete the sessions, runs and groups that ended at least so long ago, and that nothing kept refers to."""
        async with patience(self._bus):
            return await prune(self._bus, seconds(older_than, "`older_than`"), dry_run=dry_run)
