"""The agent's one loop: each run of a session alternates model and tools."""

import random
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from trouper.actors.agent import facts
from trouper.actors.agent.calls import DECIDE, Calls, Verdict
from trouper.actors.agent.model_call import ModelCall
from trouper.actors.agent.state import MODEL, Phase, SessionState, Turn
from trouper.actors.kernel.behavior import Decisions, Fact, Interrupt, Report, Start
from trouper.actors.kernel.quarantine import POISON
from trouper.actors.runs.facts import RunParked
from trouper.actors.runs.runner import Runner
from trouper.actors.runs.task import Task
from trouper.actors.tools import toolset
from trouper.actors.tools.executor import STOP_WAIT
from trouper.bus.address import Address
from trouper.bus.mail import Mail
from trouper.errors import ModelError, explain, trace

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec, Limits

_SHORTEST_PARK, _LONGEST_PARK = 2, 300


class Session(Runner[Turn]):
    stop_wait = 3 * STOP_WAIT

    def __init__(self, agent: "AgentSpec", limits: "Limits", address: Address, deps: object) -> None:
        self.state = SessionState(limits.result_chars)
        super().__init__(address, self.state, limits.seconds, limits.concurrency)
        self._agent = agent
        self._limits = limits
        self._deps = deps
        self._calls = Calls(agent, self.state, address, deps)
        self._model_call: ModelCall | None = None
        self._fitting: Turn | None = None

    def _checked(self, task: Task) -> Task:
        return self._agent.checked(task)

    def _on_mail(self, mail: Mail, now: float) -> Decisions:
        turn = self.state.turn
        if mail.kind not in (DECIDE, toolset.ANSWER, toolset.PROGRESS):
            problem = f"{self._agent.name!r} is an agent, which takes only tasks."
            yield from toolset.turn_away(self._address, mail, problem)
        elif turn and mail.kind == DECIDE:
            yield from self._calls.on_verdict(turn, Verdict.model_validate(mail.body), mail.id)
        elif turn and mail.kind == toolset.PROGRESS:
            yield from self._calls.on_progress(turn, mail.id, mail.body)
        elif turn:
            yield from self._on_answer(turn, toolset.Answer.model_validate(mail.body), now)

    def _on_answer(self, turn: Turn, answer: toolset.Answer, now: float) -> Decisions:
        if answer.sender != turn.lister(answer.sender.name) or answer.outcome.error is None:
            yield from self._calls.on_answer(turn, answer)
        elif not turn.stopping:
            yield from self._stop(turn, "failed", f"remote() needs a toolset. {answer.outcome.error}", now)

    def advance(self, now: float) -> Decisions:
        turn = self.state.turn
        if turn and turn.final and not (turn.calls or turn.stopping):
            return self._end(turn.id, "completed", output=turn.final.result)
        if turn and not turn.stopping and (culprit := _culprit(turn)) is not None:
            what = f"the tool {culprit}" if culprit else "a model call or the instructions"
            reason = f"The run's process died {POISON} times in a row during {what}, so the run is given up."
            return self._stop(turn, "failed", reason, now, POISON)
        return super().advance(now)

    def _proceed(self, turn: Turn, now: float) -> Decisions:
        if misfit := self._misfit(turn):
            yield _parked(turn, misfit, turn.parked.since if turn.parked else now, now)
        elif turn.calls:
            yield from self._calls.start_due(turn)
        elif turn.asking or now < turn.retry_at:
            return
        elif not all(map(turn.listed.get, self._agent.remotes)):
            yield from self._calls.ask_for_lists(turn)
        elif turn.steps >= (steps := self._limits.steps):
            problem = f"The run reached its limit of {steps} steps. Raise Limits(steps=...)."
            yield from self._end(turn.id, "failed", error=problem)
        elif clash := self._calls.name_clash():
            yield from self._end(turn.id, "failed", error=clash)
        else:
            yield facts.ModelCalled(run_id=turn.id, model=self._agent.model.name, step=turn.steps + 1)
            self._model_call = ModelCall(self._agent, turn, self._deps)
            yield Start(_effect_of(turn), partial(self._ask, turn, self._model_call))

    def _misfit(self, turn: Turn) -> str | None:
        """Other code may have accepted the run."""
        misfit = None if self._fitting is turn else self._agent.misfit(turn.start)
        self._fitting = None if misfit else turn
        return misfit

    async def _ask(self, turn: Turn, call: ModelCall, report: Report) -> Decisions:
        tools = [spec for spec, _ in self._calls.tools().values()]
        reply = await call.ask(self.state.messages.copy(), tools, partial(report, None))
        return self._on_reply(turn, call, reply)

    def _on_reply(self, turn: Turn, call: ModelCall, reply: facts.ModelReplied | ModelError) -> Decisions:
        if self._model_call is not call:  # The run was stopped in the meantime.
            return
        self._model_call = None
        if isinstance(reply, ModelError):
            yield from self._on_error(turn, reply, time.time())
            return
        yield reply
        if reply.tool_calls:
            return
        if reply.finish == "content_filter":
            yield from self._end(turn.id, "failed", error="The provider's filter stopped the reply.")
        else:
            yield from self._end(turn.id, "completed", output=reply.text, truncated=reply.finish == "length")

    def _on_error(self, turn: Turn, error: ModelError, now: float) -> Decisions:
        """First the model's own quick retries, then parking for as long as it may be an outage, then a dead letter."""
        pause = self._agent.model.pause_after(error, turn.failures + 1)
        yield facts.ModelFailed(run_id=turn.id, error=explain(error), retry_at=None if pause is None else now + pause)
        if pause is not None:
            return
        since = turn.parked.since if turn.parked and turn.failures > self._agent.model.retries + 1 else now
        left = since + self._limits.outage - now
        if error.transient and left > (told := error.retry_after or 0):
            yield _parked(turn, explain(error), since, now, at_least=told, at_most=left)
        else:
            yield from self._end(
                turn.id, "failed", error=explain(error), attempts=turn.failures, traceback=trace(error)
            )

    def _is_busy(self, turn: Turn) -> bool:
        return turn.asking or bool(turn.calls_in(Phase.RUNNING))

    def _is_idle(self, turn: Turn) -> bool:
        return turn.only_asks()

    def _interrupt(self, turn: Turn) -> Decisions:
        if call := self._model_call:
            self._model_call = None
            yield Interrupt(_effect_of(turn))
            yield facts.ModelFailed(run_id=turn.id, error="The run was stopped.", kept=call.text)
        yield from self._calls.interrupt(turn)

    def _give_up(self, turn: Turn) -> Decisions:
        return self._calls.give_up(turn)

    def _next_try(self, turn: Turn, now: float) -> float:
        return turn.retry_at

    def risk(self) -> int | None:
        turn = self.state.turn
        if turn is None or turn.stopping or _culprit(turn) is not None:
            return None
        if not turn.crashes:
            return 0
        return self._calls.risk(turn) if turn.calls else turn.crashes.get(MODEL, 0)

    def recover(self) -> Decisions:
        if turn := self.state.turn:
            if turn.asking:
                yield facts.ModelFailed(run_id=turn.id, error="The worker was lost during the call.", crashed=True)
            yield from self._calls.recover(turn)

    def progress(self) -> Iterable[Fact]:
        return self._model_call.news() if self._model_call else ()


def _culprit(turn: Turn) -> str | None:
    return next((name for name, count in turn.crashes.items() if count >= POISON), None) if turn.crashes else None


def _parked(
    turn: Turn, reason: str, since: float, now: float, at_least: float = 0, at_most: float = _LONGEST_PARK
) -> RunParked:
    """Each wait is as long as the trouble has lasted, so they double. Jitter keeps a queue from waking at once."""
    pause = min(max(now - since, _SHORTEST_PARK), _LONGEST_PARK) * random.uniform(0.75, 1)
    return RunParked(run_id=turn.id, reason=reason, since=since, until=now + max(min(pause, at_most), at_least))


def _effect_of(turn: Turn) -> str:
    return f"model call {turn.steps + 1}.{turn.failures} of {turn.id}"
