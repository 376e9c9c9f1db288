"""What goes into a run."""

import json
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from trouper.actors.budgets.budget import Budget, Budgets, listed
from trouper.bus.address import Address, check_name, given_id
from trouper.bus.lanes import CONTROL, Priority
from trouper.bus.mail import Letter, Mail
from trouper.errors import Conflict, UsageError, explain
from trouper.providers.messages import Attachment
from trouper.providers.options import SECRET_HEADER, Options
from trouper.providers.output import Output
from trouper.values import check_no_secret, check_size, digest, plain

Attachable: TypeAlias = Attachment | str | PathLike[str]
IfBusy: TypeAlias = Literal["queue", "reject", "interrupt", "steer"]
CANCEL, EXPIRE, PAUSE, RESUME = "cancel", "expire", "pause", "resume"
_RETRY = re.compile(r"retry-([0-9a-f]{12})-(\d{1,9})")
_END_OF_TIME = 7_258_118_400  # The year 2200. The broker's timers overflow not far beyond.
Moment: TypeAlias = Annotated[float, Field(gt=0, lt=_END_OF_TIME)]


def _canonical(run_id: str) -> str:
    return Address.of_run(run_id).run_id(given_id(run_id))


def _without_keys(options: Options) -> Options:
    if secret := next(filter(SECRET_HEADER.search, options.headers or ()), None):
        raise ValueError(f"a run's options are stored, so give the header {secret!r} to the Model instead")
    return options


class Origin(BaseModel, frozen=True):
    """Whom a run is for, and how soon. It is journaled, inherited by children, and hidden from the model."""

    user: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    context: Any = None
    priority: Priority = "normal"
    deadline: Moment | None = None


class Brief(Origin, frozen=True):
    """The fields of a task, which the events that accept it repeat."""

    input: Any
    attachments: list[Attachment] = Field(default_factory=list)
    not_before: Moment | None = None
    model: str | list[str] | None = None
    """In place of the agent's."""
    model_options: Annotated[Options, AfterValidator(_without_keys)] | None = None
    output_schema: dict[str, Any] | None = None
    budgets: list[Budget] = Field(default_factory=list)
    skills: list[str] = Field(default_factory=list)
    """Loaded for this run, without the model's asking."""
    if_busy: IfBusy = "queue"
    parent: Annotated[str, AfterValidator(_canonical)] | None = None
    """The run that is told the result."""
    depth: int = 0
    """How many runs are above it."""
    group: tuple[Annotated[str, AfterValidator(check_name)], Annotated[int, Field(ge=0, lt=2**32)]] | None = None
    """A group's id, and this task's number in it."""
    batch: str | None = None
    """The group that its parent is in."""
    retry_of: str | None = None
    """The run, or the dead letter, of which this is the next attempt."""


class Task(Brief, frozen=True, extra="forbid"):
    @classmethod
    def of(
        cls,
        input: object,
        attachments: Iterable[Attachable] = (),
        user: str | None = None,
        labels: Mapping[str, str] | None = None,
        context: object = None,
        output: Any = None,
        budgets: Budgets | None = None,
        **more: Any,
    ) -> Self:
        if isinstance(attachments, Attachment | str | PathLike):
            attachments = [attachments]
        files = [each if isinstance(each, Attachment) else Attachment.load(each) for each in attachments]
        check_size(sum(each.size for each in files), "The size of the attachments")
        origin = plain({"user": user, "labels": labels or {}, "context": context}, "The context")
        stored = plain(input, "The input")
        check_no_secret([input, context], "The input or the context")
        if output is not None:
            more["output_schema"] = plain(Output.of(output).schema, "The output type")
        if budgets is not None:
            more["budgets"] = listed(budgets, "run")
        if (model := more.get("model")) is not None and not all(isinstance(each, str) for each in _listed(model)):
            raise UsageError(
                "A run's `model` is stored, so it must be a name. For a Model, use agent.replace(model=...)."
            )
        if isinstance(options := more.get("model_options"), Mapping):
            more["model_options"] = Options.of(options)
        try:
            return cls(input=stored, attachments=files, **origin, **more)
        except ValidationError as error:
            raise UsageError(f"The task is not valid. {explain(error)}") from None

    @property
    def fingerprint(self) -> str:
        """Equal for tasks that count as the same when they share an id."""
        files = [each.data or each.url for each in self.attachments]
        return digest(json.dumps([self.input, files, self.user], sort_keys=True))


