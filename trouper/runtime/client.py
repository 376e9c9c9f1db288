"""The client: hand work to the fleet, and see what becomes of it."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, TypedDict, Unpack

from trouper.actors.agent import facts
from trouper.actors.agent.calls import Decision
from trouper.actors.agent.spec import AgentSpec
from trouper.actors.agent.state import SessionState
from trouper.actors.agent.task import DECIDE, Attachable, Task
from trouper.actors.custom.actor import Actor, mail_for, name_of
from trouper.actors.kernel.behavior import Fact
from trouper.bus.address import Address, new_id
from trouper.bus.bus import Bus
from trouper.bus.events import Event
from trouper.bus.mail import DeadLetter, Letter, Mail
from trouper.bus.roster import WorkerInfo
from trouper.bus.subjects import CONTROL, TASK
from trouper.errors import Conflict, NotFound, UsageError
from trouper.loops import within
from trouper.providers.messages import Message
from trouper.runtime import asking, submitting, summary, tapping
from trouper.runtime.patience import patience
from trouper.runtime.run import Run, no_worker
from trouper.runtime.summary import Approval, RunInfo, Status

_DECISION_WAIT = 5


class TaskOptions(TypedDict, total=False):
    """What every way of starting a run takes."""

    session: str | None
    id: str | None
    user: str | None
    labels: Mapping[str, str] | None
    context: object
    attachments: Iterable[Attachable]


def submission(
    name: str, input: object, *, session: str | None = None, id: str | None = None, **details: Any
) -> submitting.Submission:
    return submitting.Submission.of(name, Task.of(input, **details), session, id)


class Client:
    """Made by `trouper.connect()`."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def submit(self, agent: str | AgentSpec, input: object, **options: Unpack[TaskOptions]) -> Run:
        """Queue a task. Once this returns, the task is kept, whether or not a worker is running.

        The same `id` again gives the same run. With other input or another user it raises `Conflict`.
        """
        name = agent.name if isinstance(agent, AgentSpec) else agent
        return await submitting.submit(self._bus, submission(name, input, **options))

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
        waiting = await self.runs(status="waiting", limit=None)
        return [approval for run in reversed(waiting) for approval in run.approvals.values()]

    async def approve(self, id: str) -> None:
        """Raises `Conflict` if someone else decided first. With no worker running, the answer is kept."""
        await self._decide(Decision(request_id=id, approved=True))

    async def deny(self, id: str, reason: str | None = None) -> None:
        """The model is told the reason."""
        await self._decide(Decision(request_id=id, approved=False, reason=reason))

    async def _decide(self, decision: Decision) -> None:
        id, mail = decision.request_id, Mail(DECIDE, new_id(), decision.model_dump())
        try:
            run = self.run(id.rpartition("/")[0])
        except UsageError:
            raise NotFound(f"There is no approval request {id}. `trouper approvals list` shows them.") from None
        asked = [each for each in await run.events() if each.data.get("request_id") == id]
        if not asked:
            raise NotFound(f"There is no approval request {id}. `trouper approvals list` shows them.")
        settled = Conflict(f"The request {id} has already been settled.")
        if id not in (each.id for each in (await run.info()).approvals.values()):
            raise settled
        async with patience(self._bus):
            await self._bus.mailboxes.post(Letter(run.address, CONTROL, mail))

        async def see_who_won() -> None:
            async for event in run.stream(asked[0].cursor):
                if event.type == facts.ApprovalGiven.type and event.data["request_id"] == id:
                    if event.data["decision_id"] == mail.id:
                        return
                    break
            raise settled

        if await self._bus.roster.is_hosted(run.address.name):
            await within(_DECISION_WAIT, see_who_won())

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
