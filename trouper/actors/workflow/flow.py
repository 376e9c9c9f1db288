"""A workflow's rules: tell its function of each outcome, and begin the steps that it then asks for."""

import traceback
from itertools import islice
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from trouper.actors.agent.approvals import DECIDE, Verdict
from trouper.actors.agent.facts import ApprovalExpired, ApprovalGiven
from trouper.actors.kernel.behavior import Decisions, Interrupt, Refuse
from trouper.actors.runs.facts import RunParked, RunResumed
from trouper.actors.runs.result import Result, RunFailed
from trouper.actors.runs.runner import ENDED, Runner
from trouper.actors.runs.task import CANCEL, PAUSE, RESUME, Task, order
from trouper.actors.tools.toolset import turn_away
from trouper.actors.workflow.context import WorkflowContext
from trouper.actors.workflow.facts import Signalled, StepEnded, StepStatus
from trouper.actors.workflow.play import Differs, Ending, Play, Request
from trouper.actors.workflow.state import Turn, WorkflowState
from trouper.actors.workflow.steps import effect_of
from trouper.bus.address import Address
from trouper.bus.mail import Mail
from trouper.errors import UsageError, explain
from trouper.values import completed, plain

if TYPE_CHECKING:
    from trouper.actors.workflow.spec import Workflow

SIGNAL = "signal"
_MOST_UNREAD = 10_000
_PARK_SECONDS = 60
_ADVICE = "Deploy code that fits it, or cancel it. Time, chance and I/O belong in steps."


class Signal(BaseModel, frozen=True):
    run_id: str
    name: str
    value: Any = None


