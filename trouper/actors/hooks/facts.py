"""The events of hooks. docs/events.md is their reference."""

from typing import Any, Literal

from trouper.actors.runs.facts import RunFact


class HooksCalled(RunFact, frozen=True):
    """Only where hooks are an effect of their own. Those around a call are part of the call."""

    type = "hook.call.before"
    point: str
    ending: dict[str, Any] | None = None
    """How the run would end, if that is what they are asked about."""


class HooksReturned(RunFact, frozen=True):
    type = "hook.call.after"
    point: str
    is_last: bool = False


class HooksLost(RunFact, frozen=True):
    type = "hook.call.lost"
    point: str
    crashed: bool = True


class HookDecided(RunFact, frozen=True):
    """It holds no value that was changed: the next event has the new one, and the old may be a secret."""

    type = "hook.decision"
    hook: str
    point: str
    action: Literal["change", "answer", "retry", "veto", "ask"]
    reason: str = ""
    tool: str | None = None


class HookFailed(RunFact, frozen=True):
    type = "hook.error"
    hook: str
    point: str
    error: str
