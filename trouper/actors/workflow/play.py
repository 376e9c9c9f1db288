"""A workflow's function, stepped by hand and not by the event loop.

It is told of outcomes one at a time, in the journal's order, and runs after each until all its branches wait. So it
does the same on every worker, and a replay is no different from the first time.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from trouper.actors.kernel.behavior import Decisions
from trouper.actors.workflow.facts import StepBegun, StepEnded, StepKind
from trouper.errors import UsageError

Routine: TypeAlias = Coroutine[Any, Any, Any]
_MOST_CLOSINGS = 10_000  # A bare `except` in a loop would swallow them for ever.
_FOREIGN = (
    "A workflow may await only its `ctx`. Put other work in `ctx.step`, and use `ctx.gather` and `ctx.sleep` "
    "in place of asyncio's."
)


class Request(NamedTuple):
    id: str
    kind: StepKind
    name: str
    digest: str
    begin: Callable[["Request", float], Decisions]
    crashes: int = 0
    type: Any = Any
    """Of the signal that it waits for."""


class Ending(NamedTuple):
    value: Any
    error: BaseException | None


@dataclass(slots=True, eq=False)
class _Branch:
    routine: Routine
    path: str
    parent: "_Branch | None" = None
    counts: Counter[str] = field(default_factory=Counter)
    branches: list["_Branch"] = field(default_factory=list)
    unfinished: int = 0
    ending: Ending | None = None


class Differs(Exception):
    """The code does not do what the journal says that it did."""


class Play:
    def __init__(self, start: Callable[["Play"], Routine]) -> None:
        self.calls: dict[str, Request] = {}  # Those that have not begun, which may have to wait their turn.
        self.others: dict[str, Request] = {}
        self._waiting: dict[str, tuple[Request, _Branch]] = {}
        self._read = 0
        self._closings = 0
        self._root = self._current = _Branch(start(self), "")
        self._run(self._root, None)

    @property
    def ending(self) -> Ending | None:
        return self._root.ending

    def request(self, id: str) -> Request:
        return self._waiting[id][0]

    def catch_up(self, log: Sequence[StepBegun | StepEnded]) -> None:
        while self._read < len(log):
            if isinstance(entry := log[self._read], StepBegun):
                self._match(entry)
            else:
                self._run(self._waiting.pop(entry.id)[1], entry)
            self._read += 1

    def _match(self, step: StepBegun) -> None:
        asked = self.calls if step.kind == "call" else self.others
        if (request := asked.get(step.id)) is None or request.kind != step.kind:
            instead = ", ".join([*self.calls, *self.others][:5])
            error = self.ending and self.ending.error
            does = f"raises {error!r:.200}" if error else f"asks for {instead}" if instead else "does not ask for it"
            raise Differs(f"The run has taken the step {step.id}, where this code {does}.")
        if request.digest != step.digest:
            raise Differs(f"The run has taken the step {step.id} with other arguments than this code gives it.")
        del asked[step.id]

    def _run(self, first: _Branch, outcome: object) -> None:
        ready = deque([(first, outcome)])
        while ready:
            self._current, outcome = ready.popleft()
            branch = self._current
            with _outside_any_task():
                wanted = _resume(branch, outcome)
            if isinstance(wanted, Request):
                self._waiting[wanted.id] = wanted, branch
                (self.calls if wanted.kind == "call" else self.others)[wanted.id] = wanted
            elif isinstance(wanted, _Fork):
                gather = self.next_id("").replace("#", "")
                branch.branches = [_Branch(each, f"{gather}.{n}/", branch) for n, each in enumerate(wanted.routines)]
                branch.unfinished = len(branch.branches)
                ready += [(each, None) for each in branch.branches]
            elif branch.ending is None:
                ready.appendleft((branch, _Foreign()))
            elif parent := branch.parent:
                parent.unfinished -= 1
                if not parent.unfinished:
                    ready.append((parent, [each.ending for each in parent.branches]))

    # The rest is for the function itself, while it runs.

    def next_id(self, name: str) -> str:
        self._current.counts[name] += 1
        return f"{self._current.path}{name}#{self._current.counts[name]}"

    async def ask(self, request: Request) -> StepEnded:
        ended: StepEnded = await _Wait(self, request)
        return ended

    async def fork(self, routines: Sequence[Routine]) -> list[Ending]:
        return await _Wait(self, _Fork(routines)) if routines else []


class _Foreign(BaseException):
    """Not an Exception, which a loop that tries again would swallow for ever."""


class _Fork(NamedTuple):
    routines: Sequence[Routine]


@dataclass(slots=True)
class _Wait:
    play: Play
    wanted: Request | _Fork

    def __await__(self) -> Generator[Request | _Fork, Any, Any]:
        """A worker that forgets the run closes the function, whose `finally` must then record nothing."""
        try:
            if 0 < self.play._closings < _MOST_CLOSINGS:
                raise GeneratorExit
            return (yield self.wanted)
        except GeneratorExit:
            self.play._closings += 1
            raise


@contextmanager
def _outside_any_task() -> Iterator[None]:
    """Or `asyncio.timeout` in the function would cancel the worker's own task."""
    if task := asyncio.current_task():
        asyncio._leave_task(task.get_loop(), task)
    try:
        yield
    finally:
        if task:
            asyncio._enter_task(task.get_loop(), task)


def _resume(branch: _Branch, outcome: object) -> object:
    try:
        return branch.routine.throw(outcome) if isinstance(outcome, _Foreign) else branch.routine.send(outcome)
    except StopIteration as stop:
        branch.ending = Ending(stop.value, None)
    except _Foreign as foreign:
        branch.ending = Ending(None, UsageError(_FOREIGN).with_traceback(foreign.__traceback__))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # noqa: BLE001 - It is the user's code.
        branch.ending = Ending(None, error)
    return None
