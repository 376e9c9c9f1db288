"""Cron schedules. Each is an actor, so only one worker decides that it is due. Its task's id names the time."""

from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import BaseModel

from trouper.actors.kernel.behavior import Behavior, Decisions, Fact, SystemKind
from trouper.actors.runs.task import Task
from trouper.bus.address import SYSTEM, Address
from trouper.bus.lanes import CONTROL, TASK, ranked
from trouper.bus.mail import Letter, Mail
from trouper.errors import UsageError

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_SET = "schedule.set"


class Schedule(BaseModel, frozen=True):
    name: str
    cron: str
    timezone: str
    agent: str
    session: str | None
    task: Task

    def next_after(self, time: float) -> float | None:
        return self._nearest(time, reverse=False)

    def last_by(self, time: float) -> float | None:
        return self._nearest(int(time) + 1, reverse=True)

    def _nearest(self, time: float, *, reverse: bool) -> float | None:
        """In an hour that the clocks repeat, the library may answer from its other half, which is passed over."""
        start = datetime.fromtimestamp(time, ZoneInfo(self.timezone))
        times = (each.timestamp() for each in CronSim(_SHORTHANDS.get(self.cron, self.cron), start, reverse))
        return next((each for each in times if (each < time if reverse else each > time)), None)

    def check(self, now: float) -> None:
        try:
            ZoneInfo(self.timezone)
        except (LookupError, ValueError, OSError):
            raise UsageError(f"{self.timezone!r:.60} is not a time zone. Write one like 'Europe/Paris'.") from None
        try:
            problem = None if self.next_after(now) else "It never comes"
        except CronSimError as error:
            problem = str(error)
        if problem:
            raise UsageError(
                f"{self.cron!r:.80} is not a cron expression. {problem}. "
                "Write minute, hour, day, month and weekday, such as '0 9 * * MON-FRI'."
            )


def set_letter(name: str, id: str, schedule: Schedule | None, now: float) -> Letter:
    body = {"schedule": schedule and schedule.model_dump(), "since": now}
    return Letter(Address(SCHEDULES.name, name), CONTROL, Mail(_SET, id, body))


class Set(Fact, frozen=True):
    type = "schedule.set"
    schedule: Schedule | None
    since: float


class Fired(Fact, frozen=True):
    type = "schedule.fired"
    due: float
    run: str


class Scheduler(Behavior):
    def __init__(self, address: Address) -> None:
        self.schedule: Schedule | None = None
        self.done_until = 0.0
        self.last_run: str | None = None

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, Set):
            # Setting it again, as each deployment may, must not lose a firing that is overdue.
            old, new = self.schedule, fact.schedule
            if not (old and new and (old.cron, old.timezone) == (new.cron, new.timezone)):
                self.done_until = max(self.done_until, fact.since)
            self.schedule = new
        elif isinstance(fact, Fired):
            self.done_until, self.last_run = fact.due, fact.run

    def receive(self, mail: Mail, now: float) -> Decisions:
        if mail.kind == _SET:
            yield Set.model_validate(mail.body)

    def advance(self, now: float) -> Decisions:
        """Of the times that were missed while no worker ran, only the latest is made up."""
        if (schedule := self.schedule) and (first := self.deadline(now)) and first <= now:
            due = max(schedule.last_by(now) or first, first)
            id = f"{schedule.name}-{datetime.fromtimestamp(due, UTC):%Y%m%dT%H%M%SZ}"
            to = Address.of(schedule.agent, schedule.session) if schedule.session else Address.solo(schedule.agent, id)
            yield Fired(due=due, run=to.run_id(id))
            yield Letter(to, ranked(TASK, schedule.task.priority), Mail(TASK, id, schedule.task.model_dump()))

    def deadline(self, now: float) -> float | None:
        return self.schedule.next_after(self.done_until) if self.schedule else None

    def lane(self) -> str:
        return CONTROL

    def snapshot(self) -> dict[str, Any]:
        return {
            "schedule": self.schedule and self.schedule.model_dump(),
            "since": self.done_until,
            "run": self.last_run,
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.apply(Set.model_validate(snapshot))
        self.last_run = snapshot["run"]


SCHEDULES = SystemKind(f"{SYSTEM}schedule", Scheduler)
