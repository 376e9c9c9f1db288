"""The events of a workflow's run. docs/events.md is their reference."""

from typing import Any, Literal, TypeAlias

from trouper.actors.runs.facts import RunFact
from trouper.providers.messages import Usage

StepKind: TypeAlias = Literal["call", "run", "sleep", "signal", "approval", "value"]
StepStatus: TypeAlias = Literal["completed", "failed", "expired", "lost"]


class StepBegun(RunFact, frozen=True):
    type = "workflow.step.before"
    id: str
    """Its branch, its name, and how many of that name the branch has had."""
    kind: StepKind
    name: str
    digest: str
    """Of its arguments."""
    until: float | None = None
    child_run: str | None = None
    child_input: Any = None
    is_harmless: bool = True
    """To do again, if it is cut short."""


class StepEnded(RunFact, frozen=True):
    type = "workflow.step.after"
    id: str
    status: StepStatus = "completed"
    """One that is "lost" was cut short, and may have taken effect."""
    value: Any = None
    error: str | None = None
    usage: Usage | None = None


class Signalled(RunFact, frozen=True):
    type = "workflow.signal"
    signal_id: str
    name: str
    value: Any
