"""Setting, listing and removing schedules, whether or not a worker has yet read what was last set."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trouper.actors.runs.task import Task
from trouper.actors.schedules import SCHEDULES, Schedule, Scheduler, set_letter
from trouper.bus.address import Address, check_name, encode, new_id
from trouper.bus.bus import Bus
from trouper.errors import NotFound
from trouper.runtime.peeking import addresses, peek
from trouper.runtime.submitting import Details, check_options


@dataclass(frozen=True, slots=True)
class ScheduleInfo:
    name: str
    cron: str
    timezone: str
    agent: str
    session: str | None
    input: Any
    next: float | None
    """When it is next due. That is in the past if no worker is running."""
    last_run: str | None


async def add(
    bus: Bus,
    name: str,
    cron: str,
    zone: str,
    agent: str,
    session: str | None,
    input: object,
    details: Mapping[str, Any],
) -> ScheduleInfo:
    check_options(details, Details, "A schedule")
    if session is not None:
        encode(session, "session")
    schedule = Schedule(
        name=check_name(name, "schedule name"),
        cron=" ".join(str(cron).split()),
        timezone=str(zone).strip(),
        agent=agent,
        session=session,
        task=Task.of(input, **details),
    )
    schedule.check(time.time())
    await bus.mailboxes.post(set_letter(name, new_id(), schedule, time.time()))
    return await _find(bus, name) or _info(schedule, None, None)  # Unless someone has removed it already.


async def remove(bus: Bus, name: str) -> None:
    if await _find(bus, check_name(name, "schedule name")) is None:
        raise NotFound(f"There is no schedule {name}. `trouper schedules list` shows them.")
    await bus.mailboxes.post(set_letter(name, new_id(), None, time.time()))


async def listed(bus: Bus) -> list[ScheduleInfo]:
    return [info for each in await addresses(bus, SCHEDULES) if (info := await _find(bus, each.key))]


async def _find(bus: Bus, name: str) -> ScheduleInfo | None:
    scheduler = await peek(bus, SCHEDULES, Address(SCHEDULES.name, name))
    assert isinstance(scheduler, Scheduler)
    return (
        _info(scheduler.schedule, scheduler.deadline(time.time()), scheduler.last_run) if scheduler.schedule else None
    )


def _info(each: Schedule, due: float | None, last_run: str | None) -> ScheduleInfo:
    return ScheduleInfo(each.name, each.cron, each.timezone, each.agent, each.session, each.task.input, due, last_run)
