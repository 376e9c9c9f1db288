"""Work that kills its worker, under `worker --processes`, and that supervisor itself."""

import asyncio
import signal
from collections import Counter
from pathlib import Path

import httpx
import psutil
import pytest

from tests.apps.shop import Append, Log, Read
from tests.support.effects import effects, release
from tests.support.processes import APPS
from tests.support.waiting import first, the_dead_letter, until
from trouper import ActorError, Worker

pytestmark = pytest.mark.heavy


@pytest.fixture
async def supervised(hasty, processes):
    async def start(*arguments, app="shop.py", count=1, **variables):
        supervisor = await processes.start("worker", APPS / app, "--processes", count, *arguments, **variables)
        for _ in range(count):
            await supervisor.line("ready")
        return supervisor

    return start


async def pids(client, count, *, without=()):
    async def look():
        found = {each.pid for each in await client.workers()}
        return found if len(found) == count and not found & set(without) else None

    return await until(look)


@pytest.mark.parametrize("agent", ["shop", "front"])
async def test_a_tool_that_always_kills_its_worker_is_singled_out_and_can_be_redriven(client, supervised, agent):
    neighbours = [await client.submit(agent, f"fetch {n}; charge {n}; fetch {n}") for n in range(12)]
    poison = await client.submit(agent, "charge first; explode now; charge last")
    await supervised(PAUSE="0.1")

    result = await poison.result()
    assert (result.status, effects().count("explode now")) == ("failed", 5)
    assert "died 5 times in a row during the tool explode" in result.error
    assert {(await run.result()).status for run in neighbours} == {"completed"}
    letter = await the_dead_letter(client)
    assert (letter.run_id, letter.attempts, b"explode now" in letter.original) == (poison.id, 5, True)

    release()
    attempt = await client.retry_dead_letter(letter.id)
    assert (await attempt.result()).output == "charged first; defused; charged last"
    assert set(Counter(line for line in effects() if line.startswith("charge")).values()) == {1}
    assert await client.dead_letters() == []


@pytest.mark.parametrize(("agent", "point"), [("steered", "tool.call.before"), ("talker", "agent.run.after")])
async def test_a_hook_that_always_kills_its_worker_is_given_up(client, supervised, agent, point):
    run = await client.submit(agent, "Go", labels={"fatal": point})
    await supervised(app="steered.py", TROUPER_LEASE="0.1")
    assert ("died 5 times in a row during a hook" in (await run.result()).error, effects()) == (True, [])


async def test_neighbours_whose_calls_outlast_every_trial_are_not_blamed(client, supervised):
    runs = [await client.submit("shop", text) for text in ("linger 4", "linger 4", "implode", "linger 4")]
    await supervised(TROUPER_LEASE="0.1")
    results = [await run.result() for run in runs]
    assert [each.output for each in results] == ["lingered", "lingered", None, "lingered"]
    assert "during a model call" in results[2].error


async def test_other_work_goes_on_between_trials(hasty, client, serve):
    from tests.apps.shop import shop

    runs = [await client.submit("shop", f"hold_again {n}") for n in range(20)]
    for losses in (1, 2):
        async with Worker(shop, drain_timeout=0):
            await until(lambda: len(effects()) == 20 * losses)  # noqa: B023
    await serve(shop)
    await until(lambda: len(effects()) > 40)
    assert (await (await client.submit("shop", "Hi")).result()).status == "completed"
    assert len(effects()) < 60
    release()
    assert {(await run.result()).status for run in runs} == {"completed"}


async def test_a_batch_of_poison_does_not_spend_the_budget_of_restarts(client, supervised):
    group = await client.map("shop", ["implode"] * 4)
    await supervised("--restarts", "9", TROUPER_LEASE="0.2")
    assert [result.status async for _, result in group.results()] == ["failed"] * 4


async def test_a_model_that_keeps_calling_a_fatal_tool_is_stopped_too(client, supervised):
    await supervised()
    run = await client.submit("shop", "; ".join(["explode_once now"] * 20))
    assert ((await run.result()).status, len(effects())) == ("failed", 5)


