"""The events in an agent's journal. docs/events.md is their reference."""

from typing import Any, Literal

from trouper.actors.runs import RunFact
from trouper.actors.tools.context import Origin
from trouper.actors.tools.tool import ToolSpec
from trouper.providers.messages import Attachment, Finish, ToolCall, Usage


class Accepted(RunFact, Origin, frozen=True):
    input: Any
    attachments: list[Attachment]
    fingerprint: str
    reply_to: str | None


class RunQueued(Accepted, frozen=True):
    type = "agent.run.queued"


class RunStarted(Accepted, frozen=True):
    type = "agent.run.before"
    deadline: float | None


class RunSkipped(Accepted, frozen=True):
    """The task has come after its cancel."""

    type = "agent.run.skipped"


class RunJoined(RunFact, frozen=True):
    """The same task came again, from someone else who wants the answer."""

    type = "agent.run.joined"
    reply_to: str


class RunStopping(RunFact, frozen=True):
    """A stop is requested. The run ends once its calls have stopped, or at `until`."""

    type = "agent.run.stopping"
    status: Literal["cancelled", "failed"]
    reason: str | None
    until: float


class ModelCalled(RunFact, frozen=True):
    type = "llm.call.before"
    model: str
    step: int


class ModelSaid(RunFact, frozen=True):
    """Announced, and never stored."""

    type = "llm.call.delta"
    text: str
    offset: int


class ModelReplied(RunFact, frozen=True):
    type = "llm.call.after"
    text: str
    thinking: str
    tool_calls: list[ToolCall]
    usage: Usage
    finish: Finish
    echo: dict[str, Any] | None


class ModelFailed(RunFact, frozen=True):
    """The call's deltas are withdrawn, but for `kept`, which stays in the session marked as interrupted."""

    type = "llm.call.error"
    error: str
    retry_at: float | None = None
    crashed: bool = False
    kept: str = ""


class ToolsRequested(RunFact, frozen=True):
    type = "tool.list.before"
    toolset: str


class ToolsListed(RunFact, frozen=True):
    type = "tool.list.after"
    toolset: str
    tools: list[ToolSpec] | None
    """None if they are as this session last saw them."""


class CallFact(RunFact, frozen=True):
    id: str
    tool: str


class ToolCalled(CallFact, frozen=True):
    type = "tool.call.before"
    arguments: dict[str, Any] | str
    toolset: str | None


class ToolReturned(CallFact, frozen=True):
    type = "tool.call.after"
    result: Any
    final: bool


class ToolFailed(CallFact, frozen=True):
    type = "tool.call.error"
    error: str


class ToolLost(CallFact, frozen=True):
    """A crash left the call in doubt."""

    type = "tool.call.lost"


class ApprovalAsked(CallFact, frozen=True):
    type = "approval.before"
    request_id: str
    arguments: dict[str, Any] | str
    in_doubt: bool


class ApprovalGiven(CallFact, frozen=True):
    type = "approval.after"
    request_id: str
    approved: bool
    reason: str | None
    decision_id: str
