"""An account: the one writer of what a budget has spent. It grants a call only if the call's worst case fits."""

from collections.abc import Generator, Iterator
from itertools import product
from typing import Any

from trouper.actors.budgets import facts
from trouper.actors.budgets.budget import Amount, scope_of
from trouper.actors.budgets.lines import Lines
from trouper.actors.budgets.meter import Hold, Meter, Window, plus
from trouper.actors.kernel.behavior import Behavior, Decision, Decisions, Fact, SystemKind
from trouper.bus.address import SYSTEM, Address, encode
from trouper.bus.lanes import CONTROL, WORK, Priority, ranked
from trouper.bus.mail import Letter, Mail
from trouper.values import dollars

MOST_WAITING = 200_000
_COME_BACK_IN = 300


class Account(Behavior):
    def __init__(self, address: Address) -> None:
        self.id = address.session or ""
        self.terms: facts.Terms | None = None  # Of the latest request, with the caps of earlier ones that it lacks.
        self.meter = Meter(None)
        self.lines = Lines()
        self._raised: Amount = {}

    def cap(self, terms: facts.Terms) -> Amount:
        return {metric: max(most, self._raised.get(metric, 0)) for metric, most in terms.cap.items()}

    def apply(self, fact: Fact) -> None:
        match fact:
            case facts.Asked():
                self._adopt(fact.terms)
                self.lines.add(fact)
            case facts.Granted():
                self.lines.remove(fact.hold, is_served=True)
                self.meter.hold(fact.hold, Hold(fact.amount, fact.at, fact.begin_within, fact.script))
            case facts.Settled():
                self.meter.settle(fact.hold, fact.used)
            case facts.Begun():
                self.meter.begin(fact.hold, fact.amount, fact.at)
            case facts.Refused():
                self.lines.remove(fact.hold, parks=fact.parked)
            case facts.Released():
                self.lines.remove(fact.hold)
                self.meter.release(fact.hold)
            case facts.Renewed():
                self.meter.renew(fact.at)
            case facts.Raised():
                self._raised |= fact.cap

    def _adopt(self, terms: facts.Terms) -> None:
        if self.terms is None:
            self.meter = Window(str(terms.every)) if terms.is_rate else Meter(terms.every)
        self.terms = terms.model_copy(update={"cap": (self.terms.cap if self.terms else {}) | terms.cap})

    def receive(self, mail: Mail, now: float) -> Decisions:
        yield from self.renew(now)
        hold, before = mail.id, self.meter.spent
        is_known = self.meter.knows(hold) or hold in self.lines
        if mail.kind == facts.ASK and not is_known:
            yield from self._on_ask(facts.Asked(hold=hold, **mail.body), now)
        elif mail.kind == facts.RAISE:
            yield facts.Raised(cap=mail.body)
        elif mail.kind == facts.RELEASE and is_known:
            yield facts.Released(hold=hold)
        elif mail.kind == facts.BEGIN:
            yield facts.Begun(hold=hold, amount=mail.body, at=now)
            yield from self._alerts(before)
        elif mail.kind == facts.SETTLE and is_known:
            yield facts.Settled(hold=hold, used=mail.body)
            yield from self._alerts(before)

    def renew(self, now: float) -> Iterator[facts.Renewed]:
        if (at := self.meter.renews_at()) and at <= now:
            yield facts.Renewed(at=now)

    def _on_ask(self, asked: facts.Asked, now: float) -> Decisions:
        if len(self.lines) >= MOST_WAITING:
            yield self._answer(asked.hold, asked.priority, says="again", at=now + _COME_BACK_IN)
            return
        yield asked
        is_answered = False
        while served := (yield from self._serve(now)):
            is_answered |= served == asked.hold
        if not is_answered:
            yield self._answer(asked.hold, asked.priority, says="wait")

    def _alerts(self, before: Amount) -> Decisions:
        for (metric, cap), threshold in product(self.cap(self.terms).items(), self.terms.alerts) if self.terms else ():
            if before[metric] < round(threshold * cap, 10) <= (spent := self.meter.spent[metric]):
                yield facts.Alert(budget=self.id, metric=metric, threshold=threshold, spent=spent, cap=cap)

    def advance(self, now: float) -> Decisions:
        if lapsed := self.meter.lapsed(now) if self.lines else None:
            # A script that has let one grant go by is dead, and would let its others go by too, one after another.
            yield facts.Released(hold=lapsed[0])
            for hold, priority in self.lines.of_script(lapsed[1].script) if lapsed[1].script else ():
                yield from self._send_back(hold, priority)
        elif self.lines:
            yield from self.renew(now)
            yield from self._serve(now)

    def _serve(self, now: float) -> Generator[Decision, None, str | None]:
        """Answer one request, if any can be, and return its hold."""
        meter = self.meter
        for asked, is_parked in self.lines.heads():
            cap, is_rate = self.cap(asked.terms), asked.terms.is_rate
            room = plus(plus(cap, meter.spent, -1), meter.held, -1)
            lacking = _short(cap, cap if is_rate else plus(room, meter.held), asked.least)
            if not lacking and _short(cap, room, asked.most):
                if is_rate or now < meter.settles_by():
                    continue
                lacking = _short(cap, room, asked.least)
            if lacking and is_parked:
                continue
            if lacking:
                yield from self._refuse(asked, lacking, cap[lacking])
            elif is_parked and asked.script:  # It has ended, and could not use a grant.
                yield from self._send_back(asked.hold, asked.priority)
            else:
                yield from self._grant(asked, cap, room, now)
            return asked.hold
        return None

    def _grant(self, asked: facts.Asked, cap: Amount, room: Amount, now: float) -> Decisions:
        spare, wished = plus(room, asked.least, -1), plus(asked.most, asked.least, -1)
        share = min([1, *(spare[each] / wished[each] for each in cap if wished[each])])
        amount = asked.most if share == 1 else plus(asked.least, wished, share)
        yield facts.Granted(
            hold=asked.hold, amount=amount, at=now, begin_within=asked.begin_within, script=asked.script
        )
        yield self._answer(asked.hold, asked.priority, says="granted", share=share, at=now + asked.begin_within)

    def _refuse(self, asked: facts.Asked, metric: str, cap: float) -> Decisions:
        needs, used = (shown(metric, each) for each in (asked.least[metric], self.meter.spent[metric]))
        if asked.terms.is_rate:
            problem = f"The rate limit {self.id} of {shown(metric, cap)} is below the {needs} that one call may take."
        else:
            held = f", {shown(metric, amount)} held for calls" if (amount := self.meter.held[metric]) else ""
            state = "is spent" if self.meter.spent[metric] >= cap / 2 else "is too small"
            problem = f"The budget {self.id} {state}: {used} of {shown(metric, cap)} used{held}."
            problem += "" if metric == "requests" else f" The next call may take {needs}, with its `max_tokens`."
        parks = metric in asked.terms.parks
        yield facts.Refused(hold=asked.hold, budget=self.id, problem=problem, parked=parks)
        yield self._answer(
            asked.hold, asked.priority, says="parked" if parks else "refused", problem=problem, metric=metric
        )

    def _send_back(self, hold: str, priority: Priority) -> Decisions:
        yield facts.Released(hold=hold)
        yield self._answer(hold, priority, says="again")

    def _answer(self, hold: str, priority: Priority, **fields: Any) -> Letter:
        body = facts.Answer(budget=self.id, **fields).model_dump(exclude_defaults=True)
        return Letter(asker_of(hold), ranked(WORK, priority), Mail(facts.ANSWER, hold, body))

    def deadline(self, now: float) -> float | None:
        times = (self.meter.renews_at() or 0, self.meter.settles_by())
        return min((each for each in times if each > now), default=None) if self.lines else None

    def lane(self) -> str:
        return CONTROL

    def snapshot(self) -> dict[str, Any]:
        terms = self.terms and self.terms.model_dump()
        return {"terms": terms, "meter": self.meter.snapshot(), "lines": self.lines.snapshot(), "raised": self._raised}

    def restore(self, snapshot: dict[str, Any]) -> None:
        if snapshot.get("terms"):  # A tombstone has none.
            self._adopt(facts.Terms.model_validate(snapshot["terms"]))
            self.meter.restore(snapshot["meter"])
            self.lines.restore(snapshot["lines"])
            self._raised = dict(snapshot["raised"])


ACCOUNTS = SystemKind(f"{SYSTEM}budget", Account)


def address_of(budget: str) -> Address:
    return Address(ACCOUNTS.name, encode(budget, "budget's id"))


def asker_of(hold: str) -> Address:
    return Address.of_run(hold.rpartition("/")[0])


def ends_with_its_runs(address: Address) -> bool:
    return address.name == ACCOUNTS.name and scope_of(str(address.session)) in ("run", "batch")


def letter(budget: str, kind: str, hold: str, body: dict[str, Any]) -> Letter:
    return Letter(address_of(budget), CONTROL, Mail(kind, hold, body))


def shown(metric: str, amount: float) -> str:
    if metric == "usd":
        return dollars(amount)
    return f"{amount:,.0f} {metric.removesuffix('s') if amount == 1 else metric}"


def _short(cap: Amount, room: Amount, wanted: Amount) -> str | None:
    """The first metric of the cap for which there is too little room."""
    return next((metric for metric in cap if wanted[metric] > room[metric]), None)
