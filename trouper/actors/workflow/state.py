"""A workflow's state, folded from its facts. It needs none of the workflow's code."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from trouper.actors.agent.facts import ApprovalAsked
from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs import state
from trouper.actors.runs.facts import Ended, RunStarted
from trouper.actors.runs.task import lineage
from trouper.actors.workflow.facts import Signalled, StepBegun, StepEnded

Branch: TypeAlias = tuple[str, ...]


@dataclass(slots=True)
class Turn(state.Turn):
    input: Any = None
    log: list[StepBegun | StepEnded] = field(default_factory=list)
    open: dict[str, StepBegun] = field(default_factory=dict)
    # The open steps again, by what each waits for.
    calls: set[str] = field(default_factory=set)
    children: dict[str, str] = field(default_factory=dict)  # By the child's run.
    timers: dict[str, float] = field(default_factory=dict)
    listeners: dict[str, deque[str]] = field(default_factory=dict)  # By the signal's name.
    questions: dict[str, ApprovalAsked] = field(default_factory=dict)
    earlier_children: dict[str, StepBegun] = field(default_factory=dict)  # Those that a retry has carry on.


@dataclass(slots=True)
class Signals:
    """Those that a run has been sent and has not yet waited for."""

    seen: set[str] = field(default_factory=set)
    unread: dict[str, deque[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.unread.values()))


class WorkflowState(state.RunsState[Turn]):
    def __init__(self) -> None:
        super().__init__()
        self._signals: dict[str, Signals] = {}

    def signals(self, run_id: str) -> Signals:
        """They may come before the run starts, and a retry inherits them."""
        return self._signals.setdefault(lineage(run_id)[0], Signals())

    def apply(self, fact: Fact) -> None:
        if fact.type != Signalled.type:
            super().apply(fact)
        elif isinstance(fact, Signalled):
            (signals := self.signals(fact.run_id)).seen.add(fact.signal_id)
            signals.unread.setdefault(fact.name, deque()).append(fact.value)

    def _open(self, start: RunStarted, earlier: Turn | None) -> Turn:
        turn = Turn(start, input=start.input)
        if earlier and (earlier.input == start.input or earlier.start.fingerprint == start.fingerprint):
            turn.input, again = earlier.input, _to_do_again(earlier.log)  # Its defaults may have been made anew.
            turn.log = [each for each in earlier.log if each.id not in again]
            turn.earlier_children = earlier.earlier_children | {id: e for id, e in again.items() if e.child_run}
        return turn

    def _close(self, turn: Turn, ended: Ended) -> None:
        if ended.status == "completed":
            self._signals.pop(lineage(turn.id)[0], None)

    def _apply_to_turn(self, turn: Turn, fact: Fact) -> None:
        match fact:
            case StepBegun():
                self._begin(turn, fact)
            case StepEnded():
                self._finish(turn, turn.open.pop(fact.id), fact)
            case ApprovalAsked():
                turn.questions[fact.id] = fact

    def _begin(self, turn: Turn, step: StepBegun) -> None:
        turn.log.append(step)
        turn.open[step.id] = step
        if step.until is not None:
            turn.timers[step.id] = step.until
        if step.child_run:
            turn.children[step.child_run] = step.id
        elif step.kind == "call":
            turn.calls.add(step.id)
        elif step.kind == "signal":
            turn.listeners.setdefault(step.name, deque()).append(step.id)

    def _finish(self, turn: Turn, step: StepBegun, ended: StepEnded) -> None:
        turn.log.append(ended)
        turn.calls.discard(step.id)
        turn.children.pop(step.child_run or "", None)
        turn.timers.pop(step.id, None)
        turn.questions.pop(step.id, None)
        if ended.usage:
            turn.usage += ended.usage
        if step.kind == "signal":
            turn.listeners[step.name].remove(step.id)
            if not turn.listeners[step.name]:
                del turn.listeners[step.name]
            if ended.status in ("completed", "failed"):
                self.signals(turn.id).unread[step.name].popleft()


def _to_do_again(log: list[StepBegun | StepEnded]) -> dict[str, StepBegun]:
    """The steps that went wrong last. One that the code has got past stands, or what followed it could repeat."""
    outcomes = {each.id: each.status for each in log if isinstance(each, StepEnded)}
    again: dict[str, StepBegun] = {}
    later: dict[Branch, set[str]] = {}  # For each branch, the gathers in which it went on, or "" for a step of its own.
    for step in (each for each in reversed(log) if isinstance(each, StepBegun)):
        branch = tuple(step.id.split("/")[:-1])
        places = [(branch[:depth], part.partition(".")[0]) for depth, part in enumerate(branch)]
        is_past = branch in later or any(later.get(above, set()) - {gather} for above, gather in places)
        status = outcomes.get(step.id)
        if not is_past and (status in ("failed", "expired") or (status == "lost" and step.is_harmless)):
            again[step.id] = step
        else:
            for above, gather in (*places, (branch, "")):
                later.setdefault(above, set()).add(gather)
    return again
