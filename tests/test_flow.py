"""What runs when: priorities, deadlines, delays, pauses and limits."""

import asyncio
import random
import time
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel

from tests.support.waiting import first, reaches, types, until
from trouper import Actor, ActorContext, Agent, Context, Limits, RunWaiting, Toolset, UsageError, Worker, handler, tool
from trouper.actors.kernel import ledger
from trouper.actors.kernel.slots import Slots
from trouper.actors.runs import limiter
from trouper.bus.address import Address
from trouper.testing import ScriptedModel, call


class Desk:
    """Each run's tool waits to be let through."""

    def __init__(self):
        self.began, self.inside, self.most_inside = [], set(), 0
        self.passes = asyncio.Semaphore(0)
        self.model = ScriptedModel(lambda request: call("serve", who=request.messages[-1].text), "Done.")

    async def serve(self, who: str) -> None:
        self.began.append(who)
        self.inside.add(who)
        self.most_inside = max(self.most_inside, len(self.inside))
        try:
            await self.passes.acquire()
        finally:
            self.inside.discard(who)

    def agent(self, **options):
        return Agent("desk", **{"model": self.model, "tools": [self.serve], **options})

    def let(self, count):
        for _ in range(count):
            self.passes.release()


@pytest.fixture
def desk():
    return Desk()


def is_in_line(worker, priority):
    return any(worker._host.slots._lines[priority])


@pytest.mark.parametrize("in_toolset", [False, True])
async def test_an_urgent_task_takes_the_next_slot_and_a_cancel_needs_none(client, serve, desk, in_toolset):
    if in_toolset:
        await serve(desk.agent(tools=[box := Toolset("box", [desk.serve])]))
    worker = await serve(box if in_toolset else desk.agent(), concurrency=1)
    group = await client.map("desk", [f"batch {n}" for n in range(50)])
    await until(lambda: desk.began)
    urgent = await client.submit("desk", "urgent", priority="high")
    await until(lambda: is_in_line(worker, "high"))
    doomed = client.run(f"desk:{group.id}~{49 if desk.began != ['batch 49'] else 0}")
    await doomed.cancel()
    assert (await doomed.result()).status == "cancelled"
    desk.let(1)
    await until(lambda: len(desk.began) == 2)
    assert desk.began[1] == "urgent"
    desk.let(100)
    assert (await urgent.result()).status == "completed"


async def test_no_priority_starves_and_begun_work_goes_first_within_one():
    slots, served = Slots(0), []

    async def want(lane):
        while True:
            await slots.reserve(1, lane)
            served.append(lane)

    lanes = ("task-low", "task", "task-high")
    wanting = [asyncio.create_task(want(lane)) for lane in lanes]
    for _ in range(162):
        await asyncio.sleep(0)
        slots.release(1)
    await asyncio.sleep(0)
    assert [served.count(lane) for lane in lanes] == [2, 16, 144]
    work = asyncio.create_task(slots.reserve(1, "work-high"))
    await asyncio.sleep(0)
    slots.release(1)
    assert (await work, len(served)) == (1, 162)
    for each in wanting:
        each.cancel()


async def test_a_deadline_ends_a_run_wherever_it_is(client, serve, desk):
    await serve(desk.agent(), concurrency=1)
    blocker = await client.submit("desk", "blocker", session="s")
    await until(lambda: desk.began)
    in_the_broker = await client.submit("desk", "late", deadline=0.1)
    assert "before it could start" in (await in_the_broker.result()).error
    await serve(desk.agent())
    in_its_session = await client.submit("desk", "late", session="s", deadline=timedelta(seconds=0.3))
    assert "before it could start" in (await in_its_session.result()).error
    in_a_tool = await client.submit("desk", "slow", deadline=datetime.now(UTC) + timedelta(seconds=1))
    assert "deadline" in (await in_a_tool.result()).error
    assert ("late" not in desk.began, (await blocker.info()).status) == (True, "running")


