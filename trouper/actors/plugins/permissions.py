"""Permission policies: which tool calls go ahead, which wait for a person, and which are refused.

The strictest verdict wins, within a policy and between policies. To allow is only not to object.
"""

import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, TypedDict, Unpack
from urllib.parse import unquote, urlsplit

from trouper.actors.hooks.hook import Hook, HookEvent, Locate, check_spelling, hook
from trouper.actors.plugins.locations import PathPattern, Url, UrlPattern
from trouper.actors.plugins.places import Kind, Place, places_in, sample_of
from trouper.actors.tools.tool import ToolSpec
from trouper.errors import UsageError
from trouper.loops import in_thread
from trouper.values import accepts

Action: TypeAlias = Literal["allow", "ask", "deny"]
Judge: TypeAlias = Callable[[HookEvent], Action | Awaitable[Action | None] | None]
Texts: TypeAlias = str | PathLike[str] | Iterable[str | PathLike[str]]
_BY_STRICTNESS = ("allow", "ask", "deny")


class Verdict(NamedTuple):
    action: Action
    reason: str = ""


class Conditions(TypedDict, total=False):
    path: Texts | None
    url: Texts | None
    argument: Texts | None
    reason: str


class Rule:
    def __init__(
        self,
        action: Action,
        tools: Texts,
        *,
        path: Texts | None = None,
        url: Texts | None = None,
        argument: Texts | None = None,
        reason: str = "",
    ) -> None:
        self.verdict = Verdict(action, reason)
        self._tools = _texts(tools, "tools")
        self._paths = [PathPattern(each) for each in _texts(path, "path")]
        self._urls = [UrlPattern(each) for each in _texts(url, "url")]
        self._arguments = _texts(argument, "argument")
        self.is_about_places = bool(self._paths or self._urls)
        if bad := [each for each in self._tools if not re.fullmatch(r"[\w*?!\[\]-]+", each)]:
            raise UsageError(f"No tool can be named {bad[0]!r}. Give several as a list, and places as `path` or `url`.")
        if self._arguments and not self.is_about_places:
            raise UsageError("A rule with `argument` needs a `path` or a `url` to compare it with.")

    def __iter__(self) -> Iterator[Hook]:
        """On its own, among an agent's hooks."""
        if self.verdict.action == "allow":
            raise UsageError('An allow does nothing on its own. Put it in Policy(allow(...), default="ask").')
        return iter(Policy(self, default="allow"))

    def check(self, tools: Mapping[str, ToolSpec], locate: Locate) -> None:
        owner = f"The rule to {self.verdict.action}"
        check_spelling(self._tools, tools, owner)
        for spec in (tools[name] for name in self._tools if name in tools and self.is_about_places):
            sample = sample_of(spec.parameters)
            if sample is not None and not places_in(locate(spec.name, sample), spec.parameters, self._arguments):
                raise UsageError(
                    f"{owner} would find no path or URL in a call of {spec.name}. "
                    f"Give as its `argument` the one that holds it: {', '.join(sample) or 'the tool has none'}."
                )

    def matches(self, event: HookEvent, root: Path) -> bool:
        if not (event.tool and any(fnmatchcase(event.tool.name, each) for each in self._tools)):
            return False
        if not self.is_about_places:
            return True
        kind: Kind = "either" if self._paths else "url"
        places = places_in(event.located_arguments, event.tool.parameters, self._arguments, kind)
        if self.verdict.action == "allow":
            return bool(places) and all(self._holds(each, root) for each in places)
        return any(self._touches(each, root) for each in places)

    def _holds(self, place: Place, root: Path) -> bool:
        try:
            if _is_url(place) and not _is_file(place):
                return any(each.holds(Url.read(place.text)) for each in self._urls)
            return all(any(each.holds([path], root) for each in self._paths) for path in _paths(place, root))
        except ValueError:
            return False

    def _touches(self, place: Place, root: Path) -> bool:
        try:
            if _is_url(place) and any(each.touches(Url.read(place.text)) for each in self._urls):
                return True
            if place.kind == "url" and not _is_file(place):
                return False
            return any(each.touches([*_paths(place, root), root / place.text], root) for each in self._paths)
        except ValueError:  # Nobody can say where it leads.
            return True


def _is_file(place: Place) -> bool:
    return place.text.lstrip()[:5].lower() == "file:"


def _is_url(place: Place) -> bool:
    return place.kind == "url" or bool(re.match(r"\s*[A-Za-z][\w+.-]*://", place.text))


