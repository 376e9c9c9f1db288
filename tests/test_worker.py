"""`Worker`: slots, placement, and living inside another application."""

import asyncio
import gc
import signal
import threading
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

import trouper
from tests.support.waiting import first, take, types, until
from trouper import Agent, Context, Limits, Toolset, UsageError, Worker, remote
from trouper.actors.kernel import intake
from trouper.testing import ScriptedModel, call


async def one() -> int:
    return 1


async def test_it_changes_no_setting_and_leaves_nothing_behind(client):
    def settings():
        handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
        return handlers, gc.get_threshold(), gc.get_freeze_count(), asyncio.get_event_loop_policy()

    life = []

    @asynccontextmanager
    async def lifespan():
        life.append("open")
        yield "pool"
        life.append("closed")

    def deps(ctx: Context) -> str:
        return ctx.deps

    agent = Agent("a", model=ScriptedModel(call("deps"), lambda request: request.messages[-1].text), tools=[deps])
    before, tasks = settings(), asyncio.all_tasks()
    async with Worker(agent, lifespan=lifespan) as worker:
        assert ((await (await client.submit(agent, "Go")).result()).output, settings()) == ("pool", before)
        assert [(each.id, each.hosts) for each in await client.workers()] == [(worker.id, {"a": "agent"})]
    assert (life, asyncio.all_tasks(), await client.workers()) == (["open", "closed"], tasks, [])


async def test_slots_are_shared_by_all_names_and_a_new_worker_takes_the_backlog(client, serve):
    free, active = asyncio.Event(), []

    async def slow(_):
        active.append(1)
        await free.wait()
        return "Done."

    agents = [Agent(name, model=ScriptedModel(slow)) for name in "ab"]
    await serve(*agents, concurrency=3)
    runs = [await client.submit(name, "Go") for name in "ab" * 5]
    await until(lambda: len(active) >= 3)
    assert [each.active for each in await client.workers()] == [3]
    await serve(*agents, concurrency=4)
    await until(lambda: len(active) >= 7)
    assert ([each.active for each in await client.workers()], len(active)) == ([3, 4], 7)
    free.set()
    assert {(await run.result()).output for run in runs} == {"Done."}


async def test_a_waiting_run_holds_no_slot_and_goes_ahead_of_new_tasks(client, serve):
    box = Toolset("box", [one])
    runs = [await client.submit("a", "Go") for _ in range(30)]
    await serve(Agent("a", model=ScriptedModel(call("one"), "Done."), tools=[box]), box, concurrency=1)
    assert {(await run.result()).output for run in runs} == {"Done."}
    order = [each.type for each in await take(client.tap("agent.run.*", since="1m"), 60)]
    assert "agent.run.after" in order[:20]


async def test_a_run_that_waits_for_a_toolset_is_on_no_worker(client, serve):
    await serve(Agent("a", model=ScriptedModel(call("one"), "Done."), tools=[Toolset("box", [one])]))
    run = await client.submit("a", "Go")
    await first(run.stream(), "tool.call.before")

    async def is_idle():
        return [each.active for each in await client.workers()] == [0] and await client.backlog() == {"box": 1}

    await until(is_idle)
    assert list((await run.info()).toolsets.values()) == ["box"]


async def test_a_toolset_that_comes_after_the_deadline_does_not_run_the_call(client, serve):
    calls = []
    box = Toolset("box", [trouper.tool(lambda: calls.append(1), name="late")])
    await serve(Agent("a", model=ScriptedModel(call("late"), "Done."), tools=[box], limits=Limits(seconds=0.5)))
    run = await client.submit("a", "Go", session="s")
    assert "time limit" in (await run.result()).error
    before = await types(run)
    await serve(box)
    await first(client.tap(since="1m"), "toolset.call.after")
    assert (calls, await types(run), before.count("tool.call.error")) == ([], before, 1)


async def test_a_remote_toolsets_tools_are_learned_and_a_clash_is_named(client, serve):
    model = ScriptedModel(lambda request: " ".join(each.name for each in request.tools))
    await serve(Agent("a", model=model, tools=[remote("box")]), Agent("b", model=model, tools=[one, remote("box")]))
    async with Worker(Toolset("box", [one])):
        assert (await (await client.submit("a", "Go", session="s")).result()).output == "one"
        assert "two tools named 'one'" in (await (await client.submit("b", "Go")).result()).error
    await serve(Toolset("box", [trouper.tool(one, name="two")]))
    assert (await (await client.submit("a", "Go", session="s")).result()).output == "two"


async def test_a_drain_that_times_out_leaves_the_call_in_doubt(client, serve):
    async def hang() -> None:
        began.set()
        await asyncio.Event().wait()

    began = asyncio.Event()
    agent = Agent("a", model=ScriptedModel(call("hang"), lambda request: request.messages[-1].text), tools=[hang])
    async with Worker(agent, drain_timeout=0):
        run = await client.submit("a", "Go")
        await began.wait()
    await serve(agent)
    assert "outcome is unknown" in (await run.result()).output


def test_it_refuses_what_it_cannot_host():
    twins = [Agent("a", model=ScriptedModel()) for _ in range(2)]
    for hosted, message in (((), "needs something"), ([one], "hosts agents"), (twins, "Two things are named 'a'")):
        with pytest.raises(UsageError, match=message):
            Worker(*hosted)


async def test_remote_naming_an_agent_fails_the_run_and_says_why(client, serve):
    await serve(Agent("a", model=ScriptedModel("Hi"), tools=[remote("b")]), Agent("b", model=ScriptedModel("Hi")))
    assert "remote() needs a toolset. 'b' is an agent" in (await (await client.submit("a", "Go")).result()).error


async def test_a_timer_that_comes_early_by_the_owners_clock_is_set_again(client, serve, monkeypatch):
    early = [3600]  # As if the worker that fired it were an hour ahead.
    monkeypatch.setattr(intake, "time", SimpleNamespace(time=lambda: time.time() + (early.pop() if early else 0)))
    lines = [trouper.ModelError("busy", transient=True, retry_after=0.5), "Here."]
    await serve(Agent("a", model=ScriptedModel(lambda _: lines.pop(0), retries=1)))
    assert ((await (await client.submit("a", "Go")).result()).output, early) == ("Here.", [])


async def test_a_drain_waits_for_a_thread_that_a_timeout_left_running(client):
    free, ended = threading.Event(), []
    slow = trouper.tool(lambda: ended.append(free.wait()), name="slow", timeout=0.01)

    async def free_it_once_draining():
        while not any(each.draining for each in await client.workers()):
            pass
        free.set()

    async with Worker(Agent("a", model=ScriptedModel(call("slow"), "Done."), tools=[slow])):
        await (await client.submit("a", "Go")).result()
        freeing = asyncio.create_task(free_it_once_draining())
    assert ended == [True]
    await freeing
