"""Real processes, killed and frozen."""

import asyncio
import random
import signal
from collections import Counter
from pathlib import Path

import pytest

import trouper
from tests.apps.shop import Append, Log, Read
from tests.support.effects import effects, release
from tests.support.processes import APPS
from tests.support.waiting import first, until

UNKNOWN = "its outcome is unknown"


async def owner_of_hold(workers, number=0):
    line = (await until(lambda: effects()[number:]))[0]
    return next(worker for worker in workers if worker.pid == int(line.split()[-1]))


async def takeovers(client):
    return [event async for event in client.tap("actor.takeover", follow=False)]


async def test_200_runs_survive_random_kills_and_freezes(hasty, client, processes):
    chance = random.Random(7)
    start = lambda: processes.worker("shop.py", "--concurrency", "6", PAUSE="0.08")  # noqa: E731
    workers = list(await asyncio.gather(start(), start(), start()))
    sessions = [(("shop", "front")[n % 2], f"s{n}") for n in range(40)]
    tasks = [
        (*each, f"charge {each[1]}-{turn}a; fetch x; charge {each[1]}-{turn}b")
        for turn in range(5)
        for each in sessions
    ]
    runs = [await client.submit(name, text, session=session) for name, session, text in tasks]

    async def freeze(worker):
        """Until another worker has given it up, if it held anything."""
        worker.signal(signal.SIGSTOP)
        await trouper.loops.within(4, first(client.tap(since="1h"), "actor.takeover", previous=worker.id))
        worker.signal(signal.SIGCONT)

    faults = ["kill", "freeze"] * 3
    chance.shuffle(faults)
    marks = dict(zip(sorted(chance.sample(range(5, 120), len(faults))), faults, strict=True))
    ended = 0
    async for _ in client.tap("agent.run.after", since="1h"):
        victim = chance.randrange(3)
        if marks.get(ended := ended + 1) == "kill":
            await workers[victim].kill()
            workers[victim] = await start()
        elif ended in marks:
            await freeze(workers[victim])
        if ended == max(marks):
            break

    results = await asyncio.gather(*(run.result() for run in runs))
    assert Counter(each.status for each in results) == {"completed": 200}
    assert await takeovers(client)
    charges = Counter(line for line in effects() if line.startswith("charge"))
    assert set(charges.values()) == {1}
    for (_, _, text), result in zip(tasks, results, strict=True):
        for step, told in zip(text.split("; "), result.output.split("; "), strict=True):
            assert told == "fetched x" if step == "fetch x" else step in charges or UNKNOWN in told
    for name, session in sessions:
        history = await client.history(name, session)
        assert [m.text for m in history if m.role == "user"] == [text for _, s, text in tasks if s == session]
    await until(lambda: no_backlog(client))


async def no_backlog(client):
    return not await client.backlog()


@pytest.mark.parametrize("agent", ["shop", "front"])
async def test_a_call_in_doubt_is_reported_and_not_repeated(client, processes, agent):
    workers = await asyncio.gather(*(processes.worker("shop.py") for _ in range(3)))
    run = await client.submit(agent, "hold a; charge b")
    await (await owner_of_hold(workers)).kill()
    held, charged = (await run.result()).output.split("; ")
    assert UNKNOWN in held
    assert (charged, len(effects()), len(await takeovers(client))) == ("charged b", 2, 1)


@pytest.mark.parametrize("agent", ["shop", "front"])
async def test_an_idempotent_call_is_retried_with_the_same_key(hasty, client, processes, agent):
    workers = await asyncio.gather(processes.worker("shop.py"), processes.worker("shop.py"))
    run = await client.submit(agent, "hold_again a")
    await (await owner_of_hold(workers)).kill()
    release()
    assert (await run.result()).output == "held a"
    (*one, pid), (*two, other) = (line.split() for line in effects())
    assert (one, pid != other) == (two, True)


@pytest.mark.parametrize("agent", ["shop", "front"])
@pytest.mark.parametrize("approved", [True, False])
async def test_a_person_can_decide_on_a_call_in_doubt(hasty, client, processes, agent, approved):
    workers = await asyncio.gather(processes.worker("shop.py"), processes.worker("shop.py"))
    run = await client.submit(agent, "hold_asking a")
    await (await owner_of_hold(workers)).kill()
    await first(run.stream(), "approval.before")
    release()
    (request,) = await client.approvals()
    assert (request.run_id, request.tool, request.arguments, request.in_doubt) == (
        run.id,
        "hold_asking",
        {"item": "a"},
        True,
    )
    await (client.approve(request.id) if approved else client.deny(request.id, "It went through."))
    output = (await run.result()).output
    assert output == "held a" if approved else output.endswith("not to repeat it. It went through.")
    assert len(effects()) == 1 + approved


