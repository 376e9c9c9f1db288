"""A turn's model calls: which model is asked and with what, and what follows each answer and each failure."""

import random
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from trouper.actors.agent import facts, spending
from trouper.actors.agent.calls import Calls
from trouper.actors.agent.model_call import Answered, ModelCall, Outgrown, replied
from trouper.actors.agent.state import OUTGROWN, SessionState, Turn
from trouper.actors.budgets.budget import scope_of
from trouper.actors.budgets.facts import Answer
from trouper.actors.kernel.behavior import Decisions, Fact, Interrupt, Report, Start
from trouper.actors.runs.facts import RunParked
from trouper.errors import BadRequest, BudgetSpent, InvalidOutput, ModelError, UsageError, explain, trace
from trouper.providers.base import LanguageModel, summed_up
from trouper.providers.messages import Request
from trouper.providers.options import Options
from trouper.providers.output import Output, may_repair

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec, Limits

_SHORTEST_PARK, _LONGEST_PARK = 2, 300
_USUAL_GROWTH = 500  # Tokens, for instructions that are made only when the call is.
_UNSET, _UNFORCED = Options(), Options(tool_choice="auto")


class Steps:
    def __init__(
        self,
        agent: "AgentSpec",
        limits: "Limits",
        state: SessionState,
        calls: Calls,
        deps: object,
        end: Callable[..., Decisions],
        script: str | None,
    ) -> None:
        self.expected: dict[str, Output] = {}
        """The types of a script's run, which its task can carry only as a schema."""
        self._agent = agent
        self._limits = limits
        self._state = state
        self._calls = calls
        self._deps = deps
        self._end = end
        self._script = script
        self._call: ModelCall | None = None

    def output(self, turn: Turn) -> Output:
        return self.expected.get(turn.id) or self._agent.output_for(turn.start)

    def start(self, turn: Turn, now: float) -> Decisions:
        try:
            model = self._agent.model_for(turn.start)
            model.check()
        except UsageError as error:
            yield from self._end(turn.id, "failed", error=str(error))
            return
        place = _place(turn, model)
        member, allowance = model.members[place], spending.Allowance()
        if (budgets := (*self._agent.budgets, *turn.start.budgets)) or turn.reservation:
            terms = spending.accounts(budgets, turn, self._agent.name, member.name)
            wish = spending.Wish(turn, place, member, terms, partial(self._sized, turn, member), self._script)
            try:
                if (granted := (yield from spending.obtain(wish, now))) is None:
                    return
            except BudgetSpent as error:
                yield from self._on_error(turn, place, error, now)
                return
            allowance = granted
            yield from spending.begin(wish)
        yield facts.ModelCalled(run_id=turn.id, model=member.name, step=turn.steps + 1)
        self._call = ModelCall(self._agent, turn, self._deps, model, place, allowance)
        yield Start(_effect_of(turn), partial(self._ask, turn, self._call, member))

    def _request(self, turn: Turn, model: LanguageModel) -> Request:
        tools = [spec for spec, _ in self._calls.tools().values()]
        options, instructions = turn.start.model_options or _UNSET, self._agent.instructions
        # A forced call would be forced again after its result, and the run could never answer.
        own = model.options.under(options)
        may_end_so = own.forces_a_call and any(
            each.final and own.tool_choice in ("required", each.name) for each in tools
        )
        if own.forces_a_call and turn.last_calls and not may_end_so:
            options = options.under(_UNFORCED)
        text = instructions if isinstance(instructions, str) else ""
        return Request(self._state.messages.copy(), tools, text, options, self.output(turn).wanted)

    def _sized(self, turn: Turn, model: LanguageModel) -> tuple[Request, int]:
        guess = 0 if isinstance(self._agent.instructions, str) else _USUAL_GROWTH
        return self._request(turn, model), self._state.growth or guess

    async def _ask(self, turn: Turn, call: ModelCall, model: LanguageModel, report: Report) -> Decisions:
        outcome = await call.ask(self._request(turn, model), self.output(turn), partial(report, None))
        return self._on_outcome(turn, call, outcome)

    def _on_outcome(self, turn: Turn, call: ModelCall, outcome: Answered | ModelError) -> Decisions:
        if self._call is not call:  # The run was stopped in the meantime.
            return
        self._call = None
        if turn.reservation:
            yield from spending.settle(turn, outcome if isinstance(outcome, ModelError) else outcome.reply.usage)
        if isinstance(outcome, Outgrown):
            yield facts.ModelFailed(
                run_id=turn.id, error=str(outcome), cause=OUTGROWN, fall_to=call.place, growth=outcome.growth
            )
        elif isinstance(outcome, ModelError):
            yield from self._on_error(turn, call.place, outcome, time.time())
        elif outcome.cut_at:
            yield facts.ModelFailed(
                run_id=turn.id,
                error=f"The reply outgrew the {outcome.cut_at:,} tokens reserved for it, so more is reserved.",
                cause=OUTGROWN,
                fall_to=call.place,
                usage=outcome.reply.usage,
                cut_at=outcome.cut_at,
            )
        else:
            yield replied(turn, outcome.reply)
            if not outcome.reply.tool_calls:
                yield from self._on_answer(turn, outcome)

    def _on_answer(self, turn: Turn, answered: Answered) -> Decisions:
        reply, output, problem, _ = answered
        if reply.finish == "content_filter":
            yield from self._end(turn.id, "failed", error="The provider's filter stopped the reply.")
        elif problem is None:
            yield from self._end(turn.id, "completed", output=output, truncated=reply.finish == "length")
        elif may_repair(reply, turn.repairs, self._limits.repairs):
            yield facts.OutputRejected(run_id=turn.id, error=problem)
        else:
            yield from self._end(turn.id, "failed", error=problem, cause=InvalidOutput.kind)

    def _on_error(self, turn: Turn, place: int, error: ModelError, now: float) -> Decisions:
        """First the other models, then quick retries, then parking while it may be an outage, then a dead letter."""
        model = self._agent.model_for(turn.start)
        if turn.cut_at and isinstance(error, BadRequest):
            error.args = (f"{error} The reply outgrew {turn.cut_at:,} tokens, which may be all that the model gives.",)
        failed = partial(
            facts.ModelFailed,
            run_id=turn.id,
            error=explain(error),
            cause=error.kind,
            transient=error.transient,
            retry_after=error.retry_after,
        )
        if (later := model.pick(place + 1)) is not None:
            yield failed(fall_to=later)
            return
        overall = summed_up([*(each.as_error() for each in turn.round), error], model.passed_over())
        pause = model.pause_after(overall, turn.failures + 1)
        yield failed(retry_at=None if pause is None else now + pause)
        if pause is not None:
            return
        since = turn.parked.since if turn.parked and turn.failures > model.retries + 1 else now
        left, details = since + self._limits.outage - now, {"error": explain(overall), "cause": overall.kind}
        if overall.transient and left > (told := overall.retry_after or 0):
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
        held, model = turn.reservation, self._agent.model_for(turn.start)
        is_the_models = scope_of(answer.budget) == "model" and len(model.members) > 1
        hopes = [*(each.as_error() for each in turn.round), *model.passed_over()]
        if is_the_models and (model.pick(held.plan.place + 1) is not None or any(each.transient for each in hopes)):
            yield from spending.release(turn)
            yield from self._on_error(turn, held.plan.place, refusal, now)
        elif answer.says == "parked":
            until = now + _LONGEST_PARK if is_the_models else None  # It will not hear of room for the other models.
            yield RunParked(run_id=turn.id, reason=str(refusal), since=now, until=until, hold=hold)
        else:
            yield from self._end(turn.id, "failed", error=str(refusal), cause=refusal.kind)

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
