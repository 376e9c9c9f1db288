"""The runs at one address, folded from their facts. They take turns: one is in progress, and the rest wait."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar

from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs import facts
from trouper.actors.runs.result import Result
from trouper.actors.runs.task import Claims, lineage
from trouper.bus.lanes import PRIORITIES
from trouper.providers.messages import Usage


@dataclass(slots=True)
class Turn:
    """The run in progress."""

    start: facts.RunStarted
    usage: Usage = field(default_factory=Usage)
    stopping: facts.RunStopping | None = None
    parked: facts.RunParked | None = None

    @property
    def id(self) -> str:
        return self.start.run_id


T = TypeVar("T", bound=Turn)


class RunsState(ABC, Generic[T]):
    def __init__(self) -> None:
        self.claims = Claims()
        self.turn: T | None = None
        self.queue: dict[str, facts.RunQueued] = {}
        self.delayed: dict[str, float] = {}  # Those in the queue that have a time to start at.
        self.expiring: dict[str, float] = {}  # Those in the queue that have a deadline.
        self.paused: set[str] = set()
        self.permit: facts.PermitAsked | facts.PermitGranted | None = None
        self.permits_asked = 0
        self.reply_to: dict[str, list[str]] = {}  # For each run that has not ended.
        self.results: dict[str, Result] = {}
        self._attempts: dict[str, T] = {}  # How far the last attempt at each task got, if there may be another.

    @abstractmethod
    def _open(self, start: facts.RunStarted, earlier: T | None) -> T:
        """A retry is given the `earlier` attempt, to carry on from."""

    @abstractmethod
    def _apply_to_turn(self, turn: T, fact: Fact) -> None: ...

    def _close(self, turn: T, ended: facts.Ended) -> None:
        pass

    def needs_past(self, fact: Fact) -> bool:
        """A retry carries on from an earlier attempt."""
        return bool(self.claims.packed) and fact.type in facts.OPENINGS and bool(vars(fact)["retry_of"])

    def recall(self, past: Self) -> None:
        self.claims.recall(past.claims)
        self.results, self._attempts = past.results | self.results, past._attempts | self._attempts

    def attempt_before(self, run_id: str) -> T | None:
        return self._attempts.get(lineage(run_id)[0])

    def next_due(self, now: float) -> facts.RunQueued | None:
        due = (each for each in self.queue.values() if (each.not_before or 0) <= now)
        return min(due, key=lambda each: PRIORITIES.index(each.priority), default=None)

    def completed_before(self, turn: T) -> Result | None:
        """A parent that has stopped waiting for a run retries it, not knowing that it went on to complete."""
        earlier = self.results.get(turn.start.retry_of or "")
        is_same = earlier and self.claims.fingerprints[earlier.run_id] == turn.start.fingerprint
        return earlier if earlier and is_same and earlier.status == "completed" else None

    def is_held(self, turn: T, now: float) -> bool:
        return turn.id in self.paused or (turn.parked is not None and now < (turn.parked.until or math.inf))

    def apply(self, fact: Fact) -> None:
        turn = self.turn if self.turn and self.turn.id == fact.run_id else None
        if not fact.type.startswith(("agent.run.", "permit.")):  # Most do not, and to match a model is slow.
            if turn:
                self._apply_to_turn(turn, fact)
            return
        match fact:
            case facts.RunStarted():
                if self._dequeue(fact.run_id) is None:
                    self._accept(fact)
                earlier = self._attempts.pop(lineage(fact.run_id)[0], None) if fact.retry_of else None
                self.turn = self._open(fact, earlier)
            case facts.Ended():
                self._end(fact, turn)
            case facts.RunQueued():
                self._accept(fact)
                self._enqueue(fact)
            case facts.RunSkipped():
                self._claim(fact)
            case facts.RunJoined():
                self.reply_to[fact.run_id].append(fact.reply_to)
            case facts.RunPaused():
                self.paused.add(fact.run_id)
            case facts.RunResumed():
                self.paused.discard(fact.run_id)
                if turn:
                    turn.parked = None
            case facts.RunParked() if turn:
                turn.parked = fact
            case facts.RunStopping() if turn:
                turn.stopping = fact
            case facts.PermitAsked():
                self.permit, self.permits_asked = fact, self.permits_asked + 1
            case facts.PermitGranted():
                self.permit = fact
            case facts.PermitReturned():
                self.permit = None

    def _accept(self, fact: facts.Accepted) -> None:
        self._claim(fact)
        self.reply_to[fact.run_id] = [fact.reply_to] if fact.reply_to else []

    def _claim(self, fact: facts.Accepted) -> None:
        self.claims.add(fact.run_id, fact.fingerprint)
        self.claims.open(fact.user)

    def _enqueue(self, fact: facts.RunQueued) -> None:
        self.queue[fact.run_id] = fact
        if fact.not_before:
            self.delayed[fact.run_id] = fact.not_before
        if fact.deadline:
            self.expiring[fact.run_id] = fact.deadline

    def _dequeue(self, run_id: str) -> facts.RunQueued | None:
        self.delayed.pop(run_id, None)
        self.expiring.pop(run_id, None)
        return self.queue.pop(run_id, None)

    def _end(self, ended: facts.Ended, turn: T | None) -> None:
        self.claims.add(ended.run_id, ended.fingerprint)
        self.results[ended.run_id] = ended.result
        self._dequeue(ended.run_id)
        self.reply_to.pop(ended.run_id, None)
        self.paused.discard(ended.run_id)
        if turn:
            self.turn = None
            self._close(turn, ended)
            if ended.status != "completed" or turn.start.parent:  # A parent may correct its input.
                self._attempts[lineage(turn.id)[0]] = turn
