"""When to restart what has failed, and when to give up. Supervisors of runs and of processes both go by this."""

from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias

from pydantic import BaseModel, Field, ValidationError

from trouper.errors import UsageError, explain

Strategy: TypeAlias = Literal["one_for_one", "one_for_all"]


class Policy(BaseModel, frozen=True):
    strategy: Strategy
    restarts: int = Field(ge=0)
    within: float = Field(gt=0)
    backoff: float = Field(ge=0, le=86_400)
    max_backoff: float = Field(ge=0, le=86_400)

    @classmethod
    def of(cls, **given: Any) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            raise UsageError(f"The rules for restarting are not valid. {explain(error)}") from None

    def pause(self, earlier: Sequence[float], now: float) -> float | None:
        """How long to wait before one more restart, given when the others began. None if the budget is spent."""
        recent = sum(now - each < self.within for each in earlier)
        return min(self.backoff * (1 << min(recent, 32)), self.max_backoff) if recent < self.restarts else None

    def __str__(self) -> str:
        window = f" in {self.within:g} s" if self.within < float("inf") else ""
        return f"{self.restarts} restart{'s' * (self.restarts != 1)}{window}"
