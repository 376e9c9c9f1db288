"""An agent on a real model: `make test-model URL=http://127.0.0.1:8080/v1 MODEL=name`."""

import pytest

from trouper import Agent, Model

pytestmark = pytest.mark.real_model


@pytest.mark.parametrize("stream", [True, False])
async def test_an_agent_answers_through_a_tool_call(request, client, serve, stream):
    asked = []

    def get_weather(city: str) -> str:
        """Get the weather in a city"""
        asked.append(city)
        return "sunny"

    url, name = map(request.config.getoption, ("--model-url", "--model-name"))
    model = Model(f"openai:{name}", base_url=url, stream=stream, temperature=0, max_tokens=64)
    await serve(Agent("weather", model=model, tools=[get_weather]))
    run = await client.submit("weather", "What is the weather in Rome?")
    deltas = [event.data["text"] async for event in run.stream() if event.type == "llm.call.delta"]
    result = await run.result()
    assert (result.status, asked, result.usage.requests) == ("completed", ["Rome"], 2)
    assert "sunny" in result.output
    assert ("".join(deltas), len(deltas) > 1, result.usage.output_tokens > 0) == (result.output, stream, True)
