"""A run's side of budgets: it reserves a call's worst case from each account in turn, and settles after the call.

Every run asks in the same order, so none can wait for another in a ring. Rate limits come first: the wait for them
may be long, and money should not be tied up meanwhile.
"""

import shlex
from collections.abc import Callable, Generator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, get_args

from trouper.actors.agent import facts
from trouper.actors.agent.state import Reservation, Turn
from trouper.actors.budgets import account
from trouper.actors.budgets import facts as mail
from trouper.actors.budgets.budget import METRICS, Amount, Budget, Scope
from trouper.actors.budgets.meter import BEGIN_WITHIN, plus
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
        if each.per and fnmatchcase(model, each.model or "*"):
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


def obtain(
    turn: Turn,
    place: int,
    model: LanguageModel,
    terms: dict[str, mail.Terms],
    size: Callable[[], tuple[Request, int]],
    now: float,
) -> Generator[Decision, None, Allowance | None]:
    """Move towards holding a grant from each account. Once they are all there, the call must begin.

    `size` gives the request, and how many tokens it may yet grow by. Raises `BudgetSpent` for an unknown price.
    """
    held = turn.reservation
    if held and (held.is_refused or held.plan.model != model.name):
        yield from release(turn)
    elif held and held.awaited:
        pass
    elif id := next((id for id in terms if not held or id not in held.shares), None):
        plan = held.plan if held else _plan(turn, place, model, terms, size)
        least, most = (_worst(model, plan.input_tokens, each) for each in (plan.least_output, plan.most_output))
        if "usd" in terms[id].cap and "usd" not in most:
            raise _unpriced(model, id)
        hold = held.id if held else f"{turn.id}/{turn.reservations}"
        least = most if terms[id].is_rate else least
        yield facts.ReservationAsked(run_id=turn.id, hold=hold, budget=id, plan=plan)
        body = {"priority": turn.start.priority, "least": plus(least, {}), "most": plus(most, {})}
        yield account.letter(id, mail.ASK, hold, body | {"terms": terms[id].model_dump()})
    elif held and now > held.granted_at + BEGIN_WITHIN:
        yield from release(turn)
    else:
        return _allowance(held) if held else Allowance()
    return None


def begin(turn: Turn, model: LanguageModel, terms: dict[str, mail.Terms]) -> Decisions:
    if held := turn.reservation:
        most = _worst(model, held.plan.input_tokens, held.plan.most_output)
        yield from (account.letter(id, mail.BEGIN, held.id, most) for id, each in terms.items() if each.is_rate)


def _plan(
    turn: Turn, place: int, model: LanguageModel, terms: dict[str, mail.Terms], size: Callable[[], tuple[Request, int]]
) -> facts.Plan:
    """A reply with no cap has no worst case, so it is given one, which grows if the reply runs into it."""
    if all(each.cap.keys() == {"requests"} for each in terms.values()):
        return facts.Plan(model=model.name, place=place)
    request, growth = size()
    options, prompt = model.options.under(request.options), model.most_tokens_in(request) + growth
    least = options.max_tokens or max(_SHORTEST_REPLY, 2 * turn.cut_at)
    usual = _USUAL_REPLY if options.reasoning_effort in (None, "none") else _REASONED_REPLY
    rates = (int(each.cap["tokens"] - prompt) // 2 for each in terms.values() if each.is_rate and "tokens" in each.cap)
    most = options.max_tokens or max(least, min([max(usual, 4 * turn.cut_at), *rates]))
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
    more = int(min(held.shares.values()) * (plan.most_output - plan.least_output))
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
        if answer.share is not None or answer.parks:  # To a request that was sent twice.
            yield account.letter(answer.budget, mail.RELEASE, hold, {})
    elif held.awaited != answer.budget:
        pass
    elif answer.share is None and answer.problem is None:
        yield from release(turn, answer.until)
    elif held.is_refused:
        pass
    elif answer.share is not None:
        yield facts.ReservationGranted(run_id=turn.id, budget=answer.budget, share=answer.share, at=answer.at)
    else:
        return BudgetSpent(f"{answer.problem} See `trouper budgets raise {shlex.quote(answer.budget)}`.", unsent=True)
    return None


def stand_aside(turn: Turn, held: Reservation) -> Decisions:
    """Give back what others have granted, and stay on the list of the account that has refused."""
    yield from [account.letter(id, mail.RELEASE, held.id, {}) for id in held.shares]
    yield facts.ReservationRefused(run_id=turn.id, budget=str(held.awaited))


def wake(turn: Turn) -> Mail | None:
    """What has a run that is parked for a budget ask again."""
    held = turn.reservation
    return Mail(mail.ANSWER, held.id, {"budget": held.awaited}) if held and held.is_refused else None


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
        yield from (account.letter(id, kind, held.id, used) for id in filter(None, (*held.shares, held.awaited)))
