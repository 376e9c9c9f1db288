"""What tools and instructions may know about the run that they serve."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from trouper.actors.tools.progress import Progress
from trouper.bus.lanes import Priority

C = TypeVar("C", default=Any)
D = TypeVar("D", default=Any)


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
    priority: Priority = "normal"
    deadline: float | None = None
    """When the run will be stopped, in seconds since the epoch."""
    _on_progress: Callable[[Progress], None] | None = field(default=None, repr=False, compare=False)

    def progress(self, message: str = "", *, done: float | None = None, total: float | None = None) -> None:
        """Say how far the call has got, as a `tool.call.progress` event. Call it at any rate, from any thread."""
        if self._on_progress:
            self._on_progress(Progress.of(message, done, total))
