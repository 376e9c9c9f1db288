"""The agent's one loop: each run of a session alternates model and tools."""

import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from trouper.actors.agent import admission, approvals, edits, snapshots, spending
from trouper.actors.agent.approvals import DECIDE, Verdict
from trouper.actors.agent.calls import Calls
from trouper.actors.agent.consulting import VETO, Consulting
from trouper.actors.agent.scene import Scene
from trouper.actors.agent.state import SessionState
from trouper.actors.agent.steps import Steps, parked
from trouper.actors.agent.turn import HOOKS, MODEL, Phase, Turn
from trouper.actors.budgets.facts import ANSWER, Answer
from trouper.actors.kernel.behavior import Decisions, Fact, Refuse
from trouper.actors.kernel.quarantine import POISON
from trouper.actors.runs.result import FinalStatus
from trouper.actors.runs.runner import Runner, task_in
from trouper.actors.runs.task import RESUME, Origin, Task
from trouper.actors.tools import toolset
from trouper.actors.tools.executor import STOP_WAIT
from trouper.actors.tools.notebook import STATE
from trouper.bus.address import Address
from trouper.bus.journal import Record
from trouper.bus.lanes import TASK
from trouper.bus.mail import Mail
from trouper.errors import UsageError, explain
from trouper.values import typed

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec, Limits

_CULPRITS = {MODEL: "a model call, its hooks or the instructions", HOOKS: "a hook"}


