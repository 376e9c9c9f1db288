"""Supervisors of runs."""

import asyncio
from collections import Counter

import pytest

from tests.support.waiting import first, reaches, the_dead_letter, until
from trouper import Agent, Context, ModelError, Supervisor, UsageError
from trouper.actors.supervisor.restarts import Policy
from trouper.testing import ScriptedModel, call


class Crew:
    def __init__(self):
        self.work = Counter()
        self.failures = Counter()
        self.contexts = []
        self.gate = asyncio.Event()

    def member(self, name, *, fails=0, waits=False):
        self.failures[name] = fails

        async def work(ctx: Context) -> None:
            self.work[name] += 1
            self.contexts.append(ctx)
            if waits:
                await self.gate.wait()

        def answer(request):
            self.failures[name] -= 1
            return ModelError(f"{name} broke.") if self.failures[name] >= 0 else f"{name} on {request.messages[0].text}"

        return Agent(name, model=ScriptedModel(call("work"), answer), tools=[work])


@pytest.fixture
def crew():
    return Crew()


async def restarts(run):
    return [event for event in await run.events() if event.type == "supervisor.restart"]


async def test_one_for_one_restarts_only_the_failed_child_from_where_it_was(client, serve, crew):
    children = [crew.member("flaky", fails=2), crew.member("steady")]
    await serve(*children, concurrency=1)
    await serve(boss := Supervisor("boss", children, backoff=0.01))
    run = await client.submit(boss, "tides", user="ada", priority="high", deadline="1h", context={"k": 1})
    result = await run.result()
    assert result.output == {"flaky": "flaky on tides", "steady": "steady on tides"}
    assert (crew.work, result.usage.requests, await client.dead_letters()) == ({"flaky": 1, "steady": 1}, 4, [])
    assert [round(each.data["at"] - each.time, 4) for each in await restarts(run)] == [0.01, 0.02]
    deadline = (await run.info()).deadline
    assert [(c.user, c.priority, c.deadline, c.context) for c in crew.contexts] == [
        ("ada", "high", deadline, {"k": 1})
    ] * 2


async def test_one_for_all_stops_the_others_and_starts_everyone_afresh(client, serve, crew):
    slow, flaky = crew.member("slow", waits=True), crew.member("flaky", fails=1)
    await serve(Supervisor("boss", ["slow", "flaky"], strategy="one_for_all", backoff=0), slow)
    run = await client.submit("boss", "tides")
    await until(lambda: crew.work["slow"])
    await serve(flaky)
    await until(lambda: crew.work["slow"] == 2)
    crew.gate.set()
    assert ((await run.result()).status, crew.work) == ("completed", {"slow": 2, "flaky": 2})
    assert [each.status for each in await client.runs(name="slow")] == ["completed", "cancelled"]


async def test_a_spent_budget_escalates_to_the_top_and_a_retry_keeps_what_was_done(client, serve, crew):
    done, broken = crew.member("done"), crew.member("broken", fails=100)
    team = Supervisor("team", [broken], restarts=1, backoff=0)
    await serve(done, team, Supervisor("top", [done, team], restarts=1, backoff=0))
    run = await client.submit("top", "tides")
    await first(run.stream(), "supervisor.child.after", child="done")
    await serve(broken)
    assert (await run.result()).error == (
        "top has spent its 1 restart, and team has failed: "
        "team has spent its 1 restart, and broken has failed: broken broke."
    )
    letter = await the_dead_letter(client)
    assert (letter.run_id, letter.attempts, crew.failures["broken"]) == (run.id, 2, 96)

    crew.failures.clear()
    output = (await (await client.retry_dead_letter(letter.id)).result()).output
    assert (output, crew.work) == (
        {"done": "done on tides", "team": {"broken": "broken on tides"}},
        {"done": 1, "broken": 1},
    )


async def test_pause_and_cancel_reach_the_children(client, serve, crew):
    slow = crew.member("slow", waits=True)
    await serve(slow, Supervisor("boss", [slow]))
    run = await client.submit("boss", "tides")
    await until(lambda: crew.work)
    child = client.run((await reaches(run, "waiting")).children["slow"])
    await run.pause()
    await reaches(child, "paused")
    await run.resume()
    await reaches(child, "running")
    await run.cancel()
    assert [(await each.result()).status for each in (run, child)] == ["cancelled"] * 2


async def test_a_child_that_a_person_cancels_is_not_restarted(client, serve, crew):
    slow = crew.member("slow", waits=True)
    await serve(slow, Supervisor("boss", [slow]))
    run = await client.submit("boss", "tides")
    await until(lambda: crew.work)
    await client.run((await run.info()).children["slow"]).cancel()
    assert ((await run.result()).status, await restarts(run)) == ("cancelled", [])


def test_the_budget_counts_only_recent_restarts():
    policy = Policy.of(strategy="one_for_one", restarts=3, within=10, backoff=1, max_backoff=3)
    assert [policy.pause(earlier, 100) for earlier in ([], [99], [98, 99], [97, 98, 99], [1, 2, 99])] == [
        1,
        2,
        3,
        None,
        2,
    ]


@pytest.mark.parametrize(
    ("children", "options", "message"),
    [
        ([], {}, "list of children"),
        ("scout", {}, "list of children"),
        (["a", "a"], {}, "name of their own"),
        (["boss"], {}, "name of their own"),
        (["a"], {"strategy": "rest_for_one"}, "one_for_all"),
        (["a"], {"restarts": -1}, "restarts"),
    ],
)
def test_a_bad_definition_is_refused(children, options, message):
    with pytest.raises(UsageError, match=message):
        Supervisor("boss", children, **options)


async def test_a_corrected_input_reaches_children_that_had_completed_and_repeats_no_call(client, serve, crew):
    steady, flaky = crew.member("steady"), crew.member("flaky", fails=1)
    await serve(steady, Supervisor("boss", [steady, flaky], restarts=0))
    run = await client.submit("boss", "wrong")
    await first(run.stream(), "supervisor.child.after")
    await serve(flaky)
    await run.result()
    output = (await (await run.retry("right")).result()).output
    assert (output, crew.work) == ({"steady": "steady on right", "flaky": "flaky on right"}, {"steady": 1, "flaky": 1})
