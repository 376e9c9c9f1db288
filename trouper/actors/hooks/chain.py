"""Calling the hooks of one point in turn, and making one ruling of what they decide."""

import asyncio
import inspect
import logging
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from trouper.actors.hooks.facts import HookDecided, HookFailed
from trouper.actors.hooks.hook import POINTS, Action, Decision, Hook, HookEvent
from trouper.actors.tools.notebook import Pages
from trouper.errors import UsageError, explain
from trouper.loops import in_thread, is_being_cancelled
from trouper.providers.messages import Attachment, Reply, Request
from trouper.values import plain

log = logging.getLogger("trouper")
_LONGEST_REASON = 4000


@dataclass(slots=True)
class Ruling:
    value: Any
    attachments: list[Attachment] = field(default_factory=list)
    action: Action | None = None
    """If it is "answer", that is the value."""
    reason: str = ""
    facts: list[HookDecided | HookFailed] = field(default_factory=list)


class Hooks:
    """An agent's, by point: first the plain ones, then the guards, and last those that only observe."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        ordered = sorted(hooks, key=lambda each: (each.observe, each.guard))
        self._by_point = {point: found for point in POINTS if (found := [h for h in ordered if point in h.points])}

    def __bool__(self) -> bool:
        return bool(self._by_point)

    def at(self, point: str, pages: Pages, tool: str | None = None) -> list[Hook]:
        return [each for each in self._by_point.get(point, ()) if each.applies(pages, tool)]


async def consult(hooks: Sequence[Hook], event: HookEvent) -> Ruling:
    """A veto, a retry or an answer in place of a call ends it for all but observers. A hook that fails has vetoed."""
    ruling = Ruling(event.value, event.attachments)
    for hook in hooks:
        is_over = ruling.action in ("veto", "retry") or (ruling.action == "answer" and event.type.endswith(".before"))
        if is_over and not hook.observe:
            continue
        value = None if ruling.action == "veto" else event.value if ruling.action == "answer" else ruling.value
        about = {name: _copy(each) for name, each in event._about.items()}
        attachments = [] if ruling.action == "veto" else [*ruling.attachments]
        own = replace(event, value=_copy(value), attachments=attachments, _about=about)
        try:
            returned = await _call(hook, own)
            if not hook.observe:
                _heed(ruling, hook, own, value, returned)
        except (Exception, asyncio.CancelledError) as error:
            if is_being_cancelled() and isinstance(error, asyncio.CancelledError):
                raise
            log.debug("The hook %s failed.", hook.name, exc_info=True)
            problem = explain(error)[:_LONGEST_REASON]
            ruling.facts.append(HookFailed(run_id=event.ctx.run_id, hook=hook.name, point=event.type, error=problem))
            if hook.observe or event.tool:  # The run goes on, so its caller would not hear of it.
                log.warning("The hook %s failed at %s: %s", hook.name, event.type, problem)
            if not hook.observe:
                ruling.action, ruling.reason = "veto", f"The hook {hook.name} failed, so nothing passes it. {problem}"
    return ruling


async def _call(hook: Hook, event: HookEvent) -> object:
    try:
        async with asyncio.timeout(hook.timeout) as limit:
            made = hook(event) if hook.is_async else await in_thread(partial(hook, event))
            return await made if inspect.isawaitable(made) else made
    except TimeoutError:
        if limit.expired():
            raise UsageError(f"It took more than {hook.timeout:g} s.") from None
        raise


def _heed(ruling: Ruling, hook: Hook, event: HookEvent, given: object, returned: object) -> None:
    if returned is not None:
        raise UsageError("It returned a value. Change `event.value`, or call `event.veto(...)` or the like.")
    tool = event.tool.name if event.tool else None
    note = partial(HookDecided, run_id=event.ctx.run_id, hook=hook.name, point=event.type, tool=tool)
    decision = event.decision
    if decision and decision.action == "answer" and event.type.endswith(".after") and POINTS[event.type].value:
        event.value, decision = decision.detail, None  # It is the result, which later hooks must see.
    is_changed = event.value != given or event.attachments != ruling.attachments
    if is_changed and ruling.action != "answer" and (decision is None or decision.action == "ask"):
        ruling.value = _checked(POINTS[event.type].value, event.value, given)
        ruling.attachments = [Attachment.model_validate(each) for each in event.attachments]
        ruling.facts.append(note(action="change"))
    if decision:
        _decide(ruling, hook, event, decision)
        ruling.facts.append(note(action=decision.action, reason="" if ruling.action == "answer" else ruling.reason))


def _decide(ruling: Ruling, hook: Hook, event: HookEvent, decision: Decision) -> None:
    if decision.action == "answer":
        ruling.value = _checked("reply" if event.type.startswith("llm.") else "answer", decision.detail, None)
    else:
        unexplained = f"The hook {hook.name} has {'refused this' if decision.action == 'veto' else 'asked for this'}."
        ruling.reason = plain(decision.detail[:_LONGEST_REASON], "The reason") or unexplained
    ruling.action = decision.action


def _checked(name: str | None, value: Any, old: object) -> Any:
    if name == "reply" and isinstance(value, str):
        value = Reply(value, usage=old.usage) if isinstance(old, Reply) else Reply(value)
    if isinstance(value, Reply) and isinstance(old, Reply) and value.thinking != old.thinking:
        value = replace(value, echo=None)  # It signs the old thinking, and may hold it.
    kind = {"request": Request, "reply": Reply, "arguments": dict, "error": str}.get(name or "", object)
    if not isinstance(value, kind):
        raise UsageError(f"The {name} must be a {kind.__name__}, not {type(value).__name__}.")
    return value if isinstance(value, Request | Reply) else plain(value, f"The {name}")


def _copy(value: Any) -> Any:
    """What one hook does to it in place is seen as that hook's change, and never reaches the session's own."""
    if isinstance(value, Request):
        return replace(value, messages=[*value.messages], tools=[*value.tools])
    return deepcopy(value)
