"""A worker is killed before, and after, each of a run's writes to the journal."""

import asyncio
import json
import signal
from collections import Counter
from contextlib import suppress

import pytest

import trouper
from tests.support.effects import effects
from tests.support.waiting import types, until
from tests.test_crashes import UNKNOWN, no_backlog

pytestmark = pytest.mark.heavy

# A run of `charge a; fetch b` with a reply_to takes this many writes: beside the agent, and with a toolset.
WRITES = {"shop": 7, "front": 19}
POINTS = [
    (name, f"{when}:{n}") for name, count in WRITES.items() for n in range(1, count + 1) for when in ("before", "after")
]


@pytest.mark.parametrize(("name", "point"), POINTS)
async def test_a_run_survives_a_crash_at_each_journal_write(
    hasty, client, plain, namespace, processes, serve, name, point
):
    from tests.apps import shop

    doomed = await processes.worker("crashing.py", CRASH=point)
    answers = await plain.subscribe("answers." + namespace)
    task = {"input": "charge a; fetch b", "id": "r", "reply_to": answers.subject}
    await plain.request(f"{namespace}.task.{name}", json.dumps(task).encode())
    assert (await doomed.finished()).code == -signal.SIGKILL
    await serve(shop.shop, shop.front, shop.till)

    answer = json.loads((await answers.next_msg(60)).data)
    charged, fetched = answer["output"].split("; ")
    assert (answer["status"], fetched) == ("completed", "fetched b")
    assert (
        effects().count("charge a") == 1
        if charged == "charged a"
        else effects().count("charge a") <= 1 and UNKNOWN in charged
    )
    assert len({line for line in effects() if line.startswith("fetch")}) == 1  # One idempotency key.
    seen = Counter(await types(client.run(answer["run_id"])))
    assert (seen["llm.call.after"], seen["agent.run.after"]) == (3, 1)
    assert len(effects("bought")) <= 3 + seen["llm.call.error"] <= 4  # Only a call in flight is bought twice.
    await until(lambda: no_backlog(client))


@pytest.mark.parametrize("name", WRITES)
async def test_the_crash_points_cover_every_write(client, bus, plain, namespace, serve, name):
    from tests.apps import shop

    async with trouper.Worker(shop.shop, shop.front, shop.till):
        answers = await plain.subscribe("answers." + namespace)
        task = {"input": "charge a; fetch b", "reply_to": answers.subject}
        await plain.request(f"{namespace}.task.{name}", json.dumps(task).encode())
        await answers.next_msg(60)
    assert await bus.journal.end() == WRITES[name]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("number", range(1, 45))
async def test_a_steered_run_survives_a_crash_at_each_journal_write(hasty, client, processes, serve, when, number):
    """The budget's writes fall differently each time, so the last numbers are past the end, and then nothing dies."""
    from tests.apps import steered

    async def approve_all():
        async for event in client.tap("approval.before", since="1m"):
            with suppress(trouper.Conflict):
                await client.approve(event.data["request_id"])

    async def replace_when_dead():
        await doomed.process.wait()
        await serve(steered.steered, steered.far)

    doomed = await processes.worker("crashing.py", CRASH=f"{when}:{number}")
    chores = [asyncio.create_task(each()) for each in (approve_all, replace_when_dead)]
    result = await (await client.submit("steered", "hush Go")).result()
    await trouper.loops.cancel(chores)
    assert doomed.process.returncode == -signal.SIGKILL or number > 30
    assert doomed.process.returncode is None or number < 44
    task, *told = result.output["told"].split("; ")
    assert (task, max(Counter(effects()).values(), default=1)) == ("Go", 1)
    assert all(text == f"paid {item}" or UNKNOWN in text for text, item in zip(told, "aB", strict=True))
    assert result.output["paid"] == [text[-1] for text in told if UNKNOWN not in text]
    events = [each async for each in client.tap(follow=False)]
    assert ("hush" in repr(events), Counter(each.type for each in events)["approval.before"]) == (False, 1)


TEAM_WRITES = {"company": 8, "department": 10, "clerk": 6}  # At most: outcomes that come together share a write.


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(("name", "number"), [(e, n + 1) for e, count in TEAM_WRITES.items() for n in range(count)])
async def test_a_team_on_three_workers_survives_a_crash_at_each_write(
    hasty, client, processes, serve, name, number, when
):
    from tests.apps import team

    doomed = await processes.worker("crashing.py", "--only", name, CRASH=f"{when}:{number}")
    for other in TEAM_WRITES.keys() - {name}:
        await serve(getattr(team, other))
    run = await client.submit("company", "Go")
    ending = [asyncio.create_task(each) for each in (run.result(), doomed.finished())]
    await asyncio.wait(ending, return_when=asyncio.FIRST_COMPLETED)
    await serve(getattr(team, name))
    assert (await ending[0]).output == "A+B"
    ending[1].cancel()

    events = [each async for each in client.tap(since="1h", follow=False)]
    lost = sum(each.data.get("status") == "lost" for each in events)
    assert sorted(line.split()[0] for line in set(effects())) == ["A", "A+B", "B"]  # One key for each step.
    assert len(effects()) <= 3 + lost  # Only one in flight is repeated.
    assert Counter(each.type for each in events)["llm.call.after"] == 2
    assert Counter(e.name for e in events if e.type == "agent.run.after") == {"company": 1, "department": 2, "clerk": 2}
