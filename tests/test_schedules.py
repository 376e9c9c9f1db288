"""Cron schedules."""

from datetime import datetime
from itertools import pairwise

import pytest

from tests.support.waiting import take
from trouper import Agent, NotFound, UsageError
from trouper.actors.runs.task import Task
from trouper.actors.schedules import Fired, Schedule, Scheduler, Set
from trouper.bus.address import Address
from trouper.testing import ScriptedModel


async def test_each_time_fires_once_across_the_fleet_and_a_broker_restart(hasty, broker, client, serve):
    agent = Agent("digest", model=ScriptedModel("Sent."))
    await client.schedule("often", "* * * * * *", agent, "Summarise", timezone="Asia/Kolkata", user="ada")
    (listed,) = await client.schedules()  # Before any worker has read it.
    assert (listed.name, listed.input, listed.last_run) == ("often", "Summarise", None)
    for _ in range(3):
        await serve(agent)
    await take(client.tap("agent.run.after", since="1h"), 2)
    broker.restart()
    await take(client.tap("agent.run.after", since="1h"), 4)
    await client.unschedule("often")
    fired = [each async for each in client.tap("schedule.fired", follow=False)]
    assert all(one.data["due"] < next.data["due"] <= next.time for one, next in pairwise(fired))
    assert {(await client.run(each.data["run"]).info()).user for each in fired[:4]} == {"ada"}
    assert await client.schedules() == []
    with pytest.raises(NotFound):
        await client.unschedule("often")


def at(text):
    return datetime.fromisoformat(text).timestamp()


def scheduler(cron, since):
    made = Scheduler(Address("$schedule", "s"))
    made.apply(Set(schedule=schedule(cron), since=at(since)))
    return made


def schedule(cron):
    return Schedule(name="s", cron=cron, timezone="America/New_York", agent="a", session=None, task=Task(input="Go"))


def firings(made, now):
    fired = [each for each in made.advance(now) if isinstance(each, Fired)]
    for each in fired:
        made.apply(each)
    return [each.due for each in fired]


@pytest.mark.parametrize(
    ("cron", "since", "expected"),
    [
        ("0 9 * * *", "2027-03-13T00:00Z", ["2027-03-13T09:00-05:00", "2027-03-14T09:00-04:00"]),
        ("30 2 * * *", "2027-03-14T00:00Z", ["2027-03-14T03:00-04:00", "2027-03-15T02:30-04:00"]),  # It is skipped.
        ("30 1 * * *", "2027-11-07T00:00Z", ["2027-11-07T01:30-04:00", "2027-11-08T01:30-05:00"]),  # It comes twice.
        ("30 * * * *", "2027-11-07T05:00Z", ["2027-11-07T01:30-04:00", "2027-11-07T01:30-05:00"]),
        ("@monthly", "2027-01-02T00:00Z", ["2027-02-01T00:00-05:00", "2027-03-01T00:00-05:00"]),
    ],
)
def test_a_schedule_keeps_to_its_zone_when_the_clocks_change(cron, since, expected):
    made, fired = scheduler(cron, since), []
    for now in range(int(at(since)), int(at(expected[-1])) + 601, 600):
        fired += firings(made, now + 0.25)
    assert fired == list(map(at, expected))


def test_missed_times_are_made_up_once_even_if_it_is_set_again():
    made, now = scheduler("0 9 * * *", "2027-01-01T00:00Z"), at("2027-01-20T20:00Z")
    made.apply(Set(schedule=schedule("0 9 * * *"), since=now))
    restored = Scheduler(Address("$schedule", "s"))
    restored.restore(made.snapshot())
    assert (firings(restored, now), firings(restored, now)) == ([at("2027-01-20T09:00-05:00")], [])
    made.apply(Set(schedule=schedule("0 10 * * *"), since=now))
    assert firings(made, now) == []


@pytest.mark.parametrize(
    ("cron", "options", "message"),
    [
        ("every day", {}, "not a cron expression"),
        ("61 * * * *", {}, "Bad minute"),
        ("0 0 30 2 *", {}, "not a cron expression"),
        ("@daily", {"timezone": "Paris"}, "not a time zone"),
        ("@daily", {"timezone": "../etc"}, "not a time zone"),
        ("@daily", {"delay": 5}, "no option 'delay'"),
    ],
)
async def test_a_bad_schedule_is_refused(client, cron, options, message):
    with pytest.raises(UsageError, match=message):
        await client.schedule("s", cron, "a", "Go", **options)
