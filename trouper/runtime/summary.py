"""What a reader can tell of runs from their events, and from the tasks that still wait in the queue."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from trouper.actors.agent import facts
from trouper.actors.runs import Errored, FinalStatus, Finished, Result
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.events import Event, events_in
from trouper.bus.lanes import TASK
from trouper.bus.mail import Position
from trouper.bus.streams import Stored
from trouper.providers.messages import Usage

Status: TypeAlias = Literal["queued", "running", "waiting", FinalStatus]
STATUSES: tuple[str, ...] = get_args(Status)
ENDINGS = (Finished.type, Errored.type)
_OPENINGS = (facts.RunQueued.type, facts.RunStarted.type)


@dataclass(frozen=True, slots=True)
class Approval:
    """A tool call that waits for a person. If `in_doubt`, a crash cut it short, and to approve is to repeat it."""

    id: str
    run_id: str
    tool: str
    arguments: Any
    in_doubt: bool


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

    @classmethod
    def begun_by(cls, event: Event) -> "RunInfo | None":
        if event.run_id and (event.type in _OPENINGS or (event.type in ENDINGS and not event.data["accepted"])):
            return cls(event.run_id, event.name, event.session, event.time, event.time)
        return None

    def note(self, event: Event) -> None:
        data, self.updated = event.data, event.time
        match event.type:
            case facts.RunQueued.type | facts.RunStarted.type | facts.RunSkipped.type:
                self.user, self.labels, self.input = data["user"], data["labels"], data["input"]
            case facts.ModelReplied.type:
                self.usage += Usage(**data["usage"])
            case facts.ApprovalAsked.type:
                asked = Approval(data["request_id"], self.id, data["tool"], data["arguments"], data["in_doubt"])
                self.approvals[data["id"]] = asked
            case facts.ToolCalled.type | facts.ToolsRequested.type if data["toolset"]:
                self.toolsets[data.get("id", data["toolset"])] = data["toolset"]
            case facts.ToolsListed.type:
                self.toolsets.pop(data["toolset"], None)
            case facts.ToolReturned.type | facts.ToolFailed.type | facts.ToolLost.type | facts.ApprovalGiven.type:
                self.toolsets.pop(data["id"], None)
                self.approvals.pop(data["id"], None)
            case Finished.type | Errored.type:
                self.status, self.output, self.error = data["status"], data["output"], data["error"]
                self.toolsets.clear()
        if self.status in ("running", "waiting") or event.type == facts.RunStarted.type:
            self.status = "waiting" if self.approvals or self.toolsets else "running"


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
            given = {key: body[key] for key in ("user", "labels", "input") if key in body}
            yield RunInfo(address.run_id(id), address.name, address.session, stored.time, stored.time, **given)


async def find_queued(bus: Bus, run_id: str) -> RunInfo | None:
    address = Address.of_run(run_id)
    for tasks in bus.mailboxes.queued_anywhere(address):
        async for run in still_queued(bus, tasks, address):
            if run.id == run_id:
                return run
    return None


async def newest(bus: Bus, of: Address, status: Status | None, limit: int | None) -> list[RunInfo]:
    """The newest runs, newest first. Only as much of the journal's tail is read as it takes to find them."""

    def select(runs: dict[str, RunInfo]) -> list[RunInfo]:
        chosen = (run for run in runs.values() if status in (None, run.status))
        return sorted(chosen, key=lambda run: run.created)[::-1][:limit]

    # The queue first: a task leaves it only once the journal has it.
    queued: dict[str, RunInfo] = {}
    for tasks in bus.mailboxes.queued_anywhere(of) if status in (None, "queued") else ():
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
