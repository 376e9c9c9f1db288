"""What a reader can tell of runs from their events, and from the tasks that still wait in the queue."""

from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from trouper.actors.agent import facts
from trouper.actors.runs import facts as life
from trouper.actors.runs.facts import ENDINGS, OPENINGS
from trouper.actors.runs.result import FinalStatus, Result
from trouper.actors.supervisor.state import ChildEnded, ChildStarted
from trouper.actors.tools.person import question_in
from trouper.actors.workflow.facts import StepBegun, StepEnded
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.events import Event, events_in
from trouper.bus.lanes import TASK
from trouper.bus.mail import Position
from trouper.bus.streams import Stored
from trouper.providers.messages import Usage

Status: TypeAlias = Literal["queued", "scheduled", "running", "waiting", "paused", "parked", FinalStatus]
STATUSES: tuple[str, ...] = get_args(Status)
FINAL: tuple[str, ...] = get_args(FinalStatus)
_BRIEF = ("user", "labels", "input", "priority", "deadline", "not_before", "retry_of")


@dataclass(frozen=True, slots=True)
class Approval:
    """A tool call that waits for a person. If `in_doubt`, a crash cut it short, and to approve is to repeat it."""

    id: str
    run_id: str
    tool: str
    arguments: Any
    in_doubt: bool
    reason: str | None
    """Why a hook or a policy asks."""
    user: str | None
    labels: dict[str, str]
    asked: float
    expires: float | None
    question: str | None
    """If it is one, to be answered in words."""


@dataclass(slots=True)
class RunInfo:
    id: str
    name: str
    session: str | None
    created: float
    updated: float
    status: Status = "queued"
    user: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    input: Any = None
    output: Any = None
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    approvals: dict[str, Approval] = field(default_factory=dict)
    toolsets: dict[str, str] = field(default_factory=dict)
    """The toolset that each unanswered request has gone to."""
    children: dict[str, str] = field(default_factory=dict)
    """The run of each child that has not ended."""
    waits: dict[str, float | None] = field(default_factory=dict)
    """A workflow's sleeps and awaited signals, by step, and until when."""
    priority: str = "normal"
    deadline: float | None = None
    not_before: float | None = None
    retry_of: str | None = None
    progress: dict[str, Any] | None = None
    """The latest report of a call that is in flight."""
    budget: str | None = None
    """The budget or rate limit that it waits for."""
    reason: str | None = None
    """Why it is parked."""
    paused: bool = False
    started: float | None = None

    @classmethod
    def begun_by(cls, event: Event) -> "RunInfo | None":
        if event.run_id and (event.type in OPENINGS or (event.type in ENDINGS and not event.data["accepted"])):
            return cls(event.run_id, event.name, event.session, event.time, event.time)
        return None

    def note(self, event: Event) -> None:
        data, self.updated = event.data, event.time
        match event.type:
            case life.RunQueued.type | life.RunStarted.type | life.RunSkipped.type:
                for key in _BRIEF:
                    setattr(self, key, data[key])
                self.started = event.time if event.type == life.RunStarted.type else None
            case life.RunPaused.type:
                self.paused = True
            case life.RunResumed.type:
                self.paused, self.reason = False, None
            case life.RunParked.type:
                self.reason = data["reason"]
            case facts.ModelCalled.type:
                self.reason = None
            case facts.ModelReplied.type:
                self.usage += Usage(**data["usage"])
            case facts.ModelFailed.type | facts.Summarised.type | facts.SummaryFailed.type if data.get("usage"):
                self.usage += Usage(**data["usage"])
            case facts.ReservationAsked.type:
                self.reason = None
            case facts.ReservationQueued.type:
                self.budget = data["budget"]
            case facts.ReservationGranted.type | facts.ReservationClosed.type:
                self.budget = self.reason = None
            case facts.ApprovalAsked.type:
                asked = Approval(
                    data["request_id"],
                    self.id,
                    data["tool"],
                    data["arguments"],
                    data["in_doubt"],
                    data.get("reason"),
                    self.user,
                    self.labels,
                    event.time,
                    data.get("expires"),
                    question_in(data["tool"], data["arguments"]),
                )
                self.approvals[data["id"]], self.reason = asked, None
            case facts.ToolCalled.type | facts.ToolsRequested.type:
                self.reason = None
                if data["toolset"]:
                    self.toolsets[data.get("id", data["toolset"])] = data["toolset"]
            case facts.ToolProgressed.type:
                self.progress = data
            case facts.ToolsListed.type:
                self.toolsets.pop(data["toolset"], None)
            case facts.ToolReturned.type | facts.ToolFailed.type | facts.ToolLost.type | facts.ApprovalGiven.type:
                self.toolsets.pop(data["id"], None)
                self.approvals.pop(data["id"], None)
                self.progress = None if self.progress and self.progress["id"] == data["id"] else self.progress
            case ChildStarted.type:
                self.children[data["child"]] = data["child_run"]
            case ChildEnded.type:
                self.children.pop(data["child"], None)
                self.usage += Usage(**data["usage"])
            case StepBegun.type:
                self.reason = None
                if data["child_run"]:
                    self.children[data["id"]] = data["child_run"]
                elif data["kind"] in ("sleep", "signal"):
                    self.waits[data["id"]] = data["until"]
            case StepEnded.type:
                for each in (self.children, self.waits, self.approvals):
                    each.pop(data["id"], None)
                self.usage += Usage(**data["usage"] or {})
            case life.Finished.type | life.Errored.type:
                self.status, self.output, self.error = data["status"], data["output"], data["error"]
                self.toolsets, self.children, self.paused, self.reason, self.budget = {}, {}, False, None, None
        if self.status not in FINAL:
            self.status = self._standing()

    def _standing(self) -> Status:
        if self.paused or self.reason:
            return "paused" if self.paused else "parked"
        if self.started is None:
            return "scheduled" if self.not_before else "queued"
        return "waiting" if self.approvals or self.toolsets or self.children or self.waits or self.budget else "running"


