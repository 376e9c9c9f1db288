"""Typed output, from a model, a script and the fleet."""

import json
from datetime import datetime
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, field_validator

import trouper
from tests.support.waiting import types
from trouper import Agent, Limits, RunFailed, UsageError, tool
from trouper.errors import InvalidOutput
from trouper.providers.messages import Reply
from trouper.testing import ScriptedModel, call


class City(BaseModel):
    name: str
    founded: datetime | None = None

    @field_validator("name")
    @classmethod
    def _capitalised(cls, name):
        assert name.istitle(), "it needs a capital"
        return name


class Unknown(BaseModel):
    value: Literal["unknown"]


class Tree(BaseModel):
    children: list["Tree"]


class Price(BaseModel):
    cents: int = Field(alias="Dollars")

    @field_validator("cents")
    @classmethod
    def _in_cents(cls, dollars):
        return dollars * 100


OSLO = City(name="Oslo")


@pytest.mark.parametrize(
    ("output", "text", "expected"),
    [
        (City, '{"name": "Oslo"}', OSLO),
        (City, 'Here it is:\n```json\n{"name": "Oslo"}\n```\nAnything else?', OSLO),
        (City, '<think>{"name": "Rome"}</think>\n{"name": "Oslo"}', OSLO),
        (list[City], '{"value": [{"name": "Oslo"}]}', [OSLO]),
        (list[City], '[{"name": "Oslo"}]', [OSLO]),
        (City | Unknown, '{"value": {"name": "Oslo"}}', OSLO),
        (City | Unknown, '{"value": "unknown"}', Unknown(value="unknown")),
        (Literal["red", "blue"], "red\n", "red"),
        (City, '```json\n{"name": "Oslo"}\n```\nOr:\n```python\npass\n```', OSLO),
        (Annotated[list[Annotated[str, Field(pattern=r"^\p{L}+$")]], "letters"], '["é"]', ["é"]),
        (City | None, '{"value": null}', None),
        (Tree, '{"value": {"children": [{"children": []}]}}', Tree(children=[Tree(children=[])])),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        (int, f"{10**30}", 10**30),
        (Price, '{"Dollars": 2}', Price(Dollars=2)),
        ({"type": "array", "items": {"type": "integer"}}, "[1]", [1]),
    ],
)
async def test_any_type_arrives_as_itself(client, serve, output, text, expected):
    model = ScriptedModel(text)
    agent = Agent("typed", model=model, output=output)
    await serve(agent, Agent("plain", model=model))
    runs = [await client.submit(agent, "Hi"), await client.submit("plain", "Hi", output=output)]
    results = [
        await agent.arun("Hi"),
        *[await each.result() for each in (*runs, client.run(runs[0].id, output=output))],
    ]
    assert [each.output for each in (await model.complete("Hi", output=output), *results)] == [expected] * 5
    assert json.loads(model.requests[0].instructions.split("\n")[1])["type"] == "object"


@pytest.mark.parametrize("where", ["complete", "agent", "run"])
async def test_a_wrong_answer_is_sent_back_with_the_reason(where):
    model = ScriptedModel("Oslo, I think.", '{"name": "oslo"}', '{"name": "Oslo"}')
    asking = {
        "complete": lambda: model.complete("Hi", output=City),
        "agent": lambda: Agent(model=model, output=City).arun("Hi"),
        "run": lambda: Agent(model=model).arun("Hi", output=City),
    }
    result = await asking[where]()
    assert (result.output, result.usage.requests) == (OSLO, 3)
    assert ["not JSON" in model.requests[1].messages[-1].text, "capital" in model.requests[2].messages[-1].text] == [
        1,
        1,
    ]


async def test_repair_is_bounded_and_the_session_and_a_retry_go_on(client, serve):
    model = ScriptedModel(lambda request: "No" if len(model.requests) <= 2 else '{"name": "Oslo"}')
    await serve(agent := Agent("a", model=model, output=City, limits=Limits(repairs=1)))
    run = await client.submit(agent, "Hi", session="s")
    assert ((await run.result()).cause, (await types(run)).count("llm.output.error")) == ("invalid_output", 1)
    assert (await (await run.retry()).result()).output == OSLO
    assert [each.text for each in model.requests[-1].messages] == ["Hi"]
    with pytest.raises(InvalidOutput, match="not JSON"):
        await ScriptedModel(lambda _: "No").complete("Hi", output=City)


async def test_a_worker_checks_a_type_that_it_has_never_seen(client, serve):
    await serve(Agent("a", model=ScriptedModel('{"name": "Oslo", "founded": "long ago"}', '{"name": "oslo"}')))
    run = await client.submit("a", "Hi", output=City)
    with pytest.raises(InvalidOutput, match="capital"):  # Validators cannot travel.
        await run.result()
    assert (await client.run(run.id).result()).output == {"name": "oslo"}


async def test_an_answer_that_is_cut_short_is_not_repaired_or_accepted():
    with pytest.raises(RunFailed, match="Raise `max_tokens`"):
        await Agent(model=ScriptedModel(Reply("12", finish="length")), output=int).arun("Hi")


async def test_tools_come_first_and_a_final_one_must_fit_too():
    answer = tool(lambda name: {"name": name}, name="answer", final=True)
    agent = Agent(model=ScriptedModel(lambda asked: call("answer", name=asked.messages[0].text)), tools=[answer])
    assert (await agent.arun("Oslo", output=City)).output == OSLO
    with pytest.raises(RunFailed, match=r"final tool.*capital"):
        await agent.arun("oslo", output=City)


async def test_a_run_can_ask_a_typed_agent_for_text_and_a_batch_is_typed(client, serve):
    await serve(agent := Agent("a", model=ScriptedModel('{"name": "Oslo"}'), output=City))
    assert (await (await client.submit(agent, "Hi", output=str)).result()).output == '{"name": "Oslo"}'
    assert [each.output async for _, each in (await client.map(agent, ["One", "Two"])).results()] == [OSLO] * 2


async def test_a_wrong_answer_is_not_taken_for_an_empty_one_and_text_has_its_validators():
    class Invoice(BaseModel):
        total: float | None = None

    with pytest.raises(RunFailed, match="total"):
        await Agent(model=ScriptedModel(lambda _: '{"value": {"total": "much"}}'), output=Invoice | None).arun("Hi")
    name = Annotated[str, AfterValidator(lambda text: City(name=text).name)]
    assert (await Agent(model=ScriptedModel("oslo", "Oslo"), output=name).arun("Hi")).output == "Oslo"


async def test_a_stream_ends_typed_and_one_bad_answer_does_not_end_a_group(client, serve):
    await serve(agent := Agent("a", model=ScriptedModel(lambda asked: json.dumps({"name": asked.messages[0].text}))))
    assert [each async for each in agent.astream("Oslo", output=City)][-1].data["output"] == OSLO
    group = await client.map("a", ["oslo", "Oslo"], output=City)
    assert {n: each.cause async for n, each in group.results()} == {0: "invalid_output", 1: None}


def test_what_is_no_type_is_refused():
    with trouper.connect() as client:
        for output in (object(), {"type": "nothing"}, {"name": "string"}, {"type": str}):
            with pytest.raises(UsageError, match="output"):
                client.submit("a", "Hi", output=output)