async def test_a_toolset_keeps_running_when_its_callers_worker_dies(client, processes):
    caller, _ = await asyncio.gather(*(processes.worker("shop.py", "--only", each) for each in ("front", "till")))
    run = await client.submit("front", "hold a")
    await until(effects)
    await caller.kill()
    release()
    await first(client.tap(since="1h"), "toolset.call.after", ok=True)
    await processes.worker("shop.py", "--only", "front")
    assert ((await run.result()).output, len(effects())) == ("held a", 1)


async def test_a_tool_that_outlasts_many_leases_runs_once(hasty, client, plain, processes):
    heartbeats = await plain.subscribe("$JS.ACK.*.task_shop.>")
    await asyncio.gather(processes.worker("shop.py"), processes.worker("shop.py"))
    run = await client.submit("shop", "hold a")
    await until(effects)
    for _ in range(24):  # Six leases, and longer than the grace.
        while client._bus.subjects.task_stream not in (await heartbeats.next_msg(60)).subject:
            pass
    release()
    assert ((await run.result()).output, len(effects()), await takeovers(client)) == ("held a", 1, [])


async def test_a_tool_that_blocks_the_loop_for_five_seconds_keeps_its_result(client, processes):
    await asyncio.gather(processes.worker("shop.py"), processes.worker("shop.py"))
    run = await client.submit("shop", "block 5")
    assert ((await run.result()).output, effects(), await takeovers(client)) == ("unblocked", ["block 5"], [])


async def test_a_tool_that_blocks_past_the_grace_is_fenced_and_named(hasty, client, processes):
    workers = await asyncio.gather(processes.worker("shop.py"), processes.worker("shop.py"))
    run = await client.submit("shop", "block 6")
    assert UNKNOWN in (await run.result()).output
    (takeover,) = await takeovers(client)
    blocked = next(worker for worker in workers if worker.id == takeover.data["previous"])
    assert "tool block" in await blocked.line("taken over", err=True)
    assert effects() == ["block 6"]


async def test_a_frozen_owner_that_thaws_writes_nothing_and_starts_nothing(hasty, client, processes):
    workers = await asyncio.gather(processes.worker("shop.py"), processes.worker("shop.py"))
    run = await client.submit("shop", "hold a; charge b")
    owner = await owner_of_hold(workers)
    owner.signal(signal.SIGSTOP)
    assert UNKNOWN in (await run.result()).output
    before = await run.events()
    release()
    owner.signal(signal.SIGCONT)
    await owner.line("taken over", err=True)
    assert (await run.events(), effects()[1:]) == (before, ["charge b"])


async def test_a_tool_that_spans_a_broker_restart_runs_once_and_keeps_its_result(broker, client, processes):
    workers = await asyncio.gather(processes.worker("shop.py"), processes.worker("shop.py"))
    run = await client.submit("shop", "hold a", session="s")
    owner = await owner_of_hold(workers)
    other = next(worker for worker in workers if worker is not owner)
    # The hard case: the other worker is back first, is sent the ticket, and finds nobody at the owner's address.
    owner.signal(signal.SIGSTOP)
    broker.restart()
    await other.line("Reconnected", err=True)
    await client.submit("shop", "next", session="s")
    await until(lambda: any_active(client))
    owner.signal(signal.SIGCONT)
    release()
    assert ((await run.result()).output, len(effects()), await takeovers(client)) == ("held a", 1, [])


async def any_active(client):
    return any(worker.active for worker in await client.workers())


async def test_100_runs_end_when_the_broker_restarts_during_their_takeover(hasty, broker, client, processes):
    doomed = await processes.worker("shop.py")
    runs = [await client.submit("shop", f"hold_again {n}") for n in range(100)]
    await until(lambda: len(effects()) == 100)
    await processes.worker("shop.py")
    await doomed.kill()
    await first(client.tap(since="1h"), "actor.takeover")
    broker.restart()
    release()
    assert [(await run.result()).output for run in runs] == [f"held {n}" for n in range(100)]


async def test_a_draining_worker_finishes_its_tool_takes_nothing_new_and_hands_the_rest_over(client, processes):
    old = await processes.worker("shop.py")
    run = await client.submit("shop", "hold a; hold b")
    await until(effects)
    old.signal(signal.SIGTERM)
    await old.line("Draining", err=True)
    late = await client.submit("shop", "hold c")
    release()
    assert (await old.finished()).code == 0
    assert ((await late.info()).status, len(effects())) == ("queued", 1)
    new = await processes.worker("shop.py")
    assert [(await each.result()).output for each in (run, late)] == ["held a; held b", "held c"]
    assert ([line.split()[-1] for line in effects()[1:]], await takeovers(client)) == ([str(new.pid)] * 2, [])


