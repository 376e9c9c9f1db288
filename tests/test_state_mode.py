"""State mode. The models and providers are scripted."""

import json
import re

import pytest
from pydantic import BaseModel

from tests.support.waiting import first
from tests.support.wires import PROVIDERS, check, model_of, replies
from trouper import Agent, Context, Limits, RunFailed, Toolset, UsageError, remote, tool
from trouper.actors.history.state_mode import merge_patch
from trouper.history import StateMode
from trouper.testing import ScriptedModel, call


class Shelf(BaseModel):
    label: str = ""


class Stock(BaseModel):
    seen: int = 0
    counts: dict[str, int] = {}
    shelves: list[Shelf] = []


async def look(ctx: Context, words: int = 1) -> str:
    return f"seen={ctx.state.seen:04}" + " word" * words + " end"


def part(request, name):
    (message,) = request.messages
    found = re.findall(rf"(?s)<{name}>\n(.*?)\n</{name}>", message.text)
    return found[-1] if found else None


def state_in(request):
    return Stock.model_validate_json(part(request, "state"))


def agent_with(model, tools=(look,), **options):
    return Agent("a", model=model, tools=tools, **{"history": StateMode(Stock)} | options)


async def test_over_a_thousand_steps_the_prompt_does_not_grow():
    def step(asked):
        sizes.append(len(asked.instructions + asked.messages[0].text + repr(asked.tools)))
        seen = state_in(asked).seen
        return call("look", state_patch={"seen": seen + 1}) if seen < 1000 else part(asked, "observation")

    sizes = []
    result = await agent_with(ScriptedModel(step), limits=Limits(steps=1001)).arun("Count.")
    assert (result.output, len(sizes), max(sizes) - sizes[1]) == ("seen=1000 word end", 1001, len("1000") - len("1"))


async def test_a_prompt_holds_the_procedure_the_task_the_state_and_one_capped_observation():
    steps = [call("look", words=2), call("look", words=500, state_patch={"seen": 2}), call("recall", query="0002 end")]
    model = ScriptedModel(*steps, "Done.")
    await agent_with(model, instructions="Count well.", history=StateMode(Stock, observation_chars=300)).arun("Go.")
    asked = model.requests[2]
    assert (asked.instructions.startswith("Count well."), '"shelves"' in asked.instructions) == (True, True)
    assert (part(asked, "task"), part(asked, "action")) == ("Go.", 'Called look with {"words":500}')
    assert re.fullmatch(r"(?s)seen=0002.{291}\n\[Cut after 300 .*", part(asked, "observation"))
    assert "seen=0000" not in asked.messages[0].text
    assert part(model.requests[3], "observation").startswith("[message=5 ")


@pytest.mark.parametrize(
    ("proposal", "reason"),
    [
        (call("look", state_patch={"seen": "many"}), "valid integer"),
        (call("look", state_patch={"seen": 7, "sean": 1}), "no field `sean`"),
        (call("look", state_patch={"shelves": [{"lable": "x"}]}), "no field `shelves.lable`"),
        (call("look", state_patch={"counts": {"x" * 9000: 1}}), "may take 8000"),
        (call("look", state_patch=[1]), "must be a JSON object"),
        ([call("look", state_patch={"seen": 7})] * 2, "one call"),
    ],
)
async def test_an_invalid_proposal_is_not_applied_and_is_asked_for_again_twice_at_most(proposal, reason):
    def step(asked):
        return call("look", state_patch='{"seen": 1}') if reason in (part(asked, "problem") or "") else proposal

    model = ScriptedModel(step, lambda asked: part(asked, "observation"))
    assert (await agent_with(model).arun("Go.")).output == "seen=0001 word end"
    assert (state_in(model.requests[1]), part(model.requests[2], "problem")) == (Stock(), None)

    with pytest.raises(RunFailed, match=reason):
        await agent_with(stubborn := ScriptedModel(proposal)).arun("Go.")
    assert [(state_in(each), part(each, "action")) for each in stubborn.requests] == [(Stock(), None)] * 3


async def test_the_state_is_committed_before_an_approved_remote_action_and_lasts(client, serve):
    model = ScriptedModel(
        call("count", state_patch={"counts": {"a": 1, "b": 2}}),
        call("update_state", state_patch={"counts": {"a": None, "c": 3}}),
        '{"label": "full"}',
    )
    agent = agent_with(model, [remote("store")], output=Shelf)
    await serve(agent, Toolset("store", [tool(lambda: "three", name="count", approval=True)]))
    run = await client.submit(agent, "Go.", session="s")
    asked = await first(run.stream(), "approval.before")
    assert ("session.changed" in [each.type for each in await run.events()], asked.data["arguments"]) == (True, {})
    await client.approve(asked.data["request_id"])
    assert ((await run.result()).output, part(model.requests[1], "observation")) == (Shelf(label="full"), "three")

    await agent_with(later := ScriptedModel("Hello")).arun("Again.", session="s")
    assert (state_in(later.requests[0]).counts, "Go." in later.requests[0].messages[0].text) == (
        {"b": 2, "c": 3},
        False,
    )


async def test_an_answer_of_the_wrong_type_is_corrected_with_the_observation_in_view():
    model = ScriptedModel(call("look"), "Seven", '{"label": "7"}')
    assert (await agent_with(model, output=Shelf).arun("Go.")).output == Shelf(label="7")
    assert ("not JSON" in part(model.requests[2], "problem"), part(model.requests[2], "observation")[:4]) == (
        True,
        "seen",
    )


@pytest.mark.parametrize("protocol", PROVIDERS)
async def test_every_protocol_takes_its_prompts(provider, protocol):
    model = model_of(protocol, provider, reasoning_effort="low")
    steps = [replies("", [("look", {"state_patch": {"seen": seen}})], "Hm.", "signed") for seen in (1, "many", 2)]
    provider.script = [*steps, replies('{"label": "full"}')]
    assert (await agent_with(model, output=Shelf).arun("Go.")).output == Shelf(label="full")
    for body in provider.bodies:
        check(protocol, body, model.name)
    assert all(each in json.dumps(provider.bodies[-1]) for each in ("seen=0002", "Merge Patch for the state"))


@pytest.mark.parametrize(
    ("target", "patch", "merged"),
    [
        ({"x": {"y": 1, "z": 2}, "w": None}, {"x": {"y": None}}, {"x": {"z": 2}, "w": None}),
        ({"x": [1, 2]}, {"x": [None]}, {"x": [None]}),
        ({"x": 1}, {"x": {"y": {"z": None}}, "w": None}, {"x": {"y": {}}}),
    ],
)
def test_a_patch_merges_objects_and_replaces_the_rest(target, patch, merged):
    assert merge_patch(target, patch) == merged


def test_a_state_that_cannot_work_is_refused():
    class Unset(BaseModel):
        needed: int

    with pytest.raises(UsageError, match="all have defaults"):
        StateMode(Unset)
    with pytest.raises(UsageError, match="different types of state"):
        agent_with(ScriptedModel(), state=Shelf)
