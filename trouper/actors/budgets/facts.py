"""The mail that an account takes and sends, and its events. docs/events.md is their reference."""

from pydantic import BaseModel

from trouper.actors.budgets.budget import Amount
from trouper.actors.kernel.behavior import Fact
from trouper.bus.lanes import Priority

ASK, BEGIN, SETTLE, RELEASE, RAISE = "budget.ask", "budget.begin", "budget.settle", "budget.release", "budget.raise"
ANSWER = "budget.answer"


class Terms(BaseModel, frozen=True):
    """They come with each request, so that new code changes them."""

    cap: Amount
    every: str | None
    is_rate: bool
    parks: list[str]
    """The metrics for want of which a run is parked, and not failed."""
    alerts: list[float]


class Answer(BaseModel, frozen=True):
    """A grant has a `share`, a refusal a `problem`, and an answer with neither says to ask again at `until`."""

    budget: str
    share: float | None = None
    """How far the grant goes from the least that was asked for towards the most."""
    at: float = 0
    problem: str | None = None
    parks: bool = False
    until: float | None = None


class HoldFact(Fact, frozen=True):
    hold: str
    """A run's id and a count."""


class Asked(HoldFact, frozen=True):
    type = "budget.asked"
    priority: Priority
    least: Amount
    most: Amount
    terms: Terms


class Granted(HoldFact, frozen=True):
    type = "budget.granted"
    amount: Amount
    at: float


class Deferred(HoldFact, frozen=True):
    type = "budget.deferred"
    until: float


class Refused(HoldFact, frozen=True):
    type = "budget.refused"
    budget: str
    problem: str
    parked: bool


class Begun(HoldFact, frozen=True):
    type = "budget.begun"
    amount: Amount
    at: float


class Settled(HoldFact, frozen=True):
    type = "budget.settled"
    used: Amount


class Released(HoldFact, frozen=True):
    type = "budget.released"


class Renewed(Fact, frozen=True):
    type = "budget.renewed"
    at: float


class Raised(Fact, frozen=True):
    type = "budget.raised"
    cap: Amount


class Reopened(Fact, frozen=True):
    """The parked runs are told to ask again."""

    type = "budget.reopened"


class Alert(Fact, frozen=True):
    type = "budget.alert"
    budget: str
    metric: str
    threshold: float
    spent: float
    cap: float
