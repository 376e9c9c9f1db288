"""An account's rules, on a clock of the test's own."""

import random
from datetime import UTC, datetime

import pytest

from trouper.actors.budgets import account, facts, periods
from trouper.actors.budgets.account import ACCOUNTS, address_of
from trouper.actors.budgets.meter import PATIENCE, plus
from trouper.actors.kernel.ledger import Draft, Ledger
from trouper.bus.mail import Mail


class Desk:
    def __init__(self, cap, every=None, is_rate=False, parks=()):
        self.ledger = Ledger(ACCOUNTS, address_of("agent:a"), None)
        self.terms = {"cap": cap, "every": every, "is_rate": is_rate, "parks": parks, "alerts": []}
        self.now = 1_800_000_000.0

    def step(self, kind=None, n=0, body=None):
        """The answers, by number. The account is rebuilt from its snapshot each time, as on another worker."""
        snapshot, self.ledger = self.ledger.behavior.snapshot(), Ledger(ACCOUNTS, address_of("agent:a"), None)
        self.ledger.behavior.restore(snapshot)
        draft, behavior = Draft(self.ledger), self.ledger.behavior
        draft.add(behavior.receive(Mail(kind, f"a:r/{n}", body or {}), self.now) if kind else ())
        while draft.add(behavior.advance(self.now)):
            pass
        answers = {int(each.mail.id[4:]): facts.Answer(**each.mail.body) for each in draft.outbox.letters}
        return {n: each for n, each in answers.items() if each.says != "wait"}

    def ask(self, n, least, most=None, priority="normal", script=None, within=100):
        amounts = {"least": plus({"tokens": least}, {}), "most": plus({"tokens": most or least}, {})}
        return self.step(
            facts.ASK,
            n,
            amounts | {"priority": priority, "terms": self.terms, "begin_within": within, "script": script},
        )


@pytest.mark.parametrize("seed", range(20))
def test_no_mix_of_calls_crashes_and_repeats_overspends_or_strands_a_request(seed):
    chance, desk = random.Random(seed), Desk({"tokens": 1000})
    asked, granted, answered, truly_used = {}, {}, set(), 0

    def note(answers):
        answered.update(answers)
        granted.update({n: a.share for n, a in answers.items() if a.says == "granted"})

    for n in range(60):
        asked[n] = least, most = (least := chance.randint(1, 40)), least + chance.choice([0, 30, 400])
        for _ in range(chance.choice([1, 1, 2])):
            note({} if n in answered else desk.ask(n, least, most))
        while granted and (chance.random() < 0.5 or n == 59):
            share = granted.pop(done := chance.choice([*granted]))
            used = chance.randint(0, int(asked[done][0] + share * (asked[done][1] - asked[done][0])))
            truly_used += used
            for _ in range(chance.choice([1, 2])):
                note(desk.step(facts.SETTLE, done, {} if chance.random() < 0.1 else {"tokens": used}))
    assert answered == asked.keys()
    assert 0 < truly_used <= desk.ledger.behavior.meter.spent["tokens"] <= 1000


@pytest.mark.parametrize("seed", range(10))
def test_no_window_holds_more_than_the_rate_however_late_calls_begin(seed):
    chance, desk = random.Random(seed), Desk({"tokens": 5}, "10s", is_rate=True)
    granted, began = set(), []
    for n in range(40):
        granted |= desk.ask(n, 1).keys()
    while len(began) < 40:
        desk.now += chance.random() * 4
        granted |= desk.step().keys()
        for n in [each for each in granted if chance.random() < 0.5]:
            began.append(desk.now)
            granted = granted - {n} | desk.step(facts.BEGIN, n, {"tokens": 1}).keys()
    assert min(later - earlier for earlier, later in zip(began, began[5:], strict=False)) >= 10


def test_a_call_that_never_ends_stays_counted_and_is_not_awaited_for_ever():
    desk = Desk({"tokens": 100}, parks=["tokens"])
    desk.ask(0, 80)
    assert (desk.ask(1, 10, 50), desk.ask(2, 30)) == ({}, {})
    desk.now = desk.ledger.behavior.deadline(desk.now)
    assert desk.step()[1].share == 0.25
    desk.now += PATIENCE
    assert "100 tokens held" in desk.step()[2].problem
    assert desk.step(facts.SETTLE, 0, {"tokens": 1})[2].says == "granted"


def test_an_urgent_call_overtakes_and_the_line_has_a_bound(monkeypatch):
    monkeypatch.setattr(account, "MOST_WAITING", 3)
    desk = Desk({"tokens": 1}, "1m", is_rate=True)
    for n, priority in enumerate(("low", "low", "low", "high")):
        desk.ask(n, 1, priority=priority)
    assert (desk.ask(4, 1)[4].says, [*desk.step(facts.RELEASE, 0)]) == ("again", [3])


def test_a_call_under_a_higher_cap_is_not_held_up_by_one_under_a_lower():
    desk = Desk({"tokens": 1}, "1h", is_rate=True)
    assert ([*desk.ask(0, 1)], desk.ask(1, 1)) == ([0], {})
    desk.terms = desk.terms | {"cap": {"tokens": 1000}}
    assert [*desk.ask(2, 1)] == [2]


def test_a_dead_scripts_requests_go_with_the_first_grant_that_it_lets_lapse():
    desk = Desk({"tokens": 1}, "1s", is_rate=True)
    for n in range(30):
        desk.ask(n, 1, script="dead", within=2)
    desk.ask(99, 1, script="alive")
    desk.now = desk.ledger.behavior.deadline(desk.now)
    assert {n: each.says for n, each in desk.step().items()} == dict.fromkeys(range(1, 30), "again") | {99: "granted"}


def test_each_period_wakes_only_as_many_as_fit():
    desk = Desk({"tokens": 2}, "1d", parks=["tokens"])
    for n in range(6):
        desk.ask(n, 1)
        desk.step(facts.SETTLE if n < 2 else None, n)
    desk.now = desk.ledger.behavior.deadline(desk.now)
    assert ({n: each.says for n, each in desk.step().items()}, desk.ledger.behavior.lines.parked) == (
        {2: "granted", 3: "granted"},
        2,
    )


@pytest.mark.parametrize(
    ("every", "end"),
    [("hour", "2026-12-31T23:00"), ("24h", "2027-01-01"), ("Week", "2027-01-04"), ("month", "2027-01-01")],
)
def test_periods_follow_the_calendar_in_utc(every, end):
    now = datetime(2026, 12, 31, 22, 30, tzinfo=UTC).timestamp()
    assert periods.end_of(periods.named(every), now) == datetime.fromisoformat(end).replace(tzinfo=UTC).timestamp()
