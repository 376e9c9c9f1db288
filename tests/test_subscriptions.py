"""Durable subscriptions."""

import asyncio

import pytest

from tests.support.waiting import the_dead_letter, until
from trouper import Agent, NotFound, UsageError, Worker, subscribe
from trouper.testing import ScriptedModel


@pytest.fixture
async def say(client, serve):
    await serve(Agent("echo", model=ScriptedModel(lambda request: request.messages[-1].text)))

    async def say(*texts):
        await asyncio.gather(*[(await client.submit("echo", str(text))).result() for text in texts])

    return say


def noting(seen, **options):
    return subscribe("agent.run.after", name="audit", **options)(lambda event: seen.append(event.data["output"]))


async def test_it_begins_when_first_hosted_and_resumes_where_it_stopped(broker, client, say):
    seen = []
    await say("before")
    async with Worker(noting(seen)):
        await say("one")
        await until(lambda: seen)
    await say("two")
    fleet = await client.ps()
    assert (fleet.subscriptions["audit"] > 0, fleet.unhosted) == (True, ["audit"])
    broker.restart()
    async with Worker(noting(seen, replay=True)):
        await until(lambda: "two" in seen)
        with pytest.raises(UsageError, match="still hosts"):
            await client.unsubscribe("audit")
    assert set(seen) == {"one", "two"}
    await client.unsubscribe("audit")
    with pytest.raises(NotFound):
        await client.unsubscribe("audit")
    async with Worker(noting(seen, replay=True)):
        await until(lambda: "before" in seen)


async def test_workers_share_the_events_and_handling_writes_nothing(bus, say, serve):
    began, gate = [], asyncio.Event()

    @subscribe("agent.run.after", concurrency=2)
    async def audit(event, deps):
        began.append((deps, event.data["output"]))
        await gate.wait()

    for name in "ab":

        async def lifespan(name=name):
            yield name

        await serve(audit, lifespan=lifespan)
    await say(*range(30))
    await until(lambda: len(began) == 4)
    assert sorted(deps for deps, _ in began) == ["a", "a", "b", "b"]
    end = await bus.journal.end()
    gate.set()
    await until(lambda: len(began) == 30)
    assert (sorted(int(text) for _, text in began), await bus.journal.end()) == (list(range(30)), end)


async def test_a_handler_that_keeps_failing_leaves_a_dead_letter_and_holds_up_no_other(client, say, serve):
    seen, alerts, broken = [], [], {"bad"}

    @subscribe("*", retries=2)
    def audit(event):
        if event.type == "agent.run.after":
            seen.append(event.data["output"])
            assert event.data["output"] not in broken

    await serve(audit, subscribe("mail.error", name="alert")(lambda event: alerts.append(event.name)))
    await say("bad", "good")
    letter = await the_dead_letter(client)
    assert (sorted(seen), letter.attempts, "not in broken" in letter.traceback) == (["bad"] * 3 + ["good"], 3, True)
    assert await until(lambda: alerts) == ["audit"]
    broken.clear()
    await client.retry_dead_letter(letter.id)
    await until(lambda: len(seen) == 5)


async def test_handlers_that_fail_on_each_others_failures_come_to_rest(client, say, serve):
    await serve(*(subscribe("*r", name=name, retries=0)(lambda event: 1 / 0) for name in "ab"))
    await say("Hi")  # Two events match: the model call's end and the run's.

    async def is_at_rest():
        fleet = await client.ps()
        return fleet.dead_letters >= 8 and not any(fleet.subscriptions.values()) and fleet

    await until(is_at_rest)
    assert {(each.attempts, each.cause[:17]) for each in await client.dead_letters()} == {(1, "ZeroDivisionError")}
    keys = [each.to.key for each in await client.dead_letters()]
    assert sorted(key.split("-")[0] for key in keys) == ["=+echo"] * 4 + ["=+event"] * 4


async def test_a_bad_subscription_is_refused():
    with pytest.raises(UsageError, match="which events"):
        subscribe(lambda event: None)
    with pytest.raises(UsageError, match="must take an event"):
        subscribe("*", name="s")(lambda: None)
    with pytest.raises(UsageError, match="never be called"):
        await Worker(subscribe("run.done", name="s")(lambda event: None)).__aenter__()