class Flow(Runner[Turn]):
    stop_wait = 10

    def __init__(self, workflow: "Workflow", address: Address, deps: object) -> None:
        self.state = WorkflowState()
        super().__init__(address, self.state, None, None)
        self._workflow = workflow
        self._deps = deps
        self._playing: tuple[Turn, Play] | None = None  # It follows from the facts, and so is no state of its own.

    def _checked(self, task: Task) -> Task:
        return self._workflow.checked(task)

    def _play(self, turn: Turn) -> Play:
        """Raises `Differs`."""
        if self._playing is None or self._playing[0] is not turn:
            play = Play(lambda play: self._workflow.begin(WorkflowContext(play, turn, self._deps), turn.input))
            self._playing = turn, play
        self._playing[1].catch_up(turn.log)
        return self._playing[1]

    def _proceed(self, turn: Turn, now: float) -> Decisions:
        try:
            play = self._play(turn)
        except Differs as differs:
            since = turn.parked.since if turn.parked else now
            yield RunParked(run_id=turn.id, reason=f"{differs} {_ADVICE}", since=since, until=now + _PARK_SECONDS)
            return
        if turn.parked:
            yield RunResumed(run_id=turn.id)
        elif play.ending:
            yield from self._finish(turn, play.ending)
        elif due := [*play.others.values(), *self._calls_due(turn, play)]:
            if (len(turn.log) + len(turn.open)) // 2 + len(due) > self._workflow.steps:
                reason = f"The run reached its limit of {self._workflow.steps:,} steps. Raise @workflow(steps=...)."
                yield from self._stop(turn, "failed", reason, now)
                return
            for request in due:
                yield from request.begin(request, now)
        else:
            yield from self._end_a_wait(turn, play, now)

    def _calls_due(self, turn: Turn, play: Play) -> list[Request]:
        return [*islice(play.calls.values(), max(self._workflow.parallel - len(turn.calls), 0))]

    def _end_a_wait(self, turn: Turn, play: Play, now: float) -> Decisions:
        unread = self.state.signals(turn.id).unread
        if name := next((each for each in turn.listeners if unread.get(each)), None):
            yield _heard(turn, play.request(turn.listeners[name][0]), unread[name][0])
            return
        for _, id in sorted((until, id) for id, until in turn.timers.items() if until <= now):
            if asked := turn.questions.get(id):
                yield ApprovalExpired(run_id=turn.id, id=id, tool=asked.tool, request_id=asked.request_id)
            yield StepEnded(run_id=turn.id, id=id, status="completed" if turn.open[id].kind == "sleep" else "expired")

    def _finish(self, turn: Turn, ending: Ending) -> Decisions:
        if (error := ending.error) is None:
            return self._end(turn.id, "completed", output=ending.value)
        cause = error.result.cause if isinstance(error, RunFailed) else None
        trace = plain("".join(traceback.format_exception(error)), "The traceback")
        return self._end(turn.id, "failed", error=explain(error), cause=cause, attempts=1, traceback=trace)

    def _on_mail(self, mail: Mail, now: float) -> Decisions:
        turn = self.state.turn
        if mail.kind == SIGNAL:
            yield from self._on_signal(mail, Signal.model_validate(mail.body))
        elif mail.kind not in (ENDED, DECIDE):
            yield from turn_away(self._address, mail, f"{self._address.name!r} is a workflow, which takes only tasks.")
        elif turn and mail.kind == DECIDE:
            yield from self._on_verdict(turn, Verdict.model_validate(mail.body), mail.id)
        elif turn and (id := turn.children.get((result := Result.model_validate(mail.body)).run_id)):
            status: StepStatus = "completed" if result.status == "completed" else "failed"
            told = result.model_dump(exclude={"usage"}, exclude_defaults=True)
            yield StepEnded(run_id=turn.id, id=id, status=status, value=told, usage=result.usage)

    def _on_signal(self, mail: Mail, signal: Signal) -> Decisions:
        if mail.id in (signals := self.state.signals(signal.run_id)).seen:
            return
        if signal.run_id in self.state.results:
            yield Refuse(mail, UsageError(f"The run {signal.run_id} had ended when the signal {signal.name} came."))
        elif len(signals) >= _MOST_UNREAD:
            yield Refuse(
                mail, UsageError(f"The run {signal.run_id} has {_MOST_UNREAD:,} signals that it has not read.")
            )
        else:
            yield Signalled(run_id=signal.run_id, signal_id=mail.id, name=signal.name, value=signal.value)

    def _on_verdict(self, turn: Turn, verdict: Verdict, decision_id: str) -> Decisions:
        if asked := next((each for each in turn.questions.values() if each.request_id == verdict.request_id), None):
            yield ApprovalGiven(run_id=turn.id, id=asked.id, tool=asked.tool, decision_id=decision_id, **vars(verdict))
            yield StepEnded(run_id=turn.id, id=asked.id, value=verdict.model_dump(exclude={"request_id"}))

    def _on_order(self, kind: str, run_id: str, now: float) -> Decisions:
        yield from super()._on_order(kind, run_id, now)
        if kind in (PAUSE, RESUME) and (turn := self.state.turn) and turn.id == run_id:
            yield from (order(kind, each) for each in turn.children)

    def _is_busy(self, turn: Turn) -> bool:
        return bool(turn.calls or turn.children)

    def _interrupt(self, turn: Turn) -> Decisions:
        yield from (Interrupt(effect_of(turn, each)) for each in turn.calls)
        yield from (order(CANCEL, each) for each in turn.children)

    def _give_up(self, turn: Turn) -> Decisions:
        return iter([StepEnded(run_id=turn.id, id=each, status="lost") for each in turn.open])

    def _next_try(self, turn: Turn, now: float) -> float:
        return min((each for each in turn.timers.values() if each > now), default=0)

    def recover(self) -> Decisions:
        if turn := self.state.turn:
            yield from [StepEnded(run_id=turn.id, id=each, status="lost") for each in sorted(turn.calls)]

    def risk(self) -> int | None:
        if (turn := self.state.turn) is None or turn.stopping:
            return None
        try:
            return max((each.crashes for each in self._calls_due(turn, self._play(turn))), default=None)
        except Differs:
            return None


def _heard(turn: Turn, request: Request, value: object) -> StepEnded:
    try:
        return StepEnded(run_id=turn.id, id=request.id, value=completed(request.type, value, "The signal"))
    except Exception as error:  # noqa: BLE001 - Validators are the user's code.
        problem = f"The signal does not fit its type. {explain(error)}"
        return StepEnded(run_id=turn.id, id=request.id, status="failed", error=problem)
