"""The events in the life of any run. docs/events.md is their reference."""

from typing import Any, Literal

from pydantic import Field

from trouper.actors.budgets.budget import Budget
from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs.result import FinalStatus, Result
from trouper.actors.runs.task import Brief, Origin, lineage
from trouper.bus.address import Address
from trouper.providers.messages import Usage


class RunFact(Fact, frozen=True):
    run_id: str = Field(exclude=True)


class Accepted(RunFact, Brief, frozen=True):
    fingerprint: str
    reply_to: str | None

    def inherited(self) -> dict[str, Any]:
        """By a child, which spends from the same budgets."""
        same = {name: getattr(self, name) for name in (*Origin.model_fields, "model", "model_options")}
        return same | {"budgets": [*map(self.bound, self.budgets)], "batch": self._batch, "depth": self.depth + 1}

    @property
    def _batch(self) -> str | None:
        return self.group[0] if self.group else self.batch

    def bound(self, budget: Budget) -> Budget:
        """Tied to this run, with its retries, or to its batch. A run outside a batch is a batch of one."""
        if budget.owner or budget.per not in (None, "run", "batch"):
            return budget
        if self._batch and budget.per != "run":
            return budget.model_copy(update={"per": "batch", "owner": self._batch})
        address = Address.of_run(self.run_id)
        owner = f"{address}:{lineage(self.run_id)[0]}" if address.session else str(address)
        return budget.model_copy(update={"per": "run", "owner": owner})


class RunQueued(Accepted, frozen=True):
    type = "agent.run.queued"


class RunStarted(Accepted, frozen=True):
    type = "agent.run.before"


class RunSkipped(Accepted, frozen=True):
    """The task has come after its run was ended."""

    type = "agent.run.skipped"


class RunJoined(RunFact, frozen=True):
    """The same task came again, from someone else who wants the answer."""

    type = "agent.run.joined"
    reply_to: str


class RunPaused(RunFact, frozen=True):
    type = "agent.run.paused"


class RunParked(RunFact, frozen=True):
    """The run cannot go on for now, and will be tried again at `until`."""

    type = "agent.run.parked"
    reason: str
    since: float
    until: float | None
    hold: str | None = None
    """The reservation that a budget has refused. If the budget is raised, the run is told."""


class RunResumed(RunFact, frozen=True):
    type = "agent.run.resumed"


class PermitAsked(RunFact, frozen=True):
    type = "permit.before"
    permit: str


class PermitGranted(RunFact, frozen=True):
    type = "permit.after"
    permit: str


class PermitReturned(RunFact, frozen=True):
    type = "permit.returned"
    permit: str


class RunStopping(RunFact, frozen=True):
    """A stop is requested. The run ends once its calls have stopped, or at `until`."""

    type = "agent.run.stopping"
    status: Literal["cancelled", "failed"]
    reason: str | None
    until: float
    attempts: int = 0
    """If not zero, the run is given up after so many, and becomes a dead letter."""


class Ended(RunFact, frozen=True):
    status: FinalStatus
    output: Any = None
    error: str | None = None
    cause: str | None = None
    usage: Usage = Usage()
    truncated: bool = False
    accepted: bool = True
    """False if the run has no earlier event: it was refused, or ended before its task arrived."""
    fingerprint: str | None = None
    """Of the task, if it has come. One that was refused keeps its id like any other."""

    @property
    def result(self) -> Result:
        return Result(**{field: getattr(self, field) for field in Result.model_fields})


class Finished(Ended, frozen=True):
    type = "agent.run.after"


class Errored(Ended, frozen=True):
    type = "agent.run.error"


OPENINGS = (RunQueued.type, RunStarted.type)
ENDINGS = (Finished.type, Errored.type)
