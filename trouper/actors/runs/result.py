"""How a run ends, whichever kind of actor its task was sent to."""

from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel

from trouper.actors.runs.task import lineage
from trouper.bus.address import given_id
from trouper.bus.mail import Note
from trouper.errors import TrouperError
from trouper.providers.messages import Usage
from trouper.providers.output import Output

FinalStatus: TypeAlias = Literal["completed", "failed", "cancelled"]


class Result(BaseModel, frozen=True):
    run_id: str
    status: FinalStatus
    output: Any = None
    error: str | None = None
    cause: str | None = None
    """The `kind` of the `ModelError` behind a failure, such as "auth", "context_overflow" or "budget"."""
    usage: Usage = Usage()
    truncated: bool = False
    """The model ran into its cap on output, so `output` stops short."""

    def typed(self, output: Output | None) -> "Result":
        """With its output made a value of that type. Raises `InvalidOutput`."""
        if output is None or output.is_plain or self.status != "completed":
            return self
        return self.model_copy(update={"output": output.typed(self.output)})

    def as_reply(self) -> dict[str, Any]:
        """What a task's `reply_to` is sent."""
        return {"id": given_id(self.run_id), **self.model_dump()}


class Standing(NamedTuple):
    """One attempt at a task of a group. Each has a note of its own, so a late write cannot undo a later attempt."""

    run_id: str
    result: Result | None

    def topic(self, group: str, number: int) -> str:
        return standing_topic(group, f"{number}.{lineage(self.run_id)[1]}")

    def note(self, group: str, number: int) -> Note:
        return Note(self.topic(group, number), (self.run_id, self.result and self.result.model_dump()))


def standing_topic(group: str, rest: str = ">") -> str:
    return f"standing.{group}.{rest}"


class RunFailed(TrouperError):
    """A run ended without an answer."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        ended = "failed" if self.result.status == "failed" else "was cancelled"
        return f"The run {self.result.run_id} {ended}. {self.result.error or ''}".strip()


class RunWaiting(TrouperError):
    """A script's run waits for a person. It is safely parked: answer, then run it again."""

    def __init__(self, message: str, run_id: str = "") -> None:
        super().__init__(message)
        self.run_id = run_id
