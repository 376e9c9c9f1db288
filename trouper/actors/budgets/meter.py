"""What an account has spent and what it has promised, in a period or in a window that slides."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from trouper.actors.budgets import periods
from trouper.actors.budgets.budget import METRICS, Amount
from trouper.times import seconds

PATIENCE = 600  # After this, nobody waits to hear that a call cost less than was held for it.
_WORD_TAKES = 5  # For word that a call has begun to arrive, after a takeover if need be.


def plus(one: Mapping[str, float], other: Mapping[str, float], times: float = 1) -> Amount:
    return {metric: round(one.get(metric, 0) + times * other.get(metric, 0), 10) for metric in METRICS}


class Hold(NamedTuple):
    amount: Amount
    at: float
    begin_within: float = 0
    script: str | None = None

    @property
    def lapses(self) -> float:
        return self.at + self.begin_within + _WORD_TAKES


class Meter:
    """A hold counts in full until it is settled, however long that takes: its call may have been made."""

    def __init__(self, every: str | None) -> None:
        self.spent, self.held = plus({}, {}), plus({}, {})
        self.holds: OrderedDict[str, Hold] = OrderedDict()
        self._every = every
        self._ends: float | None = None

    def renews_at(self) -> float | None:
        return self._ends

    def renew(self, now: float) -> None:
        self.spent, self._ends = plus({}, {}), periods.end_of(str(self._every), now)
        for id in [id for id, hold in self.holds.items() if hold.at + PATIENCE <= now]:
            self.release(id)

    def hold(self, id: str, hold: Hold) -> None:
        self.holds[id], self.held = hold, plus(self.held, hold.amount)
        if self._every and self._ends is None:
            self._ends = periods.end_of(self._every, hold.at)

    def begin(self, id: str, amount: Amount, now: float) -> None:
        """The call is under way."""

    def settle(self, id: str, used: Amount) -> None:
        """What `used` does not name is unknown, and is taken to be all that was held."""
        self.spent = plus(self.spent, self.release(id) | used)

    def release(self, id: str) -> Amount:
        amount = self.holds.pop(id).amount if id in self.holds else {}
        self.held = plus(self.held, amount, -1)
        return amount

    def knows(self, id: str) -> bool:
        return id in self.holds

    def settles_by(self) -> float:
        """Until when it is worth waiting for what is held."""
        return next(reversed(self.holds.values())).at + PATIENCE if self.holds else 0

    def lapsed(self, now: float) -> tuple[str, Hold] | None:
        """A hold that can no longer be used."""
        return None

    def snapshot(self) -> dict[str, Any]:
        return {"spent": self.spent, "holds": [[id, *each] for id, each in self.holds.items()], "ends": self._ends}

    def restore(self, snapshot: dict[str, Any]) -> None:
        for id, *hold in snapshot["holds"]:
            self.hold(id, Hold(*hold))
        self.spent, self._ends = snapshot["spent"], snapshot["ends"]


class Window(Meter):
    """A call counts from its grant until `every` after word that it has begun, so no delay can bunch calls up."""

    def __init__(self, every: str) -> None:
        super().__init__(None)
        self._length = seconds(every, "A period")
        self._begun: OrderedDict[str, Hold] = OrderedDict()

    def renews_at(self) -> float | None:
        return next(iter(self._begun.values())).at + self._length if self._begun else None

    def renew(self, now: float) -> None:
        while (at := self.renews_at()) and at <= now:
            self.spent = plus(self.spent, self._begun.popitem(last=False)[1].amount, -1)

    def begin(self, id: str, amount: Amount, now: float) -> None:
        if id not in self._begun:
            self.release(id)
            self._begun[id], self.spent = Hold(amount, now), plus(self.spent, amount)

    def settle(self, id: str, used: Amount) -> None:
        self.release(id)
        if begun := self._begun.get(id):
            self._begun[id] = begun._replace(amount=begun.amount | used)
            self.spent = plus(plus(self.spent, begun.amount, -1), begun.amount | used)

    def knows(self, id: str) -> bool:
        return id in self.holds or id in self._begun

    def settles_by(self) -> float:
        return next(iter(self.holds.values())).lapses if self.holds else 0

    def lapsed(self, now: float) -> tuple[str, Hold] | None:
        return next(iter(self.holds.items())) if 0 < self.settles_by() <= now else None

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"begun": [[id, each.amount, each.at] for id, each in self._begun.items()]}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._begun = OrderedDict((id, Hold(amount, at)) for id, amount, at in snapshot["begun"])