def _paths(place: Place, root: Path) -> set[Path]:
    """All that a tool may take it to mean."""
    text = unquote(urlsplit(place.text.strip()).path) if _is_file(place) else place.text
    home = os.path.expanduser  # Path's own raises if there is no such user.
    return {root / home(folder) / home(each) for folder in ("", *place.folders) for each in (text, text.strip())}


def _texts(given: Texts | None, what: str) -> list[str]:
    if given is None:
        return []
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = [os.fspath(each).strip() if isinstance(each, str | PathLike) else "" for each in items]
    if not (texts and all(texts)):
        raise UsageError(f"A rule's `{what}` must be text or a list of texts, none empty, and not {given!r:.60}.")
    return texts


def allow(tools: Texts = "*", **conditions: Unpack[Conditions]) -> Rule:
    """With a `path` or a `url`, the call must have one, and all that it has must match."""
    return Rule("allow", tools, **conditions)


def ask(tools: Texts = "*", **conditions: Unpack[Conditions]) -> Rule:
    """With a `path` or a `url`, one match is enough."""
    return Rule("ask", tools, **conditions)


def deny(tools: Texts = "*", **conditions: Unpack[Conditions]) -> Rule:
    """With a `path` or a `url`, one match is enough. The model is told the `reason`."""
    return Rule("deny", tools, **conditions)


_MAKERS: tuple[object, ...] = (allow, ask, deny)


class Policy:
    """It goes in `Agent(hooks=[...])`.

    Args:
        rules: also policies, and functions from the event to "allow", "ask", "deny" or None. Their order is free.
        default: for a call on which no rule has a verdict. It may be a policy or a function.
        root: where relative paths begin, in rules and in calls. By default, the working folder.
    """

    def __init__(
        self,
        *rules: "Rule | Policy | Judge",
        default: "Action | Policy | Judge",
        root: str | PathLike[str] | None = None,
        name: str = "permissions",
    ) -> None:
        for each in (*rules, *([] if default in _BY_STRICTNESS else [default])):
            if each in _MAKERS or not (isinstance(each, Rule | Policy) or (callable(each) and accepts(each, 1))):
                raise UsageError(
                    f"A policy takes rules, policies and functions of the event, and as its default also "
                    f'"allow", "ask" or "deny". It cannot take {each!r:.60}.'
                )
        self.name = name
        self._rules = rules
        self._default = default
        self._root = Path(root or "").expanduser()

    def __repr__(self) -> str:
        return f"Policy({self.name!r})"

    def __iter__(self) -> Iterator[Hook]:
        if self._rules or self._default != "allow":  # A hook that never objects would only cost appends.
            yield replace(hook("tool.call.before", name=self.name, guard=True)(self._enforce), check=self.check)

    def check(self, tools: Mapping[str, ToolSpec], locate: Locate) -> None:
        for each in (*self._rules, self._default):
            if isinstance(each, Rule | Policy):
                each.check(tools, locate)

    async def _enforce(self, event: HookEvent) -> None:
        action, reason = await self._verdict(event, Path.cwd())
        if action == "deny":
            event.veto(reason or "The permission policy does not allow this call.")
        elif action == "ask":
            event.ask(reason or "The permission policy asks for approval.")

    async def _verdict(self, event: HookEvent, root: Path) -> Verdict:
        root /= self._root
        if verdicts := [found for each in self._rules if (found := await self._by(each, event, root))]:
            return max(verdicts, key=lambda each: _BY_STRICTNESS.index(each.action))
        if isinstance(self._default, str):
            return Verdict(self._default)
        return await self._by(self._default, event, root) or Verdict("deny")

    @staticmethod
    async def _by(rule: "Rule | Policy | Judge", event: HookEvent, root: Path) -> Verdict | None:
        if isinstance(rule, Policy):
            return await rule._verdict(event, root)
        if isinstance(rule, Rule):
            matches = partial(rule.matches, event, root)  # Following links reads the disk.
            return rule.verdict if (await in_thread(matches) if rule.is_about_places else matches()) else None
        made = rule(event) if inspect.iscoroutinefunction(rule) else await in_thread(partial(rule, event))
        action = await made if inspect.isawaitable(made) else made
        if action not in (None, *_BY_STRICTNESS):
            raise UsageError(
                f'A policy\'s function returns "allow", "ask", "deny" or None, not {type(action).__name__}.'
            )
        return action and Verdict(action)


async def _unless_it_reads(event: HookEvent) -> Action:
    return "allow" if event.tool and event.tool.read_only else "ask"


allow_all = Policy(default="allow", name="allow_all")
always_ask = Policy(default="ask", name="always_ask")
ask_for_writes = Policy(default=_unless_it_reads, name="ask_for_writes")
