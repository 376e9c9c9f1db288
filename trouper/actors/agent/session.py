"""The agent's one loop: a session takes its runs in turn, and each run alternates model and tools."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError

from trouper.actors.agent import facts
from trouper.actors.agent.calls import Calls, Verdict
from trouper.actors.agent.model_call import ModelCall
from trouper.actors.agent.state import Phase, SessionState, Turn
from trouper.actors.agent.task import CANCEL, DECIDE, Task
from trouper.actors.kernel.behavior import Behavior, Decisions, Fact, Interrupt, Refuse, Start
from trouper.actors.runs import Errored, FinalStatus, Finished, refuse
from trouper.actors.tools import toolset
from trouper.actors.tools.executor import STOP_WAIT
from trouper.bus.address import Address
from trouper.bus.lanes import TASK
from trouper.bus.mail import Mail, Reply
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
        self._model_call: ModelCall | None = None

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
                problem = f"{self._agent.name!r} is an agent, which takes only tasks."
                yield from toolset.turn_away(self._address, mail, problem)
            elif turn and mail.kind == DECIDE:
                yield from self._calls.on_verdict(turn, Verdict.model_validate(mail.body), mail.id)
            elif turn:
                yield from self._on_answer(turn, toolset.Answer.model_validate(mail.body), now)
        except ValidationError as error:
            yield Refuse(mail, UsageError(f"This {mail.kind} message is not valid. {explain(error)}"))

    def _on_task(self, mail: Mail, now: float) -> Decisions:
        state, run_id = self.state, self._address.run_id(mail.id)
        is_repeat = run_id in state.claims.fingerprints
        fingerprint = "malformed"
        try:
            task = self._task_in(mail)
            fingerprint = task.fingerprint
            state.claims.check(run_id, fingerprint, task.user)
            task = task if is_repeat else self._agent.checked(task)
        except (UsageError, Conflict) as error:
            yield from [Refuse(mail, error)] if is_repeat else refuse(self._address, mail, error, fingerprint)
            return

        fields = vars(task) | {"run_id": run_id, "fingerprint": fingerprint, "reply_to": mail.reply_to}
        if not is_repeat:
            accepted = facts.RunQueued.model_validate(fields)
            yield accepted if state.turn or state.queue else self._started(accepted, now)
            return
        if state.claims.fingerprints[run_id] is None:
            yield facts.RunSkipped.model_validate(fields)
        if mail.reply_to and run_id in state.results:
            yield Reply(mail.reply_to, state.results[run_id].as_reply())
        elif mail.reply_to and mail.reply_to not in state.reply_to[run_id]:
            yield facts.RunJoined(run_id=run_id, reply_to=mail.reply_to)

    def _on_answer(self, turn: Turn, answer: toolset.Answer, now: float) -> Decisions:
        if answer.sender != turn.lister(answer.sender.name) or answer.outcome.error is None:
            yield from self._calls.on_answer(turn, answer)
        elif not turn.stopping:
            yield from self._stop(turn, "failed", f"remote() needs a toolset. {answer.outcome.error}", now)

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
        elif run_id not in self.state.results:
            # If the task has not come yet, it will find its run over.
            yield from self._end(run_id, "cancelled", accepted=run_id in self.state.queue)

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
            self._model_call = ModelCall(self._agent, turn, self._deps)
            yield Start(_effect_of(turn), partial(self._ask, turn, self._model_call))

    async def _ask(self, turn: Turn, call: ModelCall, notify: Callable[[], None]) -> Decisions:
        tools = [spec for spec, _ in self._calls.tools().values()]
        return self._on_reply(turn, call, await call.ask(self.state.messages.copy(), tools, notify))

    def _on_reply(self, turn: Turn, call: ModelCall, reply: facts.ModelReplied | ModelError) -> Decisions:
        if self._model_call is not call:  # The run was stopped in the meantime.
            return
        self._model_call = None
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
        if call := self._model_call:
            self._model_call = None
            yield Interrupt(_effect_of(turn))
            yield facts.ModelFailed(run_id=turn.id, error="The run was stopped.", kept=call.text)
        yield from self._calls.interrupt(turn)

    def _end(self, run_id: str, status: FinalStatus, **details: Any) -> Decisions:
        ended = (Errored if status == "failed" else Finished)(
            run_id=run_id, status=status, fingerprint=self.state.claims.fingerprints.get(run_id), **details
        )
        subjects = self.state.reply_to.get(run_id, [])
        yield ended
        for subject in subjects:
            yield Reply(subject, ended.result.as_reply())

    def recover(self) -> Decisions:
        if turn := self.state.turn:
            if turn.asking:
                yield facts.ModelFailed(run_id=turn.id, error="The worker was lost during the call.", crashed=True)
            yield from self._calls.recover(turn)

    def progress(self) -> Iterable[Fact]:
        return self._model_call.news() if self._model_call else ()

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


def _effect_of(turn: Turn) -> str:
    return f"model call {turn.steps + 1}.{turn.failures} of {turn.id}"