async def test_a_delayed_task_sleeps_on_no_worker_and_holds_up_no_other(client, desk):
    desk.let(3)
    async with Worker(desk.agent()):
        at = datetime.now(UTC) + timedelta(seconds=1.5)
        later = await client.submit("desk", "later", session="s", at=at)
        never = await client.submit("desk", "never", session="s", delay="30d")
        await (await client.submit("desk", "now", session="s")).result()
    async with Worker(desk.agent()):
        assert (await first(later.stream(), "agent.run.before")).time >= at.timestamp()
        await later.result()
        await until(lambda: is_idle(client))
        assert (await never.info()).status == "scheduled"
        await never.cancel()
        assert ((await never.result()).status, sorted(desk.began)) == ("cancelled", ["later", "now"])


async def is_idle(client):
    return not await client.backlog() and not any(each.active for each in await client.workers())


class Tick(BaseModel):
    left: int


async def test_an_actors_timers_fire_once_across_a_broker_restart(broker, client, serve):
    ticks = []

    class Clock(Actor):
        @handler
        def tick(self, message: Tick, context: ActorContext) -> None:
            ticks.append((message.left, time.time()))
            if message.left:
                context.tell(Clock, context.key, Tick(left=message.left - 1), delay=0.2)

    began = time.time()
    await client.tell(Clock, "k", Tick(left=2), delay="0.5s")
    await serve(Clock), await serve(Clock)
    broker.restart()
    await until(lambda: len(ticks) == 3)
    await until(lambda: is_idle(client))
    assert [left for left, _ in ticks] == [2, 1, 0]
    assert ticks[0][1] >= began + 0.5  # Never early. How late is for the benchmarks.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": "urgent"}, "'high', 'normal' or 'low'"),
        ({"delay": "30"}, "span like"),
        ({"delay": "1M"}, "minutes or months"),
        ({"delay": -1}, "span like"),
        ({"deadline": float("nan")}, "not a time"),
        ({"deadline": 1.8e9}, "pass a datetime"),
        ({"at": "tomorrow"}, "not a time"),
        ({"delay": 1, "at": "2100-01-01"}, "not both"),
        ({"delay": "1h", "deadline": "10m"}, "before the start"),
    ],
)
async def test_a_bad_time_or_priority_is_refused(client, options, message):
    with pytest.raises(UsageError, match=message):
        await client.submit("desk", "Hi", **options)


async def test_a_paused_run_finishes_its_call_and_starts_nothing_until_it_is_resumed(client, desk):
    async with Worker(desk.agent()):
        run = await client.submit("desk", "ada")
        await until(lambda: desk.began)
        await run.pause()
        await reaches(run, "paused")
        desk.let(1)
        await first(run.stream(), "tool.call.after")
        await until(lambda: is_idle(client))
    assert len(desk.model.requests) == 1
    await run.resume()
    async with Worker(desk.agent()):
        assert ((await run.result()).output, desk.began) == ("Done.", ["ada"])


async def test_a_pause_that_overtakes_its_task_holds_it(client, serve, desk):
    run = await client.submit("desk", "ada")
    await run.pause()
    await serve(desk.agent())
    await reaches(run, "paused")
    assert [each.id for each in await client.runs(status="paused")] == [run.id]
    await run.cancel()
    assert ((await run.result()).status, len(desk.model.requests)) == ("cancelled", 0)


@pytest.mark.parametrize("place", ["beside", "toolset", "process"])
async def test_a_tool_reports_its_progress_at_a_bounded_rate(client, serve, place):
    def count(ctx: Context) -> None:
        for n in range(1, 10_001):
            ctx.progress("Counting", done=n, total=10_000)

    counting = tool(count, isolation="process" if place == "process" else None)
    box = Toolset("box", [counting])
    await serve(
        Agent("a", model=ScriptedModel(call("count"), "Done."), tools=[box if place == "toolset" else counting]), box
    )
    events = [each async for each in (await client.submit("a", "Go")).stream() if each.type.startswith("tool.call")]
    *reports, end = events[1:]
    assert ({each.type for each in reports}, end.type) == ({"tool.call.progress"}, "tool.call.after")
    assert (reports[-1].data["done"], reports[-1].data["message"], len(reports) < 100) == (10_000, "Counting", True)


