"""Agents on each protocol, with the journal in between. The providers are scripted."""

import asyncio
import copy
import json
import logging
import pickle
import traceback

import pytest
from aiohttp import web
from pydantic import BaseModel

from tests.support.provider import answers, says
from tests.support.wires import MODELS, PROVIDERS, check, model_of, replies, streams
from trouper import Agent, Budget, Model, ModelError, Router, RunFailed, UsageError, Worker

KEY = "sk-a-secret-that-must-not-leak"


class Sum(BaseModel):
    total: int


def add(a: int, b: int) -> int:
    return a + b


async def test_a_session_moves_through_every_provider_and_signatures_go_only_to_their_own(provider, client):
    """Each turn is on a new worker, which has only the journal to go by."""
    order = [*PROVIDERS] * 2
    for protocol in order:
        model = model_of(protocol, provider, reasoning_effort="low")
        calls = [("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4})]
        provider.script = [replies("", calls, "Hm.", f"signed+by+{protocol}+"), replies('{"total": 10}')]
        async with Worker(agent := Agent("a", model=model, tools=[add], output=Sum, budgets=Budget(tokens=10**6))):
            result = await (await client.submit(agent, "Add them.", session="s")).result()
        assert (result.error, result.output, result.usage.input_tokens) == (None, Sum(total=10), 22)
        for body in provider.bodies[-2:]:
            check(protocol, body, model.name)
        signers = {each for each in PROVIDERS if f"signed+by+{each}+" in json.dumps(provider.bodies[-1])}
        assert signers == {protocol} - {"cohere"}  # It signs nothing.


@pytest.mark.parametrize("second", PROVIDERS)
async def test_another_provider_takes_over_between_a_call_and_its_result(provider, second):
    first = model_of("gemini" if second == "anthropic" else "anthropic", provider, reasoning_effort="low")
    backup = model_of(second, provider, reasoning_effort="low")
    provider.script = [replies("", [("add", {"a": 1, "b": 2})], "Hm.", "signed"), answers({}, 529), replies("3")]
    assert (await Agent(model=[first, backup], tools=[add]).arun("Add them.")).output == "3"
    check(second, provider.bodies[2], backup.name)
    assert "signed" not in json.dumps(provider.bodies[2])


async def test_a_malformed_call_is_no_answer(provider):
    slip = answers({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]})
    provider.script = [slip, replies("3")]
    assert (await Agent(model=model_of("gemini", provider), tools=[add]).arun("Add them.")).output == "3"


async def test_no_key_is_in_the_store_a_log_or_an_error(
    broker, provider, client, serve, caplog, processes, monkeypatch
):
    async def quotes(request):
        return web.json_response({"error": {"message": f"Refused: {dict(request.headers)}"}}, status=statuses.pop())

    caplog.set_level(logging.DEBUG)
    seen = []
    for protocol, name in PROVIDERS.items():
        statuses, model = [401, 400, 500, 401], model_of(protocol, provider, api_key=KEY)
        mid_stream = [("internalServerException", {"message": KEY})] if name == "bedrock" else [{"error": KEY}]
        provider.script = [streams(protocol, mid_stream), *[quotes] * 4]
        agent = Agent(name, model=Router(model), budgets=Budget(requests=100))
        for attempt in (model.complete("Hi"), agent.arun("Hi"), agent.arun("Hi")):
            with pytest.raises((ModelError, RunFailed), match=r"\[key\]") as raised:
                await attempt
            seen += traceback.format_exception(raised.value)
        await serve(agent)
        seen += [await (await client.submit(name, "Hi")).result() for _ in range(2)]
        seen += [agent, model, pickle.dumps(model)]
    seen += [await processes.trouper(*each) for each in (["tap", "--no-follow", "--json"], ["dlq", "list", "--json"])]
    stored = b"".join(each.read_bytes() for each in broker.folder.rglob("*") if each.is_file())
    assert all(KEY in str(each.headers) for each in provider.requests)
    assert (b"[key]" in stored, KEY.encode() in stored, KEY in f"{seen}{caplog.text}") == (True, False, False)


async def test_a_copy_of_an_agent_keeps_its_key(provider):
    provider.script = [says("Hello")]
    await copy.deepcopy(Agent(model=Model("openai:m", base_url=provider.url, api_key=KEY))).arun("Hi")
    assert KEY in provider.requests[0].headers["authorization"]


async def test_an_agent_with_no_model_uses_the_key_at_hand(provider, monkeypatch):
    agent = Agent()
    with pytest.raises(UsageError, match="trouper login"):
        await agent.arun("Hi")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.origin)
    provider.script = [replies("Hello")]
    assert (await asyncio.to_thread(agent.run, "Hi")).output == "Hello"


async def test_a_tier_degrades_to_lower_ones_and_passes_over_what_has_no_key(provider, project, monkeypatch, caplog):
    (project / "trouper.toml").write_text('[models]\ntier2 = ["groq:keyless", "openai:usual"]\ntier3 = "openai:cheap"')
    monkeypatch.setenv("TIER1_MODELS", "openai:best, openai:usual")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    provider.script = [answers({}, 503), answers({}, 429), says("Cheap"), says("Usual")]
    assert [(await Agent(model=tier).arun("Hi")).output for tier in ("tier1", "tier2")] == ["Cheap", "Usual"]
    assert [each["model"] for each in provider.bodies] == ["best", "usual", "cheap", "usual"]
    assert "GROQ_API_KEY" in caplog.text


async def test_a_price_in_the_file_counts(provider, project):
    (project / "trouper.toml").write_text(f'[prices."anthropic:{MODELS["anthropic"]}"]\ninput = 1000\noutput = 2000')
    provider.script = [replies("Hello", tokens=(10, 20))]
    assert (await model_of("anthropic", provider).complete("Hi")).usage.cost == 0.05
    for name in ("gpt-4o", "opnai:gpt-4o"):
        (project / "trouper.toml").write_text(f'[prices."{name}"]\ninput = 1\noutput = 2')
        with pytest.raises(UsageError, match="must be PROVIDER:MODEL"):
            Model("openai:gpt-4o")