def _listed(one_or_more: object) -> list[object]:
    return [*one_or_more] if isinstance(one_or_more, list | tuple) else [one_or_more]


def order(kind: str, run_id: str) -> Letter:
    """A cancel, or the like."""
    return Letter(Address.of_run(run_id), CONTROL, Mail(kind, given_id(run_id), {}))


def lineage(run_id: str) -> tuple[str, int]:
    """What all the attempts at one task have in common, and which of them this is."""
    retry = _RETRY.fullmatch(given_id(run_id))
    return (retry[1], int(retry[2])) if retry else (digest(run_id)[:12], 1)


def retry_id(run_id: str) -> str:
    """The id of the next attempt. There is only one, so retrying twice retries once."""
    root, attempt = lineage(run_id)
    return f"retry-{root}-{attempt + 1}"


def was_pruned(run_id: str) -> str:
    return f"The run {run_id} has ended, and was pruned."


def id_is_taken(run_id: str) -> Conflict:
    return Conflict(f"The run {run_id} exists, with other input or another user. Submit this under a new id.")


def _short(run_id: str) -> bytes:
    return bytes.fromhex(digest(run_id)[:8])


class Claims:
    """Who has a session, and which task has each of its ids."""

    def __init__(self) -> None:
        self.fingerprints: dict[str, str | None] = {}  # None for a run that was cancelled before its task came.
        self.pruned: frozenset[str] = frozenset()  # The digests of the run ids in a tombstone.
        self.packed = b""  # Short digests of the run ids that a snapshot has left out.
        self.is_opened = False
        self.user: str | None = None

    def snapshot(self) -> dict[str, Any]:
        packed = self.packed + b"".join(map(_short, self.fingerprints))
        return {"runs": sorted(self.pruned), "packed": packed, "users": [self.user] * self.is_opened}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """From a tombstone too, which has only the runs."""
        self.pruned, self.packed = frozenset(snapshot["runs"]), snapshot.get("packed", b"")
        for user in snapshot.get("users", ()):
            self.open(user)

    def may_have_left_out(self, run_id: str) -> bool:
        """Never wrongly False. In a session of 10,000 runs, wrongly True for one id in 100,000."""
        return bool(self.packed) and _short(run_id) in self.packed

    def may_have(self, run_id: str) -> bool:
        return run_id in self.fingerprints or self.may_have_left_out(run_id)

    def recall(self, past: "Claims") -> None:
        self.packed = b""
        for run_id, fingerprint in past.fingerprints.items():
            self.add(run_id, fingerprint)

    def add(self, run_id: str, fingerprint: str | None) -> None:
        self.fingerprints[run_id] = self.fingerprints.get(run_id) or fingerprint

    def open(self, user: str | None) -> None:
        if not self.is_opened:
            self.is_opened, self.user = True, user

    def is_pruned(self, run_id: str) -> bool:
        return bool(self.pruned) and digest(run_id) in self.pruned

    def admits(self, user: str | None) -> bool:
        return not self.is_opened or user == self.user

    def check(self, run_id: str, fingerprint: str | None, user: str | None, *, with_user: bool = True) -> None:
        if self.is_pruned(run_id):
            raise Conflict(f"{was_pruned(run_id)} To run it again, submit it under a new id.")
        if self.fingerprints.get(run_id) not in (None, fingerprint):
            raise id_is_taken(run_id)
        if with_user and not self.admits(user):
            session = Address.of_run(run_id).session
            raise Conflict(
                f"The session {session!r} belongs to another user. Give its `user`, or use a different session."
            )
