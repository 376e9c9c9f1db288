"""A turn's model calls: which model is asked and with what, and what follows each answer and each failure."""

import random
import time
from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

from trouper.actors.agent import compacting, facts, prompting, spending, summarising
from trouper.actors.agent.consulting import VETO
from trouper.actors.agent.model_call import ModelCall, Outcome, Outgrown, replied
from trouper.actors.agent.scene import Scene
from trouper.actors.agent.turn import OUTGROWN, REJECTED, Turn
from trouper.actors.budgets.budget import scope_of
from trouper.actors.budgets.facts import Answer
from trouper.actors.kernel.behavior import Decision, Decisions, Fact, Interrupt, Report, Start
from trouper.actors.runs.facts import RunParked
from trouper.errors import (
    BadRequest,
    BudgetSpent,
    ContextOverflow,
    InvalidOutput,
    ModelError,
    UsageError,
    explain,
    trace,
)
from trouper.providers.base import LanguageModel, summed_up
from trouper.providers.messages import Reply, Usage
from trouper.providers.output import may_repair

_SHORTEST_PARK, _LONGEST_PARK = 2, 300


class Steps:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._agent = scene.agent
        self._end = scene.end
        self._call: ModelCall | None = None

    def _model(self, turn: Turn) -> LanguageModel:
        return (self._agent.history.model if turn.compacting else None) or self._agent.model_for(turn.start)

    def start(self, turn: Turn, now: float) -> Decisions:
        try:
            (model := self._model(turn)).check()
            cut, shown = compacting.proposed(self._scene, turn)
            if cut:
                yield cut
                return
            planned = prompting.planned(self._scene, turn, model, place := _place(turn, model), shown)
        except UsageError as error:
            yield from self._fail(turn, error=str(error))
            return
        member, allowance = model.members[place], spending.Allowance()
        if (budgets := (*self._agent.budgets, *turn.start.budgets)) or turn.reservation:
            terms = spending.accounts(budgets, turn, self._agent.name, member.name)
            sized = partial(prompting.sized, self._scene, planned.request)
            wish = spending.Wish(turn, place, member, terms, sized, self._scene.script)
            try:
                if (granted := (yield from spending.obtain(wish, now))) is None:
                    return
            except BudgetSpent as error:
                yield from self._on_error(turn, place, error, now)
                return
            allowance = granted
            yield from spending.begin(wish)
        yield facts.ModelCalled(
            run_id=turn.id, model=member.name, step=turn.steps + 1, summarises=bool(turn.compacting)
        )
        self._call = ModelCall(self._scene, turn, model, place, allowance, planned)
        yield Start(_effect_of(turn), partial(self._ask, turn, self._call))

    async def _ask(self, turn: Turn, call: ModelCall, report: Report) -> Decisions:
        return self._on_outcome(turn, call, await call.ask(partial(report, None)))

    def _on_outcome(self, turn: Turn, call: ModelCall, outcome: Outcome) -> Decisions:
        if self._call is not call:  # The run was stopped in the meantime.
            return
        self._call = None
        if turn.reservation:
            yield from spending.settle(turn, outcome.used)
        outcome.veto = (yield from call.errand.report(keeps=outcome.reply is not None)) or outcome.veto
        usage = outcome.used if isinstance(outcome.used, Usage) and outcome.used.requests else None
        failed = partial(facts.ModelFailed, run_id=turn.id, usage=usage)
        if outcome.retry is not None and turn.repairs < self._scene.limits.repairs and not turn.compacting:
            told = None if outcome.error else outcome.retry
            yield failed(error=outcome.retry, cause=REJECTED, fall_to=call.place, feedback=told)
        elif (refusal := outcome.veto or (None if outcome.error else outcome.retry)) is not None:
            yield failed(error=refusal, cause=VETO)
            yield from self._fail(turn, error=refusal, cause=VETO)
        elif isinstance(error := outcome.error, Outgrown):
            yield failed(error=str(error), cause=OUTGROWN, fall_to=call.place, growth=error.growth)
        elif error:
            yield from self._on_error(turn, call.place, error, time.time(), usage, call.sent)
        elif outcome.reply is None:
            problem = f"The reply outgrew the {outcome.cut_at:,} tokens reserved for it, so more is reserved."
            yield failed(error=problem, cause=OUTGROWN, fall_to=call.place, cut_at=outcome.cut_at)
        elif turn.compacting:
            yield summarising.outcome(turn, outcome.reply, call.planned.reached)
        else:
            yield replied(turn, outcome.reply, call.planned.shows_all)
            if not outcome.reply.tool_calls:
                yield from self._on_answer(turn, outcome.reply, outcome)

    def _on_answer(self, turn: Turn, reply: Reply, outcome: Outcome) -> Decisions:
        if reply.finish == "content_filter":
            yield from self._end(turn.id, "failed", error="The provider's filter stopped the reply.")
        elif (yield from self.steer(turn)):
            return
        elif outcome.problem is None:
            yield from self._end(turn.id, "completed", output=outcome.output, truncated=reply.finish == "length")
        elif may_repair(reply, turn.repairs, self._scene.limits.repairs):
            yield facts.OutputRejected(run_id=turn.id, error=outcome.problem)
        else:
            yield from self._end(turn.id, "failed", error=outcome.problem, cause=InvalidOutput.kind)

    def steer(self, turn: Turn) -> Generator[Decision, None, bool]:
        """True if other runs' input has joined the conversation."""
        state = self._scene.state
        due = (id for id, each in state.queue.items() if each.if_busy == "steer" and not each.not_before)
        steering = [id for id in due if id not in turn.steered_by and id not in state.paused]
        yield from (facts.Steered(run_id=turn.id, by=each) for each in steering)
        return bool(steering)

    def _fail(self, turn: Turn, **details: Any) -> Decisions:
        """A run goes on without its summary."""
        if turn.compacting:
            yield from spending.release(turn)
            yield facts.SummaryFailed(run_id=turn.id, error=details["error"])
        else:
            yield from self._end(turn.id, "failed", **details)

    def _on_error(
        self,
        turn: Turn,
        place: int,
        error: ModelError,
        now: float,
        usage: Usage | None = None,
        sent: prompting.Planned | None = None,
    ) -> Decisions:
        """First the other models, then quick retries, then parking while it may be an outage, then a dead letter."""
        model = self._model(turn)
        if turn.cut_at and isinstance(error, BadRequest):
            error.args = (f"{error} The reply outgrew {turn.cut_at:,} tokens, which may be all that the model gives.",)
        failed = partial(
            facts.ModelFailed,
            run_id=turn.id,
            error=explain(error),
            cause=error.kind,
            transient=error.transient,
            retry_after=error.retry_after,
            usage=usage,
        )
        if (later := model.pick(place + 1)) is not None:
            yield failed(fall_to=later)
            return
        if sent and ContextOverflow.kind in (error.kind, *(each.cause for each in turn.round)):
            if window := compacting.window_to_try(self._scene, turn, model, sent.request, sent.shows_all):
                yield failed(window=(model.name, window))
                return
            if isinstance(error, ContextOverflow) and not turn.compacting:
                error.args = (f"{error} {compacting.advice(self._agent.history)}",)
        overall = summed_up([*(each.as_error() for each in turn.round), error], model.passed_over())
        pause = model.pause_after(overall, turn.failures + 1)
        yield failed(retry_at=None if pause is None else now + pause)
        if pause is not None:
            return
        since = turn.parked.since if turn.parked and turn.failures > model.retries + 1 else now
        left, details = since + self._scene.limits.outage - now, {"error": explain(overall), "cause": overall.kind}
        if turn.compacting:
            yield from self._fail(turn, **details)
        elif overall.transient and left > (told := overall.retry_after or 0):
            yield parked(turn, explain(overall), since, now, at_least=told, at_most=left)
        elif isinstance(overall, BudgetSpent):  # It needs no looking into.
            yield from self._end(turn.id, "failed", **details)
        else:
            yield from self._end(turn.id, "failed", attempts=turn.failures, traceback=trace(error), **details)

    def on_answer(self, turn: Turn | None, hold: str, answer: Answer, now: float) -> Decisions:
        """From an account."""
        refusal = yield from spending.on_answer(turn, hold, answer)
        if not (refusal and turn and turn.reservation) or turn.stopping:
            return
        held, model = turn.reservation, self._model(turn)
        is_the_models = scope_of(answer.budget) == "model" and len(model.members) > 1
        hopes = [*(each.as_error() for each in turn.round), *model.passed_over()]
        if is_the_models and (model.pick(held.plan.place + 1) is not None or any(each.transient for each in hopes)):
            yield from spending.release(turn)
            yield from self._on_error(turn, held.plan.place, refusal, now)
        elif answer.says == "parked":
            until = now + _LONGEST_PARK if is_the_models else None  # It will not hear of room for the other models.
            yield RunParked(run_id=turn.id, reason=str(refusal), since=now, until=until, hold=hold)
        else:
            yield from self._fail(turn, error=str(refusal), cause=refusal.kind)

    def interrupt(self, turn: Turn) -> Decisions:
        if call := self._call:
            self._call = None
            yield Interrupt(_effect_of(turn))
            yield from spending.settle(turn, None)
            yield facts.ModelFailed(run_id=turn.id, error="The run was stopped.", kept=call.text)

    def recover(self, turn: Turn) -> Decisions:
        if turn.asking:
            yield from spending.settle(turn, None)
            yield facts.ModelFailed(run_id=turn.id, error="The worker was lost during the call.", crashed=True)

    def progress(self) -> Iterable[Fact]:
        return self._call.news() if self._call else ()


def _place(turn: Turn, model: LanguageModel) -> int:
    """Other code, with other models, may have got the run this far."""
    place = min(turn.reservation.plan.place if turn.reservation else turn.fall_to, len(model.members) - 1)
    return place if turn.reservation else model.pick(place) or place


def parked(
    turn: Turn, reason: str, since: float, now: float, at_least: float = 0, at_most: float = _LONGEST_PARK
) -> RunParked:
    """Each wait is as long as the trouble has lasted, so they double. Jitter keeps a queue from waking at once."""
    pause = min(max(now - since, _SHORTEST_PARK), _LONGEST_PARK) * random.uniform(0.75, 1)
    return RunParked(run_id=turn.id, reason=reason, since=since, until=now + max(min(pause, at_most), at_least))


def _effect_of(turn: Turn) -> str:
    return f"model call {turn.asked} of {turn.id}"
