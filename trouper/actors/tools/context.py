"""What tools and instructions may know about the run that they serve."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic

from pydantic import BaseModel
from typing_extensions import TypeVar

C = TypeVar("C", default=Any)
D = TypeVar("D", default=Any)


class Origin(BaseModel, frozen=True):
    """Whom a run is for. It is journaled, and hidden from the model."""

    user: str | None = None
    labels: dict[str, str] = {}
    context: Any = None


@dataclass(frozen=True, slots=True)
class Context(Generic[C, D]):
    """Annotate a tool's parameter with this to be given one. `Context[Shop]` gives `context` as a `Shop`."""

    run_id: str
    session: str | None
    user: str | None
    labels: Mapping[str, str]
    context: C
    deps: D
    """What the worker's `lifespan` yielded."""
    idempotency_key: str
    """The same on every attempt at one call, and different for every other call."""
