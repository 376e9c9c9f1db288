"""How a run ends, whichever kind of actor its task was sent to."""

from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from trouper.actors.kernel.behavior import Decisions, Fact, Refuse
from trouper.bus.address import Address, given_id
from trouper.bus.lanes import TASK
from trouper.bus.mail import Mail
from trouper.errors import TrouperError
from trouper.providers.messages import Usage

FinalStatus: TypeAlias = Literal["completed", "failed", "cancelled"]


class Result(BaseModel, frozen=True):
    run_id: str
    status: FinalStatus
    output: Any = None
    error: str | None = None
    usage: Usage = Usage()
    truncated: bool = False
    """The model ran into its cap on output, so `output` stops short."""

    def as_reply(self) -> dict[str, Any]:
        """What a task's `reply_to` is sent."""
        return {"id": given_id(self.run_id), **self.model_dump()}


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


class RunFact(Fact, frozen=True):
    run_id: str = Field(exclude=True)


class Ended(RunFact, frozen=True):
    status: FinalStatus
    output: Any = None
    error: str | None = None
    usage: Usage = Usage()
    truncated: bool = False
    accepted: bool = True
    """False if the run has no earlier event: it was refused, or cancelled before its task arrived."""
    fingerprint: str | None = None
    """Of the task, if it has come. One that was refused keeps its id like any other."""

    @property
    def result(self) -> Result:
        return Result(**{field: getattr(self, field) for field in Result.model_fields})


class Finished(Ended, frozen=True):
    type = "agent.run.after"


class Errored(Ended, frozen=True):
    type = "agent.run.error"


def refuse(address: Address, mail: Mail, error: TrouperError, fingerprint: str | None = None) -> Decisions:
    """If the mail is a task, whoever waits for its run must see it end."""
    yield Refuse(mail, error)
    if mail.kind == TASK:
        run_id = address.run_id(mail.id)
        yield Errored(run_id=run_id, status="failed", error=str(error), accepted=False, fingerprint=fingerprint)