async def test_a_limit_holds_across_workers_that_come_and_go(client, serve, desk, monkeypatch, bus):
    monkeypatch.setattr(ledger, "_SNAPSHOT_BYTES", 500)
    agent, chance = desk.agent(limits=Limits(concurrency=3, seconds=100)), random.Random(1)
    await serve(agent, concurrency=5)
    runs = [await client.submit("desk", str(n), session=chance.choice([None, "a", "b"])) for n in range(40)]
    await until(lambda: len(desk.inside) == 3)
    for doomed in chance.sample(runs, 5):
        await doomed.cancel()
    for _ in range(4):
        async with Worker(agent):
            done = len(desk.began)
            desk.let(5)
            await until(lambda: len(desk.began) >= done + 5)  # noqa: B023
            desk.let(3)
    desk.let(40)
    assert [(await run.result()).status for run in runs].count("completed") == 35
    assert desk.most_inside == 3
    assert (await bus.journal.head(Address("$limit", "desk"))).entry.base


async def test_a_run_that_waits_for_a_person_gives_its_permit_to_the_most_urgent(client, serve, desk):
    ask = tool(lambda: "yes", name="ask", approval=True)
    model = ScriptedModel(lambda r: call("serve", who=r.messages[0].text), lambda r: call("ask"), "Done.")
    await serve(Agent("desk", model=model, tools=[desk.serve, ask], limits=Limits(concurrency=1)))
    runs = []
    for priority in ("normal", "low", "high"):
        runs.append(await client.submit("desk", priority, priority=priority))
        await until(lambda: has_asked(client, len(runs)))
    desk.let(3)
    await until(lambda: len(desk.began) == 3)
    assert desk.began == ["normal", "high", "low"]
    for run in runs:
        await client.approve((await first(run.stream(), "approval.before")).data["request_id"])
        assert (await run.result()).output == "Done."
    assert (await types(runs[0])).count("permit.after") == 2


async def has_asked(client, count):
    return len([each async for each in client.tap("limiter.queued", follow=False)]) == count


async def test_a_script_is_not_counted_against_the_limit(desk):
    desk.let(1)
    assert (await desk.agent(limits=Limits(concurrency=1)).arun("ada", delay=0.05, priority="low")).output == "Done."


async def test_a_long_line_for_permits_leaves_the_rest_in_the_broker(client, serve, desk, monkeypatch):
    monkeypatch.setattr(limiter, "LONGEST_LINE", 5)
    monkeypatch.setattr(limiter, "_FRESH", 0)
    group = await client.map("desk", map(str, range(60)))
    await serve(desk.agent(limits=Limits(concurrency=1)), concurrency=2)
    await until(lambda: desk.began)
    urgent = await client.submit("desk", "urgent", priority="high")
    await first(client.tap(since="1m"), "limiter.queued", priority="high")
    await until(lambda: holds_back(client))
    desk.let(61)
    await urgent.result()
    assert (len([each async for each in group.results()]), desk.began[1]) == (60, "urgent")


async def holds_back(client):
    return (await client.backlog())["desk"] > 40 and [each.active for each in await client.workers()] == [1]


async def test_a_script_says_at_once_that_its_session_is_paused(client, serve, desk):
    run = await client.submit("desk", "ada", session="s")
    await run.pause()
    await serve(agent := desk.agent())
    await reaches(run, "paused")
    with pytest.raises(RunWaiting, match=f"trouper runs resume {run.id}"):
        await agent.arun("Next", session="s")