async def test_a_message_that_kills_its_worker_is_picked_out_of_the_queue(client, supervised):
    for item in "abc":
        await client.tell(Log, "k", Append(item=item))
    asking = asyncio.create_task(client.ask(Log, "k", Append(item="explode"), timeout=None))
    await until(lambda: backlog_is(client, {"log": 4}))
    await client.tell(Log, "k", Append(item="d"))
    await supervised()
    with pytest.raises(ActorError, match="died 5 times"):
        await asking
    assert await client.ask(Log, "k", Read(), timeout=None) == ["a", "b", "c", "d"]
    release()
    await client.retry_dead_letter((await the_dead_letter(client)).id)
    assert await client.ask(Log, "k", Read(), timeout=None) == ["a", "b", "c", "d", "explode"]


async def backlog_is(client, expected):
    return await client.backlog() == expected


async def test_an_event_that_kills_its_subscriber_is_singled_out(client, supervised):
    await supervised(app="subscriber.py")
    for text in ("fine", "fatal", "finer"):
        await client.submit("shop", text)
    letter = await the_dead_letter(client)
    assert (letter.to.name, b'"fatal"' in letter.original) == ("watcher", True)
    await until(lambda: set(effects("seen")) == {"fine", "finer"})


@pytest.mark.parametrize(("strategy", "survivors"), [("one_for_one", 1), ("one_for_all", 0)])
async def test_a_dead_process_is_restarted_alone_or_with_the_others(client, supervised, strategy, survivors):
    supervisor = await supervised("--strategy", strategy, count=2)
    before = await pids(client, 2)
    psutil.Process(min(before)).kill()
    assert f"Process {min(before)} was killed by SIGKILL. Restarting" in await supervisor.line("Restarting", err=True)
    for _ in range(2 - survivors):
        await supervisor.line("ready")
    assert len(await pids(client, 2, without=[min(before)]) & before) == survivors


async def test_a_spent_budget_stops_every_process_and_fails(client, supervised):
    supervisor = await supervised("--restarts", "1", count=2)
    one, other = await pids(client, 2)
    psutil.Process(one).kill()
    (new,) = await pids(client, 2, without=[one]) - {other}
    psutil.Process(new).kill()
    finished = await supervisor.finished()
    assert (finished.code, "budget of 1 restart in 300 s is spent" in finished.err) == (1, True)
    assert not psutil.pid_exists(other)


async def test_a_process_that_hangs_is_replaced(client, supervised):
    supervisor = await supervised(TROUPER_GRACE="0.75")
    (frozen,) = await pids(client, 1)
    psutil.Process(frozen).suspend()
    await supervisor.line("has not answered", err=True)
    await pids(client, 1, without=[frozen])


async def test_an_app_that_cannot_start_is_not_restarted(processes):
    Path("bad.py").write_text("raise RuntimeError('no database')")
    finished = await processes.trouper("worker", "bad.py", "--processes", "2")
    assert (finished.code, "no database" in finished.err, "Restarting" in finished.err) == (1, True, False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_the_processes_drain_when_their_supervisor_stops_or_dies(client, supervised, number):
    supervisor = await supervised()
    run = await client.submit("shop", "hold a")
    await until(effects)
    supervisor.signal(number)
    await supervisor.line("is draining", err=True)
    release()
    assert (await supervisor.finished()).code == (0 if number == signal.SIGTERM else -number)
    assert (await first(run.stream(), "tool.call.after")).data["result"] == "held a"
    assert await client.workers() == []


@pytest.mark.parametrize("arguments", [(), ("--processes", "1")])
async def test_probes_tell_living_from_ready(broker, processes, arguments):
    worker = await processes.start("worker", APPS / "shop.py", "--health", "127.0.0.1:0", *arguments)
    async with httpx.AsyncClient(base_url=(await worker.line("Probes", err=True)).split()[-1].rstrip(".")) as http:

        async def answers(code):
            return (await http.get("/readyz")).status_code == code

        await until(lambda: answers(200))
        broker.stop()
        await until(lambda: answers(503))
        assert (await http.get("/healthz")).status_code == 200
        broker.start()
        await until(lambda: answers(200))
