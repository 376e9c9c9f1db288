"""What a reader can tell of runs from their events, and from the tasks that still wait in the queue."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from trouper.actors.agent import facts
from trouper.actors.runs import Errored, FinalStatus, Finished, Result
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.events import Event, events_in
from trouper.bus.mail import Position
from trouper.bus.subjects import TASK
from trouper.providers.messages import Usage

Status: TypeAlias = Literal["queued", "running", "waiting"] | FinalStatus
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
            case facts.RunQueued.type | facts.RunStarted.type:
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
                return
        if self.status != "queued" or event.type == facts.RunStarted.type:
            self.status = "waiting" if self.approvals or self.toolsets else "running"


def result_in(event: Event) -> Result:
    return Result.model_validate({**event.data, "run_id": event.run_id})


def note(runs: dict[str, RunInfo], event: Event) -> None:
    """Runs that began before the reading did are left out."""
    run = runs.get(event.run_id or "") or RunInfo.begun_by(event)
    if run and run.name == event.name:  # A toolset's events carry its caller's run id.
        runs[run.id] = run
        run.note(event)


async def still_queued(bus: Bus, of: Address, after: int = 0) -> dict[str, RunInfo]:
    runs: dict[str, RunInfo] = {}
    async for address, stored in bus.mailboxes.queued(of, after):
        mail, fault = await bus.mailboxes.open(stored)
        position = Position(bus.mailboxes.route(stored)[1], stored.seq)
        if mail.kind == TASK and not fault and not (await bus.journal.head(address)).entry.has_taken(position):
            run = RunInfo(address.run_id(mail.id), address.name, address.session, stored.time, stored.time)
            run.user, run.input, run.labels = (
                mail.body.get("user"),
                mail.body.get("input"),
                mail.body.get("labels", {}),
            )
            runs.setdefault(run.id, run)
    return runs


async def newest(bus: Bus, of: Address, status: Status | None, limit: int | None) -> list[RunInfo]:
    """The newest runs, newest first. Only as much of the journal's tail is read as it takes to find them."""

    def select(runs: dict[str, RunInfo]) -> list[RunInfo]:
        chosen = (run for run in runs.values() if status in (None, run.status))
        return sorted(chosen, key=lambda run: run.created)[::-1][:limit]

    # The queue first: a task leaves it only once the journal has it.
    queued: dict[str, RunInfo] = {}
    if status in (None, "queued"):
        for start in _widening(await bus.mailboxes.queue_end(), limit):
            if len(queued := await still_queued(bus, of, start)) >= (limit or 0):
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
