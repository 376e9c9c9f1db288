"""Agents on a real model: `make test-model URL=http://127.0.0.1:8080/v1 MODEL=name`."""

import pytest
from pydantic import BaseModel

from trouper import Agent, Budget, Model
from trouper.errors import ContextOverflow

pytestmark = pytest.mark.real_model


class Place(BaseModel):
    city: str


@pytest.fixture(params=["openai", "openai-responses", "anthropic"])
def make_model(request):
    url, name = map(request.config.getoption, ("--model-url", "--model-name"))
    return lambda **more: Model(f"{request.param}:{name}", base_url=url, temperature=0, max_tokens=64, **more)


@pytest.mark.parametrize("stream", [True, False])
async def test_an_agent_answers_through_a_tool_call(make_model, client, serve, stream):
    asked = []

    def get_weather(city: str) -> str:
        """Get the weather in a city"""
        asked.append(city)
        return "sunny"

    await serve(Agent("weather", model=make_model(stream=stream), tools=[get_weather], budgets=Budget(tokens=10_000)))
    run = await client.submit("weather", "What is the weather in Rome?")
    deltas = [event.data["text"] async for event in run.stream() if event.type == "llm.call.delta"]
    result = await run.result()
    assert (result.status, asked, result.usage.requests) == ("completed", ["Rome"], 2)
    assert "sunny" in result.output
    assert ("".join(deltas), len(deltas) > 1, result.usage.output_tokens > 0) == (result.output, stream, True)


@pytest.mark.parametrize("make_model", ["openai"], indirect=True)
async def test_an_answer_is_held_to_its_type(make_model):
    assert isinstance((await Agent(model=make_model(), output=Place).arun("Where is the Louvre?")).output, Place)


async def test_a_prompt_past_the_window_is_an_overflow(make_model):
    with pytest.raises(ContextOverflow):
        await make_model().complete("word " * 300_000)
