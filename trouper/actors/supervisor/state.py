"""What a supervisor records of its children, and the fold of it."""

from dataclasses import dataclass, field, replace
from typing import Any

from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs import state
from trouper.actors.runs.facts import RunFact, RunStarted
from trouper.actors.runs.result import FinalStatus
from trouper.providers.messages import Usage


class ChildStarted(RunFact, frozen=True):
    type = "supervisor.child.before"
    child: str
    child_run: str


class ChildEnded(RunFact, frozen=True):
    type = "supervisor.child.after"
    child: str
    child_run: str
    status: FinalStatus
    output: Any
    error: str | None
    usage: Usage


class Restarting(RunFact, frozen=True):
    type = "supervisor.restart"
    children: list[str]
    afresh: bool
    at: float


@dataclass(slots=True)
class Child:
    run_id: str  # Of its latest attempt.
    ended: ChildEnded | None = None
    restart: Restarting | None = None


@dataclass(slots=True)
class Turn(state.Turn):
    children: dict[str, Child] = field(default_factory=dict)
    restarts: list[float] = field(default_factory=list)

    def running(self) -> list[Child]:
        return [each for each in self.children.values() if each.ended is None]


class SupervisorState(state.RunsState[Turn]):
    def _open(self, start: RunStarted, earlier: Turn | None) -> Turn:
        """A retry keeps what has completed, unless the input is corrected, and has the rest carry on."""
        turn, carry_on = Turn(start), Restarting(run_id=start.run_id, children=[], afresh=False, at=0)
        for name, child in earlier.children.items() if earlier else ():
            is_done = child.ended is not None and child.ended.status == "completed"
            is_done &= earlier is not None and earlier.start.input == start.input
            turn.children[name] = replace(child, restart=None if is_done else carry_on)
        return turn

    def _apply_to_turn(self, turn: Turn, fact: Fact) -> None:
        match fact:
            case ChildStarted():
                turn.children[fact.child] = Child(fact.child_run)
            case ChildEnded():
                turn.children[fact.child].ended = fact
                turn.usage += fact.usage
            case Restarting():
                turn.restarts.append(fact.at)
                for name in fact.children:
                    turn.children[name].restart = fact
