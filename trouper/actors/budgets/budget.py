"""`Budget` and `RateLimit`, as users write them, and which account each one means."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, Field, ValidationError, field_validator, model_validator

from trouper.actors.budgets import periods
from trouper.bus.address import check_name
from trouper.errors import UsageError, explain
from trouper.times import Span
from trouper.values import digest

Scope: TypeAlias = Literal["run", "batch", "user", "agent", "model", "fleet"]
Amount: TypeAlias = dict[str, int | float]
"""So many `usd`, `tokens` and `requests`."""
METRICS = ("usd", "tokens", "requests")
_LONGEST_OWNER = 200
_Share: TypeAlias = Annotated[float, Field(gt=0, le=1)]


class Budget(BaseModel, frozen=True, extra="forbid"):
    """A cap on model calls that holds across all workers.

    Args:
        usd, tokens, requests: at least one.
        per: what has a cap of its own. By default the agent, run or batch that is given this budget.
        every: a span, or "hour", "day", "week" or "month", after which it starts afresh. By default it never does.
        on_spent: "fail" the run, or "park" it until the budget is raised or starts afresh.
        alerts: the shares of the cap at which there is a `budget.alert` event.
        model: a glob, with or without the provider. Each model that matches has this cap, and no other does.
        name: keeps this budget apart from others that have the same `per` and `every`.
    """

    usd: float | None = Field(default=None, ge=0, le=1e9)
    tokens: int | None = Field(default=None, ge=0, le=2**53)
    requests: int | None = Field(default=None, ge=0, le=2**53)
    per: Scope | None = None
    every: Span | None = None
    on_spent: Literal["fail", "park", "wait"] = "fail"
    alerts: Sequence[_Share] = (0.8,)
    model: str | None = None
    name: Annotated[str, AfterValidator(check_name)] | None = None
    owner: str | None = Field(default=None, repr=False)
    """The run or the batch, in a budget that a child has inherited."""

    if not TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise UsageError(f"This {type(self).__name__} is not valid. {explain(error)}") from None

    @field_validator("every", mode="before")
    @classmethod
    def _named(cls, every: Span | None) -> str | None:
        return None if every is None else periods.named(every)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if not self.cap:
            raise ValueError("give `usd`, `tokens` or `requests`")
        if self.is_rate and self.every in (None, periods.MONTH):
            raise ValueError("a rate needs `every`, as a span")
        if self.model and self.per not in (None, "model"):
            raise ValueError('`model` goes only with per="model"')
        return self

    @property
    def cap(self) -> Amount:
        return {metric: most for metric in METRICS if (most := getattr(self, metric)) is not None}

    @property
    def is_rate(self) -> bool:
        return self.on_spent == "wait"

    def placed(self, scope: Scope) -> Self:
        """As given to an agent, a run or a batch. A rate is of no use unless runs share it."""
        scope = "agent" if self.is_rate and scope == "run" else scope
        return self if self.per else self.model_copy(update={"per": "model" if self.model else scope})

    def covers(self, model: str) -> bool:
        return any(fnmatchcase(name, self.model or "*") for name in (model, model.partition(":")[2] or model))

    def account(self, scope: Scope, owner: str) -> str:
        """Such as `user/1d:ada`. The owner may be any text, so it comes last."""
        period = f"rate-{self.every}" if self.is_rate else self.every
        kind = "/".join(str(each) for each in (scope, period, self.name and f"@{self.name}") if each)
        owner = owner if len(owner) <= _LONGEST_OWNER else f"{owner[:_LONGEST_OWNER]}{digest(owner)}"
        return f"{kind}:{owner}" if owner else kind


class RateLimit(Budget, frozen=True):
    """At most so much in any stretch of `every`, across all workers. Calls beyond that wait, holding no slot."""

    every: Span | None = "1m"
    on_spent: Literal["wait"] = "wait"
    alerts: Sequence[_Share] = ()


def scope_of(account: str) -> str:
    return account.partition(":")[0].partition("/")[0]


def is_rate(account: str) -> bool:
    return "/rate-" in account.partition(":")[0]


Budgets: TypeAlias = Budget | Iterable[Budget]


def listed(budgets: Budgets | None, scope: Scope) -> list[Budget]:
    found = [*budgets] if isinstance(budgets, Iterable) and not isinstance(budgets, Budget) else [budgets]
    if budgets is not None and not all(isinstance(each, Budget) for each in found):
        raise UsageError("`budgets` takes a list of Budget and RateLimit, such as [Budget(usd=5)].")
    return [each.placed(scope) for each in found if each]
