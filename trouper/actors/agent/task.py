"""What goes into a run."""

import json
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Self, TypeAlias

from pydantic import Field, ValidationError

from trouper.actors.tools.context import Origin
from trouper.bus.address import Address
from trouper.errors import Conflict, UsageError, explain
from trouper.providers.messages import Attachment
from trouper.values import check_no_secret, check_size, digest, plain

Attachable: TypeAlias = Attachment | str | PathLike[str]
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
        stored = plain(input, "The input")
        check_no_secret([input, context], "The input or the context")
        try:
            return cls(input=stored, attachments=files, **origin)
        except ValidationError as error:
            raise UsageError(f"The task is not valid. {explain(error)}") from None

    @property
    def fingerprint(self) -> str:
        """Equal for tasks that count as the same when they share an id."""
        files = [each.data or each.url for each in self.attachments]
        return digest(json.dumps([self.input, files, self.user], sort_keys=True))


def id_is_taken(run_id: str) -> Conflict:
    return Conflict(f"The run {run_id} exists, with other input or another user. Submit this under a new id.")


class Claims:
    """Who has a session, and which task has each of its ids."""

    def __init__(self) -> None:
        self.fingerprints: dict[str, str | None] = {}  # None for a run that was cancelled before its task came.
        self.is_opened = False
        self._user: str | None = None

    def add(self, run_id: str, fingerprint: str | None) -> None:
        self.fingerprints[run_id] = self.fingerprints.get(run_id) or fingerprint

    def open(self, user: str | None) -> None:
        if not self.is_opened:
            self.is_opened, self._user = True, user

    def admits(self, user: str | None) -> bool:
        return not self.is_opened or user == self._user

    def check(self, run_id: str, fingerprint: str | None, user: str | None, *, with_user: bool = True) -> None:
        if self.fingerprints.get(run_id) not in (None, fingerprint):
            raise id_is_taken(run_id)
        if with_user and not self.admits(user):
            session = Address.of_run(run_id).session
            raise Conflict(f"The session {session!r} belongs to another user. Use a different session.")
