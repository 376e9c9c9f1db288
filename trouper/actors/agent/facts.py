"""The events that an agent adds to those of any run. docs/events.md is their reference."""

from typing import Any

from pydantic import BaseModel, Field

from trouper import patch
from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs.facts import RunFact
from trouper.actors.tools.tool import ToolSpec
from trouper.errors import ModelError
from trouper.providers.messages import Finish, ToolCall, Usage


class ModelCalled(RunFact, frozen=True):
    type = "llm.call.before"
    model: str
    step: int
    summarises: bool = False


class ModelSaid(RunFact, frozen=True):
    type = "llm.call.delta"
    is_stored = False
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
    saw_all: bool = True
    """False if the prompt was not the conversation as it stands, whose size `usage` then does not tell."""


class ModelFailed(RunFact, frozen=True):
    """The call's deltas are withdrawn, but for `kept`, which stays in the session marked as interrupted."""

    type = "llm.call.error"
    error: str
    retry_at: float | None = None
    crashed: bool = False
    kept: str = ""
    cause: str = ModelError.kind
    transient: bool = False
    retry_after: float | None = None
    fall_to: int | None = None
    """The place of the model that is asked next, at once."""
    usage: Usage | None = None
    feedback: str | None = None
    """What the model is told, if a hook or a strategy has turned its reply down."""
    window: tuple[str, int] | None = None
    """The model and the tokens that it is now thought to take, if the step is tried again with less."""
    growth: int = 0
    """By how many tokens the prompt grew after it was reserved for."""
    cut_at: int = 0
    """The cap on output that was set for a budget's sake, if the reply ran into it."""

    def as_error(self) -> ModelError:
        return ModelError.of_kind(self.cause)(self.error, transient=self.transient, retry_after=self.retry_after)


class OutputRejected(RunFact, frozen=True):
    """The answer does not fit the output type, and the model is told so."""

    type = "llm.output.error"
    error: str


class Compacting(RunFact, frozen=True):
    """The messages before `until` are to go. Unless they are summed up first, they have gone."""

    type = "history.cut"
    until: int
    clip: int | None
    summarises: bool
    draft: tuple[int, str] = Field(default=(0, ""), exclude=True)
    """How many characters of them have been summed up so far, and as what."""


class Summarised(RunFact, frozen=True):
    type = "history.summary.after"
    summary: str
    usage: Usage
    reached: int | None = None
    """If not all fitted one request: how many characters this sums up. The next request goes on from there."""


class SummaryFailed(RunFact, frozen=True):
    """Nothing is cut."""

    type = "history.summary.error"
    error: str
    usage: Usage | None = None


class PagesChanged(Fact, frozen=True):
    type = "session.changed"
    patch: list[patch.Change]


class Steered(RunFact, frozen=True):
    """The input of the queued run `by` joins this one's conversation, and that run will end as this one does."""

    type = "agent.step.steered"
    by: str


class Plan(BaseModel, frozen=True):
    """The call that a reservation is for. Tokens are counted only if some budget counts them."""

    model: str
    place: int
    input_tokens: int | None = None
    least_output: int = 0
    most_output: int = 0


class ReservationAsked(RunFact, frozen=True):
    type = "reservation.before"
    hold: str
    budget: str
    plan: Plan


class ReservationGranted(RunFact, frozen=True):
    type = "reservation.after"
    budget: str
    share: float
    until: float


class ReservationQueued(RunFact, frozen=True):
    type = "reservation.queued"
    budget: str


class ReservationReturned(RunFact, frozen=True):
    """These grants are given back, to be asked for again."""

    type = "reservation.returned"
    budgets: list[str]
    were_stale: bool = False


class ReservationClosed(RunFact, frozen=True):
    type = "reservation.closed"
    retry_at: float | None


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


class ToolScreened(CallFact, frozen=True):
    type = "tool.call.screened"
    arguments: dict[str, Any] | None
    """If hooks have changed them."""
    ask: str | None
    """Why a person must approve."""


class ToolRetried(CallFact, frozen=True):
    type = "tool.call.retrying"
    is_harmless: bool
    """Otherwise an approval covers one attempt only."""


class ToolReturned(CallFact, frozen=True):
    type = "tool.call.after"
    result: Any
    final: bool


class ToolFailed(CallFact, frozen=True):
    type = "tool.call.error"
    error: str
    unfinished: bool = False
    """The run stopped first, and a retry of the run may safely make the call."""


class ToolProgressed(CallFact, frozen=True):
    type = "tool.call.progress"
    message: str
    done: float | None
    total: float | None


class ToolLost(CallFact, frozen=True):
    """A crash left the call in doubt."""

    type = "tool.call.lost"


class ApprovalAsked(CallFact, frozen=True):
    type = "approval.before"
    request_id: str
    arguments: dict[str, Any] | str
    in_doubt: bool
    reason: str | None = None
    expires: float | None = None
    parameters: dict[str, Any] | None = None
    """The schema that edited arguments must fit."""


class ApprovalGiven(CallFact, frozen=True):
    type = "approval.after"
    request_id: str
    approved: bool
    reason: str | None
    decision_id: str
    by: str | None = None
    arguments: dict[str, Any] | None = None
    answer: str | None = None


class ApprovalExpired(CallFact, frozen=True):
    type = "approval.error"
    request_id: str
