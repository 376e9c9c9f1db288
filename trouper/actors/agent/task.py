"""What goes into a run, and what comes out."""

import json
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal, Self, TypeAlias

from pydantic import BaseModel, Field, ValidationError

from trouper.actors.tools.context import Origin
from trouper.bus.address import given_id
from trouper.errors import Conflict, TrouperError, UsageError, explain
from trouper.providers.messages import Attachment, Usage
from trouper.values import check_size, digest, plain

Attachable: TypeAlias = Attachment | str | PathLike[str]
FinalStatus: TypeAlias = Literal["completed", "failed", "cancelled"]
CANCEL, DECIDE = "cancel", "decide"


class Task(Origin, frozen=True, extra="forbid"):
    input: Any
    attachments: list[Attachment] = Field(default_factory=list)

    @classmethod
    def of(
        cls,
        input: object,
        attachments: Iterable[Attachable] = (),
        user: str | None = None,
        labels: Mapping[str, str] | None = None,
        context: object = None,
    ) -> Self:
        if isinstance(attachments, Attachment | str | PathLike):
            attachments = [attachments]
        files = [each if isinstance(each, Attachment) else Attachment.load(each) for each in attachments]
        check_size(sum(each.size for each in files), "The size of the attachments")
        origin = plain({"user": user, "labels": labels or {}, "context": context}, "The context")
        try:
            return cls(input=plain(input, "The input"), attachments=files, **origin)
        except ValidationError as error:
            raise UsageError(f"The task is not valid. {explain(error)}") from None

    @property
    def fingerprint(self) -> str:
        """Equal for tasks that count as the same when they share an id."""
        files = [each.data or each.url for each in self.attachments]
        return digest(json.dumps([self.input, files, self.user], sort_keys=True))


def id_is_taken(run_id: str) -> Conflict:
    return Conflict(f"The run {run_id} exists, with other input or another user. Submit this under a new id.")


def session_is_taken(session: str | None) -> Conflict:
    return Conflict(f"The session {session!r} belongs to another user. Use a different session.")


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
