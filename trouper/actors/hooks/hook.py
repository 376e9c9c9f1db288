"""`@hook`: a function that is called at points in a run's life, and may decide what happens there."""

import inspect
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, TypeAlias

from trouper.actors.tools.context import Context
from trouper.actors.tools.notebook import Pages
from trouper.actors.tools.tool import ToolSpec
from trouper.errors import UsageError
from trouper.providers.messages import Attachment
from trouper.values import accepts

log = logging.getLogger("trouper")
Action: TypeAlias = Literal["answer", "retry", "veto", "ask"]
Locate: TypeAlias = Callable[[str, dict[str, Any]], dict[str, Any]]


class Point(NamedTuple):
    value: str | None
    """What the event's value is called there."""
    actions: tuple[Action, ...] = ()


POINTS = {
    "agent.run.before": Point("input", ("answer", "veto")),
    "agent.run.after": Point("output", ("answer", "retry", "veto")),
    "agent.run.error": Point("error", ("answer",)),
    "agent.step.before": Point(None, ("answer", "veto")),
    "agent.step.after": Point(None, ("answer", "veto")),
    "agent.step.error": Point("error", ("answer",)),
    "llm.call.before": Point("request", ("answer", "veto")),
    "llm.call.after": Point("reply", ("answer", "retry", "veto")),
    "llm.call.error": Point("error", ("answer", "retry", "veto")),
    "tool.call.before": Point("arguments", ("answer", "veto", "ask")),
    "tool.call.after": Point("result", ("answer", "retry", "veto")),
    "tool.call.error": Point("error", ("answer", "retry")),
    **{f"memory.call.{when}": Point("value", ("answer", "veto")) for when in ("before", "after", "error")},
    **{f"checkpoint.{when}": Point("events") for when in ("before", "after", "error")},
}


class Decision(NamedTuple):
    action: Action
    detail: Any
    """The answer, or the reason."""


def _named(name: str) -> Any:
    def read(self: "HookEvent") -> Any:
        return self.value if POINTS[self.type].value == name else self._about.get(name)

    def write(self: "HookEvent", value: object) -> None:
        if POINTS[self.type].value != name:
            raise UsageError(f"`{name}` cannot be changed at {self.type}.")
        self.value = value

    return property(read, write)


@dataclass(slots=True)
class HookEvent:
    """What a hook is given. To change the request or the result, change `value`, by that name or by its own."""

    type: str
    ctx: Context
    value: Any = None
    tool: ToolSpec | None = None
    step: int = 0
    attachments: list[Attachment] = field(default_factory=list)
    """Of the input, at `agent.run.before`. They may be changed too."""
    may_retry: bool = False
    """At `agent.run.after`: the answer is the model's, and the run's limits leave room to act on a retry."""
    decision: Decision | None = None
    _about: dict[str, Any] = field(default_factory=dict, repr=False)
    _locate: Locate = field(default=lambda _, given: given, repr=False)

    input = _named("input")
    output = _named("output")
    request = _named("request")
    reply = _named("reply")
    arguments = _named("arguments")
    result = _named("result")
    error = _named("error")
    events = _named("events")

    @property
    def located_arguments(self) -> dict[str, Any]:
        """With the paths that a plugin's tool takes from a folder of its own made absolute."""
        return self._locate(self.tool.name if self.tool else "", self.arguments)

    def answer(self, value: object) -> None:
        """In place of the run, the model or the tool."""
        self._decide("answer", value)

    def retry(self, reason: str = "") -> None:
        """Have the call made again. The model is told the reason, if its answer is the cause."""
        self._decide("retry", str(reason))

    def veto(self, reason: str = "") -> None:
        """A tool's call is refused, and the model is told why. Anywhere else the run fails."""
        self._decide("veto", str(reason))

    def ask(self, reason: str = "") -> None:
        """Have a person approve the tool's call."""
        self._decide("ask", str(reason))

    def _decide(self, action: Action, detail: object) -> None:
        if action not in POINTS[self.type].actions:
            raise UsageError(f"A hook cannot {action} at {self.type}.")
        if self.decision is None or self.decision.action != "veto":  # Nothing lifts a veto.
            self.decision = Decision(action, detail)


