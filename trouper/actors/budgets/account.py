"""An account: the one writer of what a budget has spent. It grants a call only if the call's worst case fits."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, product
from typing import Any

from trouper.actors.budgets import facts
from trouper.actors.budgets.budget import Amount
from trouper.actors.budgets.meter import PATIENCE, Meter, Window, plus
from trouper.actors.kernel.behavior import Behavior, Decisions, Fact, SystemKind
from trouper.actors.kernel.slots import Rota
from trouper.bus.address import SYSTEM, Address, encode
from trouper.bus.lanes import CONTROL, PRIORITIES, WORK, Priority, ranked
from trouper.bus.mail import Letter, Mail
from trouper.values import dollars

LONGEST_LINE = 1000  # Others are told when to come back.
MOST_PARKED = 250_000  # Others look again by themselves.
_PACE = 0.02


class Account(Behavior):
    def __init__(self, address: Address) -> None:
        self.id = address.session or ""
        self.terms: facts.Terms | None = None  # Of the latest request.
        self.meter = Meter(None)
        self.lines: dict[Priority, OrderedDict[str, facts.Asked]] = {each: OrderedDict() for each in PRIORITIES}
        self.parked: dict[str, Priority] = {}
        self._raised: Amount = {}
        self._booked_until = dict.fromkeys(PRIORITIES, 0.0)
        self._rota = Rota()

    def cap(self, terms: facts.Terms) -> Amount:
        return {metric: max(most, self._raised.get(metric, 0)) for metric, most in terms.cap.items()}

    def apply(self, fact: Fact) -> None:
        match fact:
            case facts.Asked():
                self._adopt(fact.terms)
                self.lines[fact.priority][fact.hold] = fact
            case facts.Granted():
                waiting = self._waiting()
                self._rota.note(self._dequeue(fact.hold), waiting)
                self.meter.hold(fact.hold, fact.amount, fact.at)
            case facts.Settled():
                self.meter.settle(fact.hold, fact.used)
            case facts.Begun():
                self.meter.begin(fact.hold, fact.amount, fact.at)
            case facts.Deferred():
                self._booked_until[self._dequeue(fact.hold)] = fact.until
            case facts.Refused():
                priority = self._dequeue(fact.hold)
                self.parked.update({fact.hold: priority} if fact.parked else {})
            case facts.Released():
                self._dequeue(fact.hold)
                self.parked.pop(fact.hold, None)
                self.meter.release(fact.hold)
            case facts.Renewed():
                self.meter.renew(fact.at)
            case facts.Raised():
                self._raised |= fact.cap
            case facts.Reopened():
                self.parked = {}

    def _adopt(self, terms: facts.Terms) -> None:
        if self.terms is None:
            self.meter = Window(str(terms.every)) if terms.is_rate else Meter(terms.every)
        self.terms = terms

    def _waiting(self) -> list[Priority]:
        return [priority for priority, line in self.lines.items() if line]

    def _dequeue(self, hold: str) -> Priority:
        return next((priority for priority, line in self.lines.items() if line.pop(hold, None)), "normal")

    def receive(self, mail: Mail, now: float) -> Decisions:
        hold, meter = mail.id, self.meter
        is_known = meter.knows(hold) or hold in self.parked or any(hold in line for line in self.lines.values())
        yield from self.renew(now)
        before = meter.spent
        if mail.kind == facts.ASK and not is_known:
            yield from self._on_ask(facts.Asked(hold=hold, **mail.body), now)
        elif mail.kind == facts.BEGIN:
            yield facts.Begun(hold=hold, amount=mail.body, at=now)
            yield from self._alerts(before)
        elif mail.kind == facts.RAISE:
            yield facts.Raised(cap=mail.body)
            yield from self._reopen()
        elif mail.kind in (facts.SETTLE, facts.RELEASE) and is_known:
            was_given_up = hold in meter.holds and meter.holds[hold].at + PATIENCE <= now
            yield facts.Settled(hold=hold, used=mail.body) if mail.kind == facts.SETTLE else facts.Released(hold=hold)
            yield from self._alerts(before)
            yield from self._reopen() if was_given_up else ()

    def renew(self, now: float) -> Iterator[facts.Renewed]:
        if (at := self.meter.renews_at()) and at <= now:
            yield facts.Renewed(at=now)

    def _on_ask(self, asked: facts.Asked, now: float) -> Decisions:
        yield asked
        if len(self.lines[asked.priority]) > LONGEST_LINE:
            # They come back at the pace at which the line moves, so that each need ask only once more.
            cap, pace = self.cap(asked.terms), _PACE
            if isinstance(self.meter, Window):
                pace = self.meter.length * min(max(asked.most[each] / (cap[each] or 1) for each in cap), 1)
            until = max(self._booked_until[asked.priority], now) + pace
            yield facts.Deferred(hold=asked.hold, until=until)
            yield self._answer(asked.hold, asked.priority, until=until)

    def _reopen(self) -> Decisions:
        if parked := self.parked:
            yield facts.Reopened()
            yield from (self._answer(hold, priority) for hold, priority in parked.items())

    def _alerts(self, before: Amount) -> Decisions:
        for (metric, cap), threshold in product(self.cap(self.terms).items(), self.terms.alerts) if self.terms else ():
            if before[metric] < round(threshold * cap, 10) <= (spent := self.meter.spent[metric]):
                yield facts.Alert(budget=self.id, metric=metric, threshold=threshold, spent=spent, cap=cap)

    def advance(self, now: float) -> Decisions:
        if not (waiting := self._waiting()):
            return
        yield from self.renew(now)
        asked, meter = next(iter(self.lines[self._rota.next(waiting)].values())), self.meter
        cap, is_rate = self.cap(asked.terms), asked.terms.is_rate
        room = plus(plus(cap, meter.spent, -1), meter.held, -1)
        if not _short(cap, room, asked.most):
            yield from self._grant(asked, 1, now)
        elif metric := _short(cap, cap if is_rate else plus(room, meter.held), asked.least):
            yield from self._refuse(asked, metric, cap[metric])
        elif is_rate or now < meter.settles_by():
            return
        elif metric := _short(cap, room, asked.least):
            yield from self._refuse(asked, metric, cap[metric])
        else:
            spare, wished = plus(room, asked.least, -1), plus(asked.most, asked.least, -1)
            yield from self._grant(asked, min(spare[each] / wished[each] for each in cap if wished[each]), now)

    def _grant(self, asked: facts.Asked, share: float, now: float) -> Decisions:
        yield facts.Granted(hold=asked.hold, amount=plus(asked.least, plus(asked.most, asked.least, -1), share), at=now)
        yield self._answer(asked.hold, asked.priority, share=share, at=now)

    def _refuse(self, asked: facts.Asked, metric: str, cap: float) -> Decisions:
        needs, used = (shown(metric, each) for each in (asked.least[metric], self.meter.spent[metric]))
        if asked.terms.is_rate:
            problem = f"The rate limit {self.id} of {shown(metric, cap)} is below the {needs} that one call may take."
        else:
            held = f", {shown(metric, amount)} held for calls" if (amount := self.meter.held[metric]) else ""
            problem = f"The budget {self.id} is spent: {used} of {shown(metric, cap)} used{held}."
            problem += "" if metric == "requests" else f" The next call may take {needs}."
        parks, until = metric in asked.terms.parks, self.meter.renews_at()
        is_kept = parks and len(self.parked) < MOST_PARKED
        yield facts.Refused(hold=asked.hold, budget=self.id, problem=problem, parked=is_kept)
        yield self._answer(asked.hold, asked.priority, problem=problem, parks=parks, until=until if is_kept else 0)

    def _answer(self, hold: str, priority: Priority, **fields: Any) -> Letter:
        body = facts.Answer(budget=self.id, **fields).model_dump(exclude_defaults=True)
        return Letter(Address.of_run(hold.rpartition("/")[0]), ranked(WORK, priority), Mail(facts.ANSWER, hold, body))

    def deadline(self, now: float) -> float | None:
        times = (self.meter.renews_at() or 0, 0 if isinstance(self.meter, Window) else self.meter.settles_by())
        return min((each for each in times if each > now), default=None) if self._waiting() else None

    def lane(self) -> str:
        return CONTROL

    def snapshot(self) -> dict[str, Any]:
        return {
            "terms": self.terms and self.terms.model_dump(),
            "meter": self.meter.snapshot(),
            "waiting": [each.model_dump() for each in chain(*(line.values() for line in self.lines.values()))],
            "parked": dict(self.parked),
            "raised": self._raised,
            "booked": dict(self._booked_until),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        if snapshot.get("terms"):  # A tombstone has none.
            self._adopt(facts.Terms.model_validate(snapshot["terms"]))
            self.meter.restore(snapshot["meter"])
            for asked in map(facts.Asked.model_validate, snapshot["waiting"]):
                self.lines[asked.priority][asked.hold] = asked
            self.parked, self._raised, self._booked_until = (dict(snapshot[k]) for k in ("parked", "raised", "booked"))


ACCOUNTS = SystemKind(f"{SYSTEM}budget", Account)


def address_of(budget: str) -> Address:
    return Address(ACCOUNTS.name, encode(budget, "budget's id"))


def ends_with_its_runs(address: Address) -> bool:
    return address.name == ACCOUNTS.name and address.key.startswith(("run", "batch"))


def letter(budget: str, kind: str, hold: str, body: dict[str, Any]) -> Letter:
    return Letter(address_of(budget), CONTROL, Mail(kind, hold, body))


def shown(metric: str, amount: float) -> str:
    if metric == "usd":
        return dollars(amount)
    return f"{amount:,.0f} {metric.removesuffix('s') if amount == 1 else metric}"


def _short(cap: Amount, room: Amount, wanted: Amount) -> str | None:
    """The first metric of the cap for which there is too little room."""
    return next((metric for metric in cap if wanted[metric] > room[metric]), None)
