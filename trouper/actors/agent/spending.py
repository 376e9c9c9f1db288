"""A run's side of budgets: it reserves a call's worst case from each account in turn, and settles after the call.

Every run asks in the same order, so none can wait for another in a ring. Rate limits come first: the wait for them
may be long, and money should not be tied up meanwhile. Their grants are good only for a moment, and are given back
whenever the run must wait for anything else.
"""

import shlex
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, get_args

from trouper.actors.agent import facts
from trouper.actors.agent.turn import Reservation, Turn
from trouper.actors.budgets import account
from trouper.actors.budgets import facts as mail
from trouper.actors.budgets.budget import METRICS, Amount, Budget, Scope, is_rate
from trouper.actors.budgets.meter import PATIENCE, plus
from trouper.actors.kernel.behavior import Decision, Decisions
from trouper.bus.mail import Mail
from trouper.errors import BudgetSpent, ModelError
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Request, Usage

_SHORTEST_REPLY, _USUAL_REPLY, _REASONED_REPLY = 64, 4096, 16_384
_SCOPES = get_args(Scope)


class Allowance(NamedTuple):
    """The tokens that a call may use. None is no limit."""

    input_tokens: int | None = None
    output_tokens: int | None = None


def accounts(budgets: Sequence[Budget], turn: Turn, agent: str, model: str) -> dict[str, mail.Terms]:
    """In the order of asking. Of budgets that mean the same account, the tightest counts for each metric."""
    owners = {"user": turn.start.user or "", "agent": agent, "model": model, "fleet": ""}
    found: dict[str, list[Budget]] = {}
    for each in map(turn.start.bound, budgets):
        if each.per and each.covers(model):
            found.setdefault(each.account(each.per, owners.get(each.per, each.owner or "")), []).append(each)
    order = sorted(found, key=lambda id: (not found[id][0].is_rate, _SCOPES.index(str(found[id][0].per)), id))
    return {id: _terms(found[id]) for id in order}


def _terms(budgets: list[Budget]) -> mail.Terms:
    tightest = {
        metric: min(capping, key=lambda each: each.cap[metric])
        for metric in METRICS
        if (capping := [each for each in budgets if metric in each.cap])
    }
    return mail.Terms(
        cap={metric: each.cap[metric] for metric, each in tightest.items()},
        every=str(budgets[0].every) if budgets[0].every else None,
        is_rate=budgets[0].is_rate,
        parks=[metric for metric, each in tightest.items() if each.on_spent == "park"],
        alerts=sorted({threshold for each in budgets for threshold in each.alerts}),
    )


class Wish(NamedTuple):
    """The call that a run wants to make."""

    turn: Turn
    place: int
    model: LanguageModel
    terms: dict[str, mail.Terms]
    size: Callable[[], tuple[Request, int]]
    """Gives the request, and how many tokens it may yet grow by."""
    script: str | None

    @property
    def counts_tokens(self) -> bool:
        return any(each.cap.keys() != {"requests"} for each in self.terms.values())


def obtain(wish: Wish, now: float) -> Generator[Decision, None, Allowance | None]:
    """Move towards holding a grant from each account. Once they are all there, the call must begin.

    Raises `BudgetSpent` for an unknown price.
    """
    turn, terms, held = wish.turn, wish.terms, wish.turn.reservation
    if held and _is_outdated(held, wish):
        yield from release(turn)
    elif held and held.awaited:
        pass
    elif id := next((id for id in terms if not held or id not in held.grants), None):
        yield from _ask(wish, id)
    elif held and (stale := [id for id, grant in held.grants.items() if now > grant.until]):
        yield from _give_back(turn, held, stale, were_stale=True)
    else:
        return _allowance(held) if held else Allowance()
    return None


def _is_outdated(held: Reservation, wish: Wish) -> bool:
    """The time has come to ask again, or other code has made the plan."""
    is_woken = wish.turn.parked is not None and wish.turn.parked.hold is not None
    return is_woken or held.plan.model != wish.model.name or (wish.counts_tokens and held.plan.input_tokens is None)


def _good_for(budget: str, held: Reservation, wish: Wish) -> float:
    """A script has no queue to wait in, and if it dies nobody may take its run over."""
    return (2 if wish.script else 30) * (1 << held.lapses) if is_rate(budget) else PATIENCE


def _ask(wish: Wish, budget: str) -> Decisions:
    turn, terms = wish.turn, wish.terms[budget]
    held = turn.reservation or Reservation(f"{turn.id}/{turn.reservations}", _plan(wish))
    least, most = (
        _worst(wish.model, held.plan.input_tokens, n) for n in (held.plan.least_output, held.plan.most_output)
    )
    if "usd" in terms.cap and "usd" not in most:
        raise _unpriced(wish.model, budget)
    yield facts.ReservationAsked(run_id=turn.id, hold=held.id, budget=budget, plan=held.plan)
    asked = mail.Asked(
        hold=held.id,
        priority=turn.start.priority,
        least=plus(most if terms.is_rate else least, {}),
        most=plus(most, {}),
        terms=terms,
        begin_within=_good_for(budget, held, wish),
        script=wish.script,
    )
    yield account.letter(budget, mail.ASK, held.id, asked.model_dump(exclude={"hold"}))