async def test_a_stream_withdraws_the_text_of_a_killed_worker_and_converges(hasty, client, processes):
    doomed = await processes.worker("shop.py", WORD_PAUSE="0.2")
    run = await client.submit("shop", "charge a; charge b; charge c; charge d")
    text, withdrawn = "", []
    async for event in run.stream():
        if event.type == "llm.call.delta":
            text += event.data["text"]
            if doomed.process.returncode is None:
                await doomed.kill()
                await processes.worker("shop.py")
        elif event.type == "llm.call.error":
            text, withdrawn = "", [*withdrawn, text]
    assert text == (await run.result()).output == "charged a; charged b; charged c; charged d"
    assert len(withdrawn) == 1
    assert text.startswith(withdrawn[0])


async def test_an_actor_takes_each_message_once_and_in_order_while_its_workers_die(hasty, client, processes):
    workers = list(await asyncio.gather(*(processes.worker("shop.py", "--only", "log") for _ in range(3))))

    async def send(key):
        for n in range(300):
            await client.tell(Log, key, Append(item=str(n)))
            if key == "a" and n in (100, 200):
                workers.pop().signal(signal.SIGKILL)

    await asyncio.gather(*map(send, "abc"))
    for key in "abc":
        assert await client.ask(Log, key, Read(), timeout=None) == [str(n) for n in range(300)]


async def test_a_killed_script_carries_on_when_it_is_started_again(embedded, processes):
    script = await processes.python(APPS / "script.py", "charge a; hold_again b; charge c", "ada")
    await until(lambda: len(effects()) == 2)
    await script.kill()
    release()
    again = await (await processes.python(APPS / "script.py", "next", "ada")).finished()
    assert (again.out, again.err) == ("next after 4 turns\n", "")
    assert [line.split()[:2] for line in effects()] == [["charge", "a"], ["hold", "b"], ["hold", "b"], ["charge", "c"]]


async def test_the_same_id_resumes_a_killed_scripts_run(processes):
    arguments = (APPS / "script.py", "charge a; hold_again b", "ada", "job")
    script = await processes.python(*arguments)
    await until(lambda: len(effects()) == 2)
    await script.kill()
    release()
    assert (await (await processes.python(*arguments)).finished()).out == "charged a; held b\n"
    assert effects().count("charge a") == 1


async def test_a_worker_leaves_a_live_scripts_run_alone_and_finishes_a_dead_ones(hasty, client, bus, processes):
    await processes.worker("shop.py")
    script = await processes.python(APPS / "script.py", "hold_again a", "ada", "job")
    assert await owner_of_hold([script])
    run = client.run("shop:ada:job")

    async def is_anchored():
        return (await bus.journal.head(run.address)).entry.anchor

    await until(is_anchored)  # The worker has had the script's wake-up, and has passed it on.
    assert await takeovers(client) == []
    await script.kill()
    release()
    assert (await run.result()).output == "held a"


async def test_a_script_says_at_once_when_a_crash_has_left_a_question(client, processes):
    arguments = (APPS / "script.py", "hold_asking a", "ada", "job")
    script = await processes.python(*arguments)
    await until(effects)
    await script.kill()
    release()
    blocked = await (await processes.python(APPS / "script.py", "next", "ada")).finished()
    (request,) = await client.approvals()
    assert f"trouper approvals approve {request.id}" in blocked.err
    await client.approve(request.id)
    assert (await (await processes.python(*arguments)).finished()).out == "held a\n"
    assert len(await client.runs()) == 1


@pytest.mark.parametrize("text", ["hold a", "think"])
async def test_ctrl_c_cancels_a_scripts_run(client, processes, text):
    script = await processes.python(APPS / "script.py", text, "ada", "job")
    await until(effects if text == "hold a" else Path("bought").exists)
    script.signal(signal.SIGINT)
    assert "KeyboardInterrupt" in (await script.finished()).err
    assert (await client.run("shop:ada:job").info()).status == "cancelled"


async def test_a_script_that_gives_up_spares_the_turn_it_was_finishing_and_queues_nothing(hasty, client, processes):
    from tests.apps.shop import shop

    script = await processes.python(APPS / "script.py", "hold_again a", "ada", "job")
    await until(effects)
    await script.kill()
    waiting = asyncio.create_task(shop.arun("next", session="ada"))
    await until(lambda: len(effects()) == 2)
    await trouper.loops.cancel([waiting])
    release()
    assert (await first(client.tap(since="1m"), "tool.call.after")).data["result"] == "held a"
    assert [each.id for each in await client.runs()] == ["shop:ada:job"]
