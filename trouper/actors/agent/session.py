"""The agent's one loop: each run of a session alternates model and tools."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from trouper.actors.agent import spending
from trouper.actors.agent.calls import DECIDE, Calls, Verdict
from trouper.actors.agent.state import MODEL, Phase, SessionState, Turn
from trouper.actors.agent.steps import Steps, parked
from trouper.actors.budgets.facts import ANSWER, Answer
from trouper.actors.kernel.behavior import Decisions, Fact
from trouper.actors.kernel.quarantine import POISON
from trouper.actors.runs.result import FinalStatus
from trouper.actors.runs.runner import Runner
from trouper.actors.runs.task import RESUME, Task
from trouper.actors.tools import toolset
from trouper.actors.tools.executor import STOP_WAIT
from trouper.bus.address import Address
from trouper.bus.mail import Mail
from trouper.errors import InvalidOutput

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec, Limits


class Session(Runner[Turn]):
    stop_wait = 3 * STOP_WAIT

    def __init__(
        self, agent: "AgentSpec", limits: "Limits", address: Address, deps: object, script: str | None = None
    ) -> None:
        self.state = SessionState(limits.result_chars)
        super().__init__(address, self.state, limits.seconds, limits.concurrency)
        self._agent = agent
        self._limits = limits
        self._calls = Calls(agent, self.state, address, deps)
        self.steps = Steps(agent, limits, self.state, self._calls, deps, self._end, script)
        self._fitting: Turn | None = None

    def _checked(self, task: Task) -> Task:
        return self._agent.checked(task)

    def _on_mail(self, mail: Mail, now: float) -> Decisions:
        turn = self.state.turn
        if mail.kind == ANSWER:
            yield from self.steps.on_answer(turn, mail.id, Answer.model_validate(mail.body), now)
        elif mail.kind not in (DECIDE, toolset.ANSWER, toolset.PROGRESS):
            problem = f"{self._agent.name!r} is an agent, which takes only tasks."
            yield from toolset.turn_away(self._address, mail, problem)
        elif turn and mail.kind == DECIDE:
            yield from self._calls.on_verdict(turn, Verdict.model_validate(mail.body), mail.id)
        elif turn and mail.kind == toolset.PROGRESS:
            yield from self._calls.on_progress(turn, mail.id, mail.body)
        elif turn:
            yield from self._on_answer(turn, toolset.Answer.model_validate(mail.body), now)

    def _on_order(self, kind: str, run_id: str, now: float) -> Decisions:
        turn = self.state.turn
        if kind == RESUME and turn and turn.id == run_id and turn.reservation and turn.reservation.awaited:
            yield from spending.release(turn)  # It asks again, on this code's terms.
        yield from super()._on_order(kind, run_id, now)

    def _on_answer(self, turn: Turn, answer: toolset.Answer, now: float) -> Decisions:
        if answer.sender != turn.lister(answer.sender.name) or answer.outcome.error is None:
            yield from self._calls.on_answer(turn, answer)
        elif not turn.stopping:
            yield from self._stop(turn, "failed", f"remote() needs a toolset. {answer.outcome.error}", now)

    def advance(self, now: float) -> Decisions:
        turn = self.state.turn
        if turn and turn.final and not (turn.calls or turn.stopping):
            return self._end_with(turn, turn.final.result)
        if turn and turn.reservation and not turn.asking and turn.id in self.state.paused:
            return spending.release(turn)
        if turn and not turn.stopping and (culprit := _culprit(turn)) is not None:
            what = f"the tool {culprit}" if culprit else "a model call or the instructions"
            reason = f"The run's process died {POISON} times in a row during {what}, so the run is given up."
            return self._stop(turn, "failed", reason, now, POISON)
        return super().advance(now)

    def _end_with(self, turn: Turn, result: object) -> Decisions:
        try:
            if not (output := self.steps.output(turn)).is_plain:
                output.typed(result)
        except InvalidOutput as error:
            return self._end(turn.id, "failed", error=f"A final tool has ended the run. {error}", cause=error.kind)
        return self._end(turn.id, "completed", output=result)

    def _proceed(self, turn: Turn, now: float) -> Decisions:
        if misfit := self._misfit(turn):
            yield parked(turn, misfit, turn.parked.since if turn.parked else now, now)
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
            yield from self.steps.start(turn, now)

    def _misfit(self, turn: Turn) -> str | None:
        """Other code may have accepted the run."""
        misfit = None if self._fitting is turn else self._agent.misfit(turn.start)
        self._fitting = None if misfit else turn
        return misfit

    def _end(self, run_id: str, status: FinalStatus, **details: Any) -> Decisions:
        if (turn := self.state.turn) and turn.id == run_id and turn.reservation:
            yield from spending.release(turn)
        yield from super()._end(run_id, status, **details)

    def _is_busy(self, turn: Turn) -> bool:
        return turn.asking or bool(turn.calls_in(Phase.RUNNING))

    def _is_idle(self, turn: Turn) -> bool:
        return turn.only_asks() or bool(turn.reservation and turn.reservation.is_queued and not turn.parked)

    def _interrupt(self, turn: Turn) -> Decisions:
        yield from self.steps.interrupt(turn)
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
            yield from self.steps.recover(turn)
            yield from self._calls.recover(turn)

    def progress(self) -> Iterable[Fact]:
        return self.steps.progress()


def _culprit(turn: Turn) -> str | None:
    return next((name for name, count in turn.crashes.items() if count >= POISON), None) if turn.crashes else None
