"""The mail that an account takes and sends, and its events. docs/events.md is their reference."""

from typing import Literal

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
    budget: str
    says: Literal["granted", "wait", "parked", "refused", "again"]
    """One that waits or is parked stays in line."""
    share: float = 1
    """How far a grant goes from the least that was asked for towards the most."""
    at: float = 0
    """Until when a grant is good, or when to ask again."""
    problem: str = ""
    metric: str = ""


class HoldFact(Fact, frozen=True):
    hold: str
    """A run's id and a count."""


class Asked(HoldFact, frozen=True):
    type = "budget.asked"
    priority: Priority
    least: Amount
    most: Amount
    terms: Terms
    begin_within: float
    """For how many seconds the grant is to be good."""
    script: str | None
    """The process, if the run is a script's. Nobody else may be there to carry on with it."""


class Granted(HoldFact, frozen=True):
    type = "budget.granted"
    amount: Amount
    at: float
    begin_within: float
    script: str | None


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


class Alert(Fact, frozen=True):
    type = "budget.alert"
    budget: str
    metric: str
    threshold: float
    spent: float
    cap: float
