"""Messages that steer a run, together with cuts, failures and retries."""

import asyncio

import pytest

from tests.support.waiting import first, until
from trouper import Agent, ModelError, Skill, hook
from trouper.history import Window
from trouper.testing import ScriptedModel, call


@pytest.fixture
def steered(client, serve):
    """Runs "Pay 900", and steers it while its five calls are in flight. Returns the run, and the agent's model."""

    async def steered(then, *, steer={}, **options):  # noqa: B006
        gate, begun = asyncio.Event(), []

        async def send() -> str:
            begun.append(1)
            await gate.wait()
            return "Sent"

        model = ScriptedModel(lambda asked: then(asked) if begun else [call("send")] * 5)
        await serve(Agent("a", model=model, tools=[send], **options))
        run = await client.submit("a", "Pay 900", session="s")
        await until(lambda: begun)
        steering = await client.submit("a", "No, 90", session="s", if_busy="steer", **steer)
        await first(steering.stream(), "agent.run.queued")
        gate.set()
        await run.result()
        return run, model

    return steered


def said(request):
    return [each.text for each in request.messages if each.role != "assistant"]


async def test_a_window_keeps_the_latest_step(steered):
    _, model = await steered(lambda _: "Done", history=Window(6))
    assert said(model.requests[-1]) == ["Pay 900", *["Sent"] * 5, "No, 90"]


async def test_a_retry_keeps_the_correction(steered):
    replies = [ModelError("Down"), "Done"]
    run, model = await steered(lambda _: replies.pop(0))
    await (await run.retry()).result()
    assert (replies, said(model.requests[-1])) == ([], ["Pay 900", *["Sent"] * 5, "No, 90"])


async def test_it_may_invoke_a_skill(steered):
    _, model = await steered(lambda _: "Done", skills=Skill("tax", "Taxes", "Add VAT."), steer={"skills": ["tax"]})
    assert ["Add VAT." in each.instructions for each in model.requests] == [False, True]


async def test_a_task_that_the_provider_refuses_leaves_the_session_with_what_steered_it(client, serve):
    model = ScriptedModel(lambda asked: ModelError("Refused") if "Bad" in said(asked) else "Fine")
    gate = asyncio.Event()

    @hook("agent.step.before")
    async def dawdle(_):
        await gate.wait()

    await serve(Agent("a", model=model, hooks=dawdle))
    run = await client.submit("a", "Bad", session="s")
    await first(run.stream(), "agent.run.before")
    await first((await client.submit("a", "More", session="s", if_busy="steer")).stream(), "agent.run.queued")
    gate.set()
    assert ((await run.result()).status, said(model.requests[0])) == ("failed", ["Bad", "More"])
    assert (await (await client.submit("a", "Next", session="s")).result()).output == "Fine"