class Session(Runner[Turn]):
    stop_wait = 3 * STOP_WAIT

    def __init__(
        self, agent: "AgentSpec", limits: "Limits", address: Address, deps: object, script: str | None = None
    ) -> None:
        self.state = SessionState(limits.result_chars)
        super().__init__(address, self.state, limits.seconds, limits.concurrency)
        self.scene = Scene(agent, limits, self.state, address, deps, script, self._end)
        self._agent = agent
        self._calls = Calls(self.scene)
        self._steps = Steps(self.scene)
        self._consulting = Consulting(self.scene)
        self._fitting: Turn | None = None

    def snapshot(self) -> dict[str, Any] | None:
        return snapshots.take(self.state) if self._address.session is not None else None

    def fits(self, snapshot: dict[str, Any]) -> bool:
        return snapshots.fits(self.state, snapshot)

    def restore(self, snapshot: dict[str, Any]) -> None:
        snapshots.restore(self.state, snapshot)

    def screen(self, mail: Mail) -> Awaitable[Decisions] | None:
        if not self._agent.kit.hooks:
            return None
        with suppress(UsageError, ValidationError):  # `receive` refuses it.
            if mail.kind == toolset.ANSWER and self.state.turn:
                return self._calls.review_answer(self.state.turn, toolset.Answer.model_validate(mail.body))
            if mail.kind == TASK and admission.has_hooks(self.scene, task := task_in(mail)):
                run_id = self._address.run_id(mail.id)
                is_repeat = self.state.claims.fingerprints.get(run_id) == task.fingerprint
                return None if is_repeat else self._admit(mail, run_id, task)
        return None

    async def _admit(self, mail: Mail, run_id: str, task: Task) -> Decisions:
        return self._on_admission(mail, run_id, await admission.admit(self.scene, run_id, task))

    def _on_admission(self, mail: Mail, run_id: str, admitted: admission.Admission) -> Decisions:
        claims, ruling = self.state.claims, admitted.ruling
        is_new = run_id not in claims.fingerprints
        yield from self._on_task(mail, time.time(), admitted.task, is_over=ruling.action is not None)
        if not (is_new and run_id in self.state.reply_to):  # It was refused, and may be another user's.
            return
        if refusal := (yield from admitted.report()):
            yield from self._end(run_id, "failed", error=refusal, cause=VETO)
        elif ruling.action == "answer":
            yield from self._end(run_id, "completed", output=ruling.value)

    def on_commit(self, when: str, records: list[Record]) -> Awaitable[object] | None:
        if not (self._agent.kit.hooks and self.scene.hooks(point := f"checkpoint.{when}")):
            return None
        if not (run_id := next((each.run_id for each in reversed(records) if each.run_id), None)):
            return None
        origin = self.state.turn.start if self.state.turn and self.state.turn.id == run_id else Origin()
        return self.scene.errand(run_id, origin).consult(point, [each._asdict() for each in records])

    def _checked(self, task: Task) -> Task:
        return self._agent.checked(task)

    def _on_mail(self, mail: Mail, now: float) -> Decisions:
        turn = self.state.turn
        if mail.kind == ANSWER:
            yield from self._steps.on_answer(turn, mail.id, Answer.model_validate(mail.body), now)
        elif mail.kind == edits.EDIT:
            yield from self._on_edit(mail, edits.Edit.model_validate(mail.body))
        elif mail.kind not in (DECIDE, toolset.ANSWER, toolset.PROGRESS):
            problem = f"{self._agent.name!r} is an agent, which takes only tasks."
            yield from toolset.turn_away(self._address, mail, problem)
        elif turn and mail.kind == DECIDE:
            yield from approvals.on_verdict(turn, Verdict.model_validate(mail.body), mail.id)
        elif turn and mail.kind == toolset.PROGRESS:
            yield from self._calls.on_progress(turn, mail.id, mail.body)
        elif turn:
            yield from self._on_answer(turn, toolset.Answer.model_validate(mail.body), now)

    def _on_edit(self, mail: Mail, edit: edits.Edit) -> Decisions:
        try:
            if edit.page == STATE:
                typed(self._agent.types.state or Any, edit.value)
        except Exception as error:  # noqa: BLE001 - Validators are the user's code.
            yield Refuse(mail, UsageError(f"The state does not fit its type, so it was not set. {explain(error)}"))
        else:
            yield from edit.facts(self.state.pages)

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
        if (turn := self.state.turn) is None:
            return super().advance(now)
        if turn.ending:  # Only a crash leaves it so, with no hooks in flight.
            if turn.consulting:
                return iter(())
            if turn.crashes.get(HOOKS, 0) >= POISON and turn.ending["status"] == "completed":  # No guard has passed it.
                return self._end(turn.id, "failed", error=_given_up(HOOKS), attempts=POISON)
            return self._end(turn.id, **turn.ending)
        if turn.final and not (turn.calls or turn.stopping or turn.consulting):
            return self.scene.complete(turn, turn.final.result, "A final tool")
        if turn.reservation and not turn.asking and turn.id in self.state.paused:
            return spending.release(turn)
        if turn.calls and 0 < approvals.next_expiry(turn) <= now:
            return approvals.expire(turn, now)
        if not turn.stopping and (culprit := _culprit(turn)) is not None:
            return self._stop(turn, "failed", _given_up(culprit), now, POISON)
        return super().advance(now)

    def _proceed(self, turn: Turn, now: float) -> Decisions:
        is_hooked = bool(self._agent.kit.hooks)
        if misfit := self._misfit(turn):
            yield parked(turn, misfit, turn.parked.since if turn.parked else now, now)
        elif turn.consulting:
            return
        elif turn.calls:
            yield from self._calls.start_due(turn, now)
        elif turn.asking or now < turn.retry_at:
            return
        elif not all(map(turn.listed.get, self._agent.kit.remotes)):
            yield from self._calls.ask_for_lists(turn)
        elif is_hooked and (yield from self._consulting.around_step(turn, before=False)):
            return
        elif turn.steps >= (steps := self.scene.limits.steps):
            problem = f"The run reached its limit of {steps} steps. Raise Limits(steps=...)."
            yield from self._end(turn.id, "failed", error=problem)
        elif clash := self._calls.name_clash():
            yield from self._end(turn.id, "failed", error=clash)
        elif self.state.queue and (yield from self._steps.steer(turn)):
            return
        elif not (is_hooked and (yield from self._consulting.around_step(turn, before=True))):
            yield from self._steps.start(turn, now)

    def _misfit(self, turn: Turn) -> str | None:
        """Other code may have accepted the run."""
        misfit = None if self._fitting is turn else self._agent.misfit(turn.start)
        self._fitting = None if misfit else turn
        return misfit

    def _end(self, run_id: str, status: FinalStatus, **details: Any) -> Decisions:
        turn = self.state.turn if self.state.turn and self.state.turn.id == run_id else None
        if turn and turn.reservation:
            yield from spending.release(turn)
        if (
            turn
            and self._agent.kit.hooks
            and (yield from self._consulting.before_ending(turn, {"status": status, **details}))
        ):
            return
        yield from super()._end(run_id, status, **details)
        shared = {name: value for name, value in details.items() if name not in ("attempts", "traceback")}
        for steering in turn.steered_by if turn else ():
            if steering in self.state.queue:
                yield from super()._end(steering, status, **shared)

    def _is_busy(self, turn: Turn) -> bool:
        return turn.asking or bool(turn.consulting or turn.calls_in(Phase.RUNNING))

    def _is_idle(self, turn: Turn) -> bool:
        return turn.only_asks() or bool(turn.reservation and turn.reservation.is_queued and not turn.parked)

    def _interrupt(self, turn: Turn) -> Decisions:
        yield from self._consulting.interrupt(turn)
        yield from self._steps.interrupt(turn)
        yield from self._calls.interrupt(turn)

    def _give_up(self, turn: Turn) -> Decisions:
        return self._calls.give_up(turn)

    def _next_try(self, turn: Turn, now: float) -> float:
        return approvals.next_expiry(turn) if turn.calls else turn.retry_at

    def risk(self) -> int | None:
        turn = self.state.turn
        if turn is None or turn.stopping or _culprit(turn) is not None:
            return None
        if not turn.crashes:
            return 0
        return turn.crashes.get(HOOKS) or (self._calls.risk(turn) if turn.calls else turn.crashes.get(MODEL, 0))

    def recover(self) -> Decisions:
        if turn := self.state.turn:
            yield from self._consulting.recover(turn)
            yield from self._steps.recover(turn)
            yield from self._calls.recover(turn)

    def progress(self) -> Iterable[Fact]:
        return self._steps.progress()


def _given_up(culprit: str) -> str:
    what = _CULPRITS.get(culprit, f"the tool {culprit}")
    return f"The run's process died {POISON} times in a row during {what}, so the run is given up."


def _culprit(turn: Turn) -> str | None:
    return next((name for name, count in turn.crashes.items() if count >= POISON), None) if turn.crashes else None