def _give_back(turn: Turn, held: Reservation, budgets: list[str], *, were_stale: bool = False) -> Decisions:
    if budgets:
        yield facts.ReservationReturned(run_id=turn.id, budgets=budgets, were_stale=were_stale)
        yield from (account.letter(id, mail.RELEASE, held.id, {}) for id in budgets)


def begin(wish: Wish) -> Decisions:
    if held := wish.turn.reservation:
        most = _worst(wish.model, held.plan.input_tokens, held.plan.most_output)
        yield from (account.letter(id, mail.BEGIN, held.id, most) for id in filter(is_rate, held.grants))


def _plan(wish: Wish) -> facts.Plan:
    """A reply with no cap has no worst case, so it is given one, which grows if the reply runs into it."""
    turn, place, model, terms, size, _ = wish
    if not wish.counts_tokens:
        return facts.Plan(model=model.name, place=place)
    request, growth = size()
    options, prompt = model.options.under(request.options), model.most_tokens_in(request) + growth
    least = options.most_output or max(_SHORTEST_REPLY, turn.cut_at * 3 // 2)
    usual = _USUAL_REPLY if options.reasoning_effort in (None, "none") else _REASONED_REPLY
    rates = (int(each.cap["tokens"] - prompt) // 2 for each in terms.values() if each.is_rate and "tokens" in each.cap)
    most = options.most_output or max(least, min([max(usual, 2 * turn.cut_at), *rates]))
    return facts.Plan(model=model.name, place=place, input_tokens=prompt, least_output=least, most_output=most)


def _worst(model: LanguageModel, input_tokens: int | None, output_tokens: int) -> Amount:
    if input_tokens is None:
        return {"requests": 1}
    usages = (
        Usage(input_tokens=input_tokens, output_tokens=output_tokens, cache_write_tokens=n) for n in (0, input_tokens)
    )
    costs = [cost for each in usages if (cost := model.cost_of(each)) is not None]
    return {"requests": 1, "tokens": input_tokens + output_tokens} | ({"usd": max(costs)} if costs else {})


def _allowance(held: Reservation) -> Allowance:
    plan = held.plan
    if plan.input_tokens is None:
        return Allowance()
    more = int(min(each.share for each in held.grants.values()) * (plan.most_output - plan.least_output))
    return Allowance(plan.input_tokens, plan.least_output + more)


def _unpriced(model: LanguageModel, budget: str) -> BudgetSpent:
    return BudgetSpent(
        f"The price of {model.name} is unknown, so the budget {budget} cannot be kept. "
        f'Give it as price=Price(input=..., output=...), or under [prices."{model.name}"] in trouper.toml.',
        unsent=True,
    )


def on_answer(turn: Turn | None, hold: str, answer: mail.Answer) -> Generator[Decision, None, BudgetSpent | None]:
    """Returns the refusal, if it is one."""
    held = turn.reservation if turn else None
    if not (turn and held and held.id == hold):
        if answer.says in ("granted", "wait", "parked"):  # To a request that was sent twice.
            yield account.letter(answer.budget, mail.RELEASE, hold, {})
    elif held.awaited != answer.budget:
        pass
    elif answer.says == "granted":
        yield facts.ReservationGranted(run_id=turn.id, budget=answer.budget, share=answer.share, until=answer.at)
    elif answer.says == "wait":
        yield facts.ReservationQueued(run_id=turn.id, budget=answer.budget)
        yield from _give_back(turn, held, [*filter(is_rate, held.grants)])
    elif answer.says == "again":
        yield from release(turn, answer.at)
    else:
        yield from _give_back(turn, held, [*held.grants])
        return BudgetSpent(
            f"{answer.problem} To raise it: `trouper budgets raise {shlex.quote(answer.budget)} --{answer.metric} N`.",
            unsent=True,
        )
    return None


def wake(turn: Turn) -> Mail | None:
    """What has a run that waits for a budget ask again."""
    held = turn.reservation
    return Mail(mail.ANSWER, held.id, {"budget": held.awaited, "says": "again"}) if held and held.awaited else None


def release(turn: Turn, retry_at: float | None = None) -> Decisions:
    """No call was made."""
    return _close(turn, mail.RELEASE, {}, retry_at)


def settle(turn: Turn, outcome: Usage | ModelError | None) -> Decisions:
    """A call that broke off, or whose usage is not told, may have cost all that was held."""
    if isinstance(outcome, ModelError) and (outcome.unsent or outcome.status):
        return _close(turn, mail.SETTLE, plus({"requests": 0 if outcome.unsent else 1}, {}))
    used: Amount = {}
    if isinstance(outcome, Usage):
        used["requests"] = outcome.requests
        used |= {"tokens": outcome.total_tokens} if outcome.total_tokens or not outcome.requests else {}
        used |= {} if outcome.cost is None else {"usd": outcome.cost}
    return _close(turn, mail.SETTLE, used)


def _close(turn: Turn, kind: str, used: Amount, retry_at: float | None = None) -> Decisions:
    if held := turn.reservation:
        yield facts.ReservationClosed(run_id=turn.id, retry_at=retry_at)
        yield from (account.letter(id, kind, held.id, used) for id in filter(None, (*held.grants, held.awaited)))
