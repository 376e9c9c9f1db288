"""The agent's one loop: a session takes its runs in turn, and each run alternates model and tools."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError

from trouper.actors.agent import facts
from trouper.actors.agent.asking import Asking
from trouper.actors.agent.calls import Calls, Decision
from trouper.actors.agent.state import Phase, SessionState, Turn
from trouper.actors.agent.task import CANCEL, DECIDE, Task, id_is_taken, session_is_taken
from trouper.actors.kernel.behavior import Behavior, Decisions, Fact, Interrupt, Refuse, Start
from trouper.actors.runs import Errored, FinalStatus, Finished, refuse
from trouper.actors.tools import toolset
from trouper.actors.tools.executor import STOP_WAIT
from trouper.bus.address import Address
from trouper.bus.mail import Mail, Reply
from trouper.bus.subjects import TASK
from trouper.errors import Conflict, ModelError, UsageError, explain

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec

_MAX_QUEUED = 256  # Further tasks for a busy session wait in the broker.
_TASK_FIELDS = "input, id, user, labels, context, attachments and reply_to"


class Session(Behavior):
    def __init__(self, agent: "AgentSpec", address: Address, deps: object) -> None:
        self._agent = agent
        self._address = address
        self._deps = deps
        self.state = SessionState(agent.limits.result_chars)
        self._calls = Calls(agent, self.state, address, deps)
        self._asking: Asking | None = None

    def apply(self, fact: Fact) -> None:
        self.state.apply(fact)

    def receive(self, mail: Mail, now: float) -> Decisions:
        turn = self.state.turn
        try:
            if mail.kind == TASK:
                yield from self._on_task(mail, now)
            elif mail.kind == CANCEL:
                yield from self._on_cancel(self._address.run_id(mail.id), now)
            elif mail.kind not in (DECIDE, toolset.ANSWER):
                yield Refuse(mail, UsageError(f"{self._agent.name!r} is an agent: submit a task to it."))
            elif turn and mail.kind == DECIDE:
                yield from self._calls.on_decision(turn, Decision.model_validate(mail.body), mail.id)
            elif turn:
                yield from self._calls.on_answer(turn, toolset.Answer.model_validate(mail.body))
        except ValidationError as error:
            yield Refuse(mail, UsageError(f"This {mail.kind} message is not valid. {explain(error)}"))

    def _on_task(self, mail: Mail, now: float) -> Decisions:
        address, run_id = self._address, self._address.run_id(mail.id)
        known = self.state.runs.get(run_id)
        try:
            task = self._task_in(mail)
            if known and known.fingerprint not in (None, task.fingerprint):
                raise id_is_taken(run_id)
            if not self.state.admits(task.user):
                raise session_is_taken(address.session)
            input = None if known else self._agent.checked_input(task)
        except (UsageError, Conflict) as error:
            yield from [Refuse(mail, error)] if known else refuse(address, mail, error)
            return

        if not known:
            fields = {
                "run_id": run_id,
                "input": input,
                "fingerprint": task.fingerprint,
                "reply_to": mail.reply_to,
            }
            accepted = facts.RunQueued.model_validate(vars(task) | fields)
            yield accepted if self.state.turn or self.state.queue else self._started(accepted, now)
        elif mail.reply_to and known.result:
            yield Reply(mail.reply_to, known.result.as_reply())
        elif mail.reply_to and mail.reply_to not in known.reply_to:
            yield facts.RunJoined(run_id=run_id, reply_to=mail.reply_to)

    def _task_in(self, mail: Mail) -> Task:
        try:
            return Task.model_validate(mail.body)
        except ValidationError as error:
            raise UsageError(f"The task is not valid ({explain(error)}). Its fields are {_TASK_FIELDS}.") from None

    def _started(self, queued: facts.RunQueued, now: float) -> facts.RunStarted:
        seconds = self._agent.limits.seconds
        return facts.RunStarted(**vars(queued), deadline=seconds and now + seconds)

    def _on_cancel(self, run_id: str, now: float) -> Decisions:
        turn = self.state.turn
        if turn and turn.id == run_id:
            if not turn.stopping:
                yield from self._stop(turn, "cancelled", None, now)
        elif self.state.result_of(run_id) is None:
            # If the task has not come yet, it will find its run over.
            yield from self._end(run_id, "cancelled", accepted=run_id in self.state.runs)

    def advance(self, now: float) -> Decisions:
        turn, limits = self.state.turn, self._agent.limits
        if turn is None:
            if self.state.queue:
                yield self._started(next(iter(self.state.queue.values())), now)
        elif turn.stopping:
            if now >= turn.stopping.until or not turn.calls_in(Phase.RUNNING):
                yield from self._calls.give_up(turn)
                yield from self._end(turn.id, turn.stopping.status, error=turn.stopping.reason, usage=turn.usage)
        elif turn.final and not turn.calls:
            yield from self._end(turn.id, "completed", output=turn.final.result, usage=turn.usage)
        elif turn.start.deadline and now >= turn.start.deadline:
            yield from self._stop(turn, "failed", "The run passed its time limit. Raise Limits(seconds=...).", now)
        elif turn.calls:
            yield from self._calls.start_due(turn)
        elif turn.asking or now < turn.retry_at:
            return
        elif not all(map(turn.listed.get, self._agent.remotes)):
            yield from self._calls.ask_for_lists(turn)
        elif turn.steps >= limits.steps:
            problem = f"The run reached its limit of {limits.steps} steps. Raise Limits(steps=...)."
            yield from self._end(turn.id, "failed", error=problem, usage=turn.usage)
        elif clash := self._calls.name_clash():
            yield from self._end(turn.id, "failed", error=clash, usage=turn.usage)
        else:
            yield facts.ModelCalled(run_id=turn.id, model=self._agent.model.name, step=turn.steps + 1)
            self._asking = Asking(self._agent, turn, self._deps)
            yield Start(_model_call(turn), partial(self._ask, turn, self._asking))

    async def _ask(self, turn: Turn, asking: Asking, notify: Callable[[], None]) -> Decisions:
        tools = [spec for spec, _ in self._calls.tools().values()]
        return self._on_reply(turn, asking, await asking.ask(self.state.messages.copy(), tools, notify))

    def _on_reply(self, turn: Turn, asking: Asking, reply: facts.ModelReplied | ModelError) -> Decisions:
        if self._asking is not asking:  # The run was stopped in the meantime.
            return
        self._asking = None
        if isinstance(reply, ModelError):
            pause = self._agent.model.pause_after(reply, turn.failures + 1)
            retry_at = None if pause is None else time.time() + pause
            yield facts.ModelFailed(run_id=turn.id, error=explain(reply), retry_at=retry_at)
            if pause is None:
                yield from self._end(turn.id, "failed", error=explain(reply), usage=turn.usage)
            return
        yield reply
        if reply.tool_calls:
            return
        if reply.finish == "content_filter":
            yield from self._end(turn.id, "failed", error="The provider's filter stopped the reply.", usage=turn.usage)
        else:
            truncated = reply.finish == "length"
            yield from self._end(turn.id, "completed", output=reply.text, usage=turn.usage, truncated=truncated)

    def _stop(self, turn: Turn, status: Literal["cancelled", "failed"], reason: str | None, now: float) -> Decisions:
        yield facts.RunStopping(run_id=turn.id, status=status, reason=reason, until=now + 3 * STOP_WAIT)
        if asking := self._asking:
            self._asking = None
            yield Interrupt(_model_call(turn))
            yield facts.ModelFailed(run_id=turn.id, error="The run was stopped.", kept=asking.text)
        yield from self._calls.interrupt(turn)

    def _end(self, run_id: str, status: FinalStatus, **details: Any) -> Decisions:
        ended = (Errored if status == "failed" else Finished)(run_id=run_id, status=status, **details)
        yield ended
        for subject in self.state.runs[run_id].reply_to:
            yield Reply(subject, ended.result.as_reply())

    def recover(self) -> Decisions:
        if turn := self.state.turn:
            if turn.asking:
                yield facts.ModelFailed(run_id=turn.id, error="The worker was lost during the call.", crashed=True)
            yield from self._calls.recover(turn)

    def progress(self) -> Iterable[Fact]:
        return self._asking.news() if self._asking else ()

    def deadline(self) -> float | None:
        if (turn := self.state.turn) is None:
            return None
        if turn.stopping:
            return turn.stopping.until
        return min(filter(None, (turn.start.deadline, turn.retry_at)), default=None)

    def is_full(self) -> bool:
        return len(self.state.queue) >= _MAX_QUEUED

    def expects_more(self) -> bool:
        return self._address.session is not None or self.state.turn is not None


def _model_call(turn: Turn) -> str:
    return f"model call {turn.steps + 1}.{turn.failures} of {turn.id}"
