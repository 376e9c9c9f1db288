"""The client: hand work to the fleet, and see what becomes of it."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, Unpack

from trouper.actors.agent.calls import Verdict
from trouper.actors.agent.spec import AgentSpec
from trouper.actors.agent.state import SessionState
from trouper.actors.custom.actor import Actor, mail_for, name_of
from trouper.actors.kernel.behavior import Fact
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.events import Event
from trouper.bus.lanes import TASK
from trouper.bus.mail import DeadLetter, Letter
from trouper.bus.roster import WorkerInfo
from trouper.errors import UsageError
from trouper.providers.messages import Message
from trouper.runtime import asking, deciding, summary, tapping
from trouper.runtime.patience import patience
from trouper.runtime.run import Run, no_worker
from trouper.runtime.submitting import Submission, Submitter, TaskOptions
from trouper.runtime.summary import Approval, RunInfo, Status


class Client:
    """Made by `trouper.connect()`."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._submitter = Submitter(bus)

    async def submit(self, agent: str | AgentSpec, input: object, **options: Unpack[TaskOptions]) -> Run:
        """Queue a task. Once this returns, the task is kept, whether or not a worker is running.

        The same `id` again gives the same run. With other input or another user it raises `Conflict`.
        """
        name = agent.name if isinstance(agent, AgentSpec) else agent
        return await self._submitter.submit(Submission.of(name, input, **options))

    def run(self, id: str) -> Run:
        """A handle on the run that has this `run.id`."""
        return Run(self._bus, id)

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
            return await summary.newest(self._bus, tapping.pattern(name, session), status, limit)

    async def history(self, name: str, session: str) -> list[Message]:
        """A session's conversation."""
        state = SessionState()
        async with patience(self._bus):
            async for committed in self._bus.journal.read(Address.of(name, session)):
                for record in committed.entry.records:
                    state.apply(Fact.of(record))
        return state.messages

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

    async def approvals(self) -> list[Approval]:
        """The tool calls that wait for a person."""
        requests: list[Approval] = []
        async with patience(self._bus):
            for run in reversed(await self.runs(status="waiting", limit=None)):
                if run.approvals:
                    answered = await deciding.unread_answers(self._bus, Address.of_run(run.id))
                    requests += [each for each in run.approvals.values() if each.id not in answered]
        return requests

    async def approve(self, id: str) -> None:
        """Raises `Conflict` if someone else decided first. With no worker running, the answer is kept."""
        async with patience(self._bus):
            await deciding.decide(self._bus, Verdict(request_id=id, approved=True))

    async def deny(self, id: str, reason: str | None = None) -> None:
        """The model is told the reason."""
        async with patience(self._bus):
            await deciding.decide(self._bus, Verdict(request_id=id, approved=False, reason=reason))

    async def tell(self, actor: type[Actor] | str, key: str, message: object, *, id: str | None = None) -> None:
        """Send an actor a message. Once this returns, it is kept. One with an `id` seen before is dropped."""
        letter = Letter(Address.of(name_of(actor), key), TASK, mail_for(actor, message, id))
        async with patience(self._bus):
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
        """For each name, the tasks in its queue: those that wait, and those that workers have in hand."""
        async with patience(self._bus):
            return dict(await self._bus.mailboxes.backlog())

    async def dead_letters(self) -> list[DeadLetter]:
        async with patience(self._bus):
            return [each async for each in self._bus.mailboxes.dead_letters()]
