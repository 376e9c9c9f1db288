"""The run that a session has in progress: its calls, its reservation, and the hooks that it waits for."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from trouper.actors.agent import facts
from trouper.actors.hooks.facts import HooksCalled, HooksLost, HooksReturned
from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs import state
from trouper.actors.tools.notebook import Page
from trouper.bus.address import Address
from trouper.providers.messages import Message, ToolCall, ToolMessage
from trouper.values import digest

OUTGROWN = "outgrown"  # The cause of a failure that only calls for a larger reservation.
REJECTED = "rejected"  # That of one whose reply a hook or a strategy has turned down.
MODEL, HOOKS = "", "()"  # Their names among those of the tools.
IN_DOUBT = "while this call ran, so its outcome is unknown: it may or may not have taken effect."
UNKNOWN = f"The worker was lost {IN_DOUBT}"


class Phase(Enum):
    DUE = auto()
    ASKING = auto()
    RUNNING = auto()
    DONE = auto()


@dataclass(slots=True)
class OpenCall:
    call: ToolCall
    phase: Phase = Phase.DUE
    attempts: int = 0
    crashes: int = 0  # The tool's, when this attempt began. Calls that are lost together count as one.
    toolset: str | None = None
    approved: bool = False
    question: facts.ApprovalAsked | None = None
    askings: int = 0
    answer: ToolMessage | None = None
    is_unfinished: bool = False
    is_screened: bool = False
    ask: str | None = None
    changed: dict[str, Any] | None = None  # Its arguments, by a hook or a person.
    is_edited: bool = False

    @property
    def arguments(self) -> dict[str, Any] | str:
        return self.call.arguments if self.changed is None else self.changed

    def failed(self, turn: "Turn", error: str, unfinished: bool = False) -> facts.ToolFailed:
        return facts.ToolFailed(
            run_id=turn.id, id=self.call.id, tool=self.call.name, error=error, unfinished=unfinished
        )

    def executor(self, toolset: str) -> Address:
        """Where the current attempt runs. Sending it there twice starts it once."""
        return Address.solo(toolset, f"{self.call.id}-{self.attempts}")


@dataclass(slots=True)
class Reservation:
    id: str
    plan: facts.Plan
    grants: dict[str, facts.ReservationGranted] = field(default_factory=dict)
    awaited: str | None = None  # The account that has been asked.
    is_queued: bool = False  # It has said to wait.
    lapses: int = 0  # How often a grant has come too late to use, for want of a slot, say.


@dataclass(slots=True)
class Turn(state.Turn):
    number: int = 0  # Its messages have this mark in the conversation.
    said: list[Message] = field(default_factory=list)  # What it has added to the history.
    steps: int = 0
    asking: bool = False  # A model call is in flight.
    asked: int = 0
    failures: int = 0  # Rounds in which every model failed.
    round: list[facts.ModelFailed] = field(default_factory=list)  # The failures of this one.
    fall_to: int = 0
    repairs: int = 0
    reservation: Reservation | None = None
    reservations: int = 0
    cut_at: int = 0
    retry_at: float = 0
    crashes: dict[str, int] = field(default_factory=dict)  # Workers lost in a row to the model, or to each tool.
    calls: dict[str, OpenCall] = field(default_factory=dict)
    last_calls: dict[str, OpenCall] = field(default_factory=dict)
    listed: dict[str, bool] = field(default_factory=dict)  # Remote toolsets asked, and whether each has answered.
    final: facts.ToolReturned | None = None
    steered_by: list[str] = field(default_factory=list)
    steered_at: int = 0  # The steps it had taken by then.
    consulting: str | None = None  # The point whose hooks are in flight.
    consultations: int = 0
    consulted: dict[str, int] = field(default_factory=dict)  # The last step at which each point's hooks were.
    ending: dict[str, Any] | None = None  # How it would end, while hooks are asked about that.
    has_ended: bool = False  # They have been.
    compacting: facts.Compacting | None = None  # While its summary is awaited.
    is_cut: bool = False  # For this step.
    overflows: int = 0
    can_summarise: bool = True
    pages: dict[str, Page] = field(default_factory=dict)  # The run's own as it ended, for a retry.

    def end_round(self) -> None:
        """The model has answered."""
        self.asking, self.failures, self.parked, self.retry_at = False, 0, None, 0
        self.round, self.fall_to, self.cut_at = [], 0, 0
        self.crashes.pop(MODEL, None)

    def lister(self, toolset: str) -> Address:
        return Address.solo(toolset, f"list-{digest(self.id)}")

    def calls_in(self, phase: Phase) -> list[OpenCall]:
        return [each for each in self.calls.values() if each.phase is phase]

    def executors(self) -> list[Address]:
        """The toolset actors whose answers are awaited."""
        calls = [each.executor(each.toolset) for each in self.calls_in(Phase.RUNNING) if each.toolset]
        return calls + [self.lister(name) for name, answered in self.listed.items() if not answered]

    def questions(self) -> list[facts.ApprovalAsked]:
        return [each.question for each in self.calls_in(Phase.ASKING) if each.question]

    def only_asks(self) -> bool:
        return bool(self.calls) and all(each.phase in (Phase.ASKING, Phase.DONE) for each in self.calls.values())


def apply_to_hooks(turn: Turn, fact: Fact) -> None:
    match fact:
        case HooksCalled():
            turn.consulting, turn.ending, turn.consultations = fact.point, fact.ending, turn.consultations + 1
        case HooksReturned():
            turn.consulting, turn.ending, turn.has_ended = None, None, fact.is_last
            turn.consulted[fact.point] = turn.steps
            if fact.point == "agent.run.after":  # Those after the last step come with them.
                turn.consulted["agent.step.after"] = turn.steps
            turn.crashes.pop(HOOKS, None)
        case HooksLost():
            turn.consulting = None
            turn.crashes[HOOKS] = turn.crashes.get(HOOKS, 0) + fact.crashed


def apply_to_reservation(turn: Turn, fact: Fact) -> None:
    held = turn.reservation
    match fact:
        case facts.ReservationAsked():
            turn.reservation = held or Reservation(fact.hold, fact.plan)
            turn.reservation.awaited, turn.reservations = fact.budget, turn.reservations + 1
        case facts.ReservationGranted() if held:
            held.grants[fact.budget], held.awaited, held.is_queued = fact, None, False
            _unpark(turn)
        case facts.ReservationQueued() if held:
            held.is_queued = True
        case facts.ReservationReturned() if held:
            held.grants = {id: grant for id, grant in held.grants.items() if id not in fact.budgets}
            held.lapses += fact.were_stale
        case facts.ReservationClosed():
            turn.reservation, turn.retry_at = None, fact.retry_at or 0
            _unpark(turn)


def _unpark(turn: Turn) -> None:
    if turn.parked and turn.parked.hold:  # By now the first model may have room too.
        turn.parked, turn.round, turn.fall_to = None, [], 0
