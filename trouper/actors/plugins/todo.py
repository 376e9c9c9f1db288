"""`Plan`: the todo list of plan mode, as its page holds it, and how long the rest may take.

Each step's status is under a key of its own, so that updates made side by side all stay.
"""

import time
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from statistics import mean, median
from typing import Any, Literal, Self, TypeAlias

from trouper import patch
from trouper.actors.tools.notebook import FOR_THE_RUN, Page
from trouper.bus.events import Event
from trouper.errors import UsageError
from trouper.values import digest

PLAN = f"{FOR_THE_RUN}plan"  # The page.
Status: TypeAlias = Literal["todo", "started", "done", "skipped"]


@dataclass(frozen=True, slots=True)
class Step:
    number: int
    title: str
    minutes: float | None = None
    """As it was estimated."""
    status: Status = "todo"
    began: float | None = None
    """In seconds since the epoch."""
    took: float | None = None
    """Seconds, once it is done."""

    @property
    def is_open(self) -> bool:
        return self.status in ("todo", "started")

    @property
    def key(self) -> str:
        return key_of(self.number, self.title)


def key_of(number: int, title: str) -> str:
    """A step that a revised plan leaves in its place keeps its status."""
    return f"step {number} {digest(title)[:8]}"


@dataclass(frozen=True, slots=True)
class Plan:
    steps: tuple[Step, ...] = ()
    """None until a plan has been approved."""
    is_approved: bool = False
    """Not while a revision is proposed, or after one was denied."""

    @classmethod
    def of(cls, source: Mapping[str, Any] | Iterable[Event]) -> Self:
        """From the page "run.plan", or from a run's events."""
        page = source if isinstance(source, Mapping) else _page_in(source)
        numbered = enumerate(page.get("steps", ()), 1)
        steps = (Step(number, **each, **page.get(key_of(number, each["title"]), {})) for number, each in numbered)
        return cls(tuple(steps), bool(page.get("approved")))

    @property
    def open(self) -> list[Step]:
        return [each for each in self.steps if each.is_open]

    @property
    def done(self) -> int:
        """With those that were skipped."""
        return len(self.steps) - len(self.open)

    def seconds_left(self, now: float | None = None) -> float | None:
        """The open steps' estimates, at the pace of the finished ones. None while there is nothing to go by."""
        now = time.time() if now is None else now
        estimates = [each.minutes for each in self.steps if each.minutes]
        usual = mean(estimates or [1])
        paces = [each.took / (each.minutes or usual) for each in self.steps if each.took is not None]
        if not (paces or estimates or (self.steps and not self.open)):
            return None
        pace = median(paces or [60])  # Not the mean, which one long wait for a person would ruin.
        return sum(max((each.minutes or usual) * pace - (now - (each.began or now)), 0) for each in self.open)

    def __str__(self) -> str:
        return "\n".join(f"{each.number}. [{each.status}] {each.title}" for each in self.steps)


def _page_in(events: Iterable[Event]) -> Page:
    pages: dict[str, Page] = {}
    for event in events:
        if event.type == "session.forked" and PLAN in event.data["pages"]:
            pages = {PLAN: deepcopy(event.data["pages"][PLAN])}
        elif event.type == "session.changed":
            changes = [each for each in event.data["patch"] if each[1][0] == PLAN]
            if changes and not pages and len(changes[0][1]) > 1:
                raise UsageError("The plan was made before these events. For a retry, put the earlier run's first.")
            patch.apply(pages, deepcopy(changes))
    return pages.get(PLAN, {})