def result_in(event: Event) -> Result:
    return Result.model_validate({**event.data, "run_id": event.run_id})


def note(runs: dict[str, RunInfo], event: Event) -> None:
    """Runs that began before the reading did are left out."""
    run = runs.get(event.run_id or "") or RunInfo.begun_by(event)
    if run and run.name == event.name:  # A toolset's events carry its caller's run id.
        runs[run.id] = run
        run.note(event)


async def still_queued(bus: Bus, tasks: AsyncGenerator[Stored], of: Address) -> AsyncGenerator[RunInfo]:
    """The runs of those tasks that no actor has taken yet."""
    async for stored in tasks:
        address, lane = bus.mailboxes.route(stored)
        if of.key not in ("*", address.key):
            continue
        (kind, id, body, _), fault = await bus.mailboxes.open(stored)
        if (
            kind == TASK
            and not fault
            and not (await bus.journal.head(address)).entry.has_taken(Position(lane, stored.seq))
        ):
            given = {key: body[key] for key in _BRIEF if key in body}
            run = RunInfo(address.run_id(id), address.name, address.session, stored.time, stored.time, **given)
            run.status = "scheduled" if run.not_before else "queued"
            yield run


async def find_queued(bus: Bus, run_id: str) -> RunInfo | None:
    address = Address.of_run(run_id)
    for tasks in bus.mailboxes.queued_anywhere(address):
        async for run in still_queued(bus, tasks, address):
            if run.id == run_id:
                return run
    return None


async def newest(bus: Bus, of: Address, statuses: Collection[str], limit: int | None) -> list[RunInfo]:
    """The newest runs, newest first. Only as much of the journal's tail is read as it takes to find them."""

    def select(runs: dict[str, RunInfo]) -> list[RunInfo]:
        chosen = (run for run in runs.values() if run.status in statuses)
        return sorted(chosen, key=lambda run: run.created)[::-1][:limit]

    # The queue first: a task leaves it only once the journal has it.
    queued: dict[str, RunInfo] = {}
    for tasks in bus.mailboxes.queued_anywhere(of) if "queued" in statuses or "scheduled" in statuses else ():
        enough = limit and len(queued) + limit
        async for run in still_queued(bus, tasks, of):
            queued[run.id] = run
            if len(queued) == enough:
                break
    for start in _widening(await bus.journal.end(), limit and 16 * limit):
        runs: dict[str, RunInfo] = {}
        async for committed in bus.journal.replay(of, start):
            for event in events_in(committed):
                note(runs, event)
        if len(select(runs)) >= (limit or 0):
            break
    return select(queued | runs)


def _widening(end: int, first: int | None) -> list[int]:
    """Ever earlier places to read from, the last being the beginning."""
    return [end - first, *_widening(end, 4 * first)] if first and first < end else [0]
