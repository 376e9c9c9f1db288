"""What tools, hooks and instructions may know about the run that they serve."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias

from typing_extensions import TypeVar

from trouper.actors.tools.notebook import INSTRUCTIONS, STATE, Notebook
from trouper.actors.tools.progress import Progress
from trouper.bus.lanes import Priority
from trouper.errors import UsageError
from trouper.providers.messages import Message
from trouper.values import digest

C = TypeVar("C", default=Any)
D = TypeVar("D", default=Any)
S = TypeVar("S", default=Any)
Recall: TypeAlias = Callable[[], Awaitable[list[Message]]]


class Types(NamedTuple):
    """As an agent declares them."""

    context: Any = Any
    state: Any = Any


@dataclass(slots=True)
class Context(Generic[C, D, S]):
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
    _notebook: Notebook | None = field(default=None, repr=False, compare=False)
    _recall: Recall | None = field(default=None, repr=False, compare=False)

    def progress(self, message: str = "", *, done: float | None = None, total: float | None = None) -> None:
        """Say how far the call has got, as a `tool.call.progress` event. Call it at any rate, from any thread."""
        if self._on_progress:
            self._on_progress(Progress.of(message, done, total))

    @property
    def state(self) -> S:
        """The session's, as the agent's `state` type. Changes are stored with the call's result, if it succeeds."""
        state: S = self._book.open(STATE)
        return state

    @state.setter
    def state(self, state: S) -> None:
        self._book.write(STATE, state)

    def page(self, name: str) -> dict[str, Any]:
        """JSON that the session keeps under a name, as `state` is kept. It is for plugins."""
        page: dict[str, Any] = self._book.open(name)
        return page

    def instruct(self, text: str) -> None:
        """Add to the instructions, for the rest of the session."""
        self.page(INSTRUCTIONS)[digest(text)] = text

    async def history(self) -> list[Message]:
        """The session's whole conversation, from the journal: with what the model no longer sees, and uncut."""
        if self._recall is None:
            raise UsageError("Only a tool that runs beside its agent can read the session's history.")
        return await self._recall()

    @property
    def _book(self) -> Notebook:
        if self._notebook is None:
            raise UsageError("An isolated tool cannot reach the session's state. Pass it what it needs as arguments.")
        return self._notebook