@dataclass(frozen=True, slots=True)
class Hook:
    function: Callable[[HookEvent], object]
    name: str
    points: frozenset[str]
    tools: tuple[str, ...] = ("*",)
    observe: bool = False
    guard: bool = False
    timeout: float = 30
    when: Callable[[Pages], bool] | None = None
    """Whether it is switched on, going by the session's pages."""
    check: Callable[[Mapping[str, ToolSpec], Locate], None] | None = None
    """Given an agent's tools, it raises `UsageError` if it could never do what it is for."""

    def __call__(self, event: HookEvent) -> object:
        return self.function(event)

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def applies(self, pages: Pages, tool: str | None) -> bool:
        is_for_tool = tool is None or any(fnmatchcase(tool, each) for each in self.tools)
        return is_for_tool and (self.when is None or self.when(pages))

    def only(self, when: Callable[[Pages], bool]) -> "Hook":
        before = self.when
        return replace(self, when=(lambda pages: before(pages) and when(pages)) if before else when)


def hook(
    *globs: str,
    tools: str | list[str] | tuple[str, ...] | set[str] | None = None,
    name: str | None = None,
    observe: bool = False,
    guard: bool = False,
    timeout: float = 30,
) -> Callable[[Callable[[HookEvent], object]], Hook]:
    """Make a hook of a function that takes a `HookEvent`. A plain `def` runs in a thread.

    Args:
        globs: the points, such as "tool.call.before", "llm.call.*" or "*.error".
        tools: globs. The hook is then called only for those tools' calls.
        observe: it only looks. It changes nothing, holds back no text, and blocks nothing if it fails.
        guard: it comes after those that are not, and so has the last word.
        timeout: seconds, after which it has failed.
    """
    if not globs or not all(isinstance(each, str) for each in globs):
        raise UsageError('A hook names its points, as in @hook("tool.call.before").')
    for glob in globs:
        if not any(fnmatchcase(point, glob) for point in POINTS):
            raise UsageError(f"No point matches {glob!r}. The points are {', '.join(POINTS)}.")
    points = {each for each in POINTS if any(fnmatchcase(each, glob) for glob in globs)}
    if tools is not None and not (points := {each for each in points if each.startswith("tool.")}):
        raise UsageError("A hook with `tools` must be on tool.call.before, tool.call.after or tool.call.error.")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"A hook's `timeout` must be a number of seconds above zero, not {timeout!r}.")
    names = ("*",) if tools is None else tuple(tools) if isinstance(tools, list | tuple | set) else (tools,)
    if not all(isinstance(each, str) for each in names):
        raise UsageError(f'A hook\'s `tools` are names or globs, as in tools=["write_*"], not {tools!r:.60}.')

    def make(function: Callable[[HookEvent], object]) -> Hook:
        if not (callable(function) and accepts(function, 1)):
            raise UsageError(f"A hook is a function of one argument, the event, and not {function!r:.80}.")
        called = name or str(getattr(function, "__name__", type(function).__name__))
        return Hook(function, called, frozenset(points), names, observe, guard, timeout)

    return make


def check_spelling(globs: Sequence[str], tools: Collection[str], owner: str) -> None:
    """Agents share guards, so one may name a tool that is not there. A slip of the pen must not switch it off."""
    missed = [name for name in tools if not any(fnmatchcase(name, each) for each in globs)]
    for glob in (each for each in globs if not any(fnmatchcase(name, each) for name in tools)):
        if meant := next((name for name in missed if _bare(name) == _bare(glob)), None):
            raise UsageError(f"{owner} is for {glob!r}, but the tool is spelt {meant!r}. Correct it, or name both.")
        if close := get_close_matches(glob, missed, 1, 0.85):
            log.warning("%s is for %r, which is not among the tools. Is %r meant?", owner, glob, close[0])


def _bare(name: str) -> str:
    return re.sub(r"[_-]", "", name).lower()
