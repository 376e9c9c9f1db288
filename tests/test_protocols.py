"""The six protocols, against scripted responses on loopback and a strict reading of their rules."""

import json
import random
import sys
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any, Literal

import aiohttp
import jsonschema
import pytest
from aiohttp import web
from pydantic import BaseModel, Field, create_model

from tests.support import wires
from tests.support.broker import free_port
from tests.support.provider import answers, chunk, sse
from tests.support.wires import Said, model_of, replies, streams
from trouper import Agent, Model, UsageError, tool
from trouper.errors import (
    AuthError,
    BadRequest,
    ContextOverflow,
    ModelError,
    ModelNotFound,
    RateLimited,
    TransientError,
)
from trouper.providers import catalog
from trouper.providers.messages import (
    Attachment,
    Request,
    ToolMessage,
    ToolSchema,
    UserMessage,
)
from trouper.providers.options import Options
from trouper.providers.protocols import schemas, wire_of
from trouper.providers.protocols.wire import Target
from trouper.values import plain

every_protocol = pytest.mark.parametrize("protocol", wires.PROVIDERS)
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])

HI = UserMessage("Hi")
ADD = ToolSchema(name="add", description="Adds.", parameters={"type": "object", "properties": {}})
CALLS = [("add", {"a": 1, "b": "ü"}), ("now", {})]
RICH = Said("Grüß\u2028dich", CALLS, "Let me see.", "c2lnbmVk")
PNG, PDF = Attachment.from_bytes(b"png", "image/png"), Attachment.from_bytes(b"%PDF", "application/pdf", "a.b.pdf")
CLAUDE, BEDROCK_CLAUDE = "anthropic:claude-sonnet-4-5", "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0"
NOVA, LLAMA = "bedrock:us.amazon.nova-2-lite-v1:0", "bedrock:meta.llama3-3-70b-instruct-v1:0"
CODEX, COMMAND = "openai-responses:gpt-5.3-codex", "cohere:command-a-reasoning-08-2025"


def target_of(name, host="127.0.0.1"):
    provider, model = catalog.find(name)
    return provider.protocol, Target(model, True, provider.dialect, host, name)


def written(name, messages=(HI,), tools=(), output=None, host="127.0.0.1", instructions="", **options):
    protocol, target = target_of(name, host)
    request = Request(messages, tools, instructions, Options(**options), output)
    return plain(wire_of(protocol).write(target, request)[1], "The body")


def read(name, body):
    """The message that a whole response gives, as it comes back from storage."""
    protocol, target = target_of(name)
    reader = wire_of(protocol).Reader(target, None)
    reader.read_whole(plain(body, "The body"))
    return replace(message := reader.reply().message, echo=plain(message.echo, "The echo"))


def answered(message):
    """With ids of our own, as an agent gives them, and a result for each call."""
    calls = [call.model_copy(update={"id": f"call_{n}"}) for n, call in enumerate(message.tool_calls)]
    return [HI, replace(message, tool_calls=calls), *(ToolMessage(call.id, call.name, "ok") for call in calls)]


def at(value, path):
    for key in path.split("."):
        value = value[int(key)] if isinstance(value, list) else (value or {}).get(key)
    return value


# Replies


@every_protocol
@both_ways
async def test_a_reply_is_read(provider, protocol, stream):
    provider.script, pieces = [replies(*RICH)], []
    reply = await model_of(protocol, provider, stream=stream).attempt(Request([HI], [ADD]), pieces.append)
    assert (reply.text, "".join(pieces), reply.thinking) == (RICH.text, RICH.text, RICH.thinking)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == CALLS
    assert len({call.id for call in reply.tool_calls}) == 2
    assert (reply.finish, reply.usage.input_tokens, reply.usage.output_tokens) == ("tool_calls", 11, 7)
    assert not any(each in json.dumps(reply.echo) for each in ("dich", "Let me", "add"))  # Nothing is stored twice.


@every_protocol
@both_ways
async def test_a_plain_reply_has_no_echo(provider, protocol, stream):
    provider.script = [replies("Hello")]
    reply = await model_of(protocol, provider, stream=stream).complete("Hi")
    assert (reply.text, reply.finish, reply.echo) == ("Hello", "stop", None)


@every_protocol
async def test_an_agent_completes_a_loop_and_returns_the_signature(provider, protocol):
    provider.script = [replies("", [("add", {"a": 1})], "Hm.", "c2lnbmVk"), replies("Two")]
    model = model_of(protocol, provider, reasoning_effort="low")
    result = await Agent(model=model, tools=[tool(lambda a: a + 1, name="add")]).arun("Hi")
    wires.check(protocol, provider.bodies[1], model.name)
    atoms = [atom for _, atoms in wires.turns_of(protocol, provider.bodies[1]) for atom in atoms]
    assert (result.output, atoms[-1][2]) == ("Two", "2")
    assert (("signed", "c2lnbmVk") in atoms) == (protocol != "cohere")


@every_protocol
@both_ways
async def test_a_call_that_was_cut_off_has_no_arguments_to_run_on(provider, protocol, stream):
    provider.script = [replies(calls=[("add", {"a": 1}), ("purge", "")], finish="length")]
    reply = await model_of(protocol, provider, stream=stream).complete("Hi")
    assert (reply.finish, [type(call.arguments) for call in reply.tool_calls]) == ("length", [dict, str])


@every_protocol
async def test_arguments_that_are_no_object_stay_text(provider, protocol):
    provider.script = [replies(calls=[("add", "[1]"), ("add", '{"a": NaN}')])]
    assert [call.arguments for call in (await model_of(protocol, provider).complete("Hi")).tool_calls] == [
        "[1]",
        '{"a": NaN}',
    ]


@pytest.mark.parametrize("protocol", sorted(wires.PROVIDERS.keys() - {"cohere"}))
async def test_a_filtered_reply_makes_no_calls(provider, protocol):
    provider.script = [replies(*RICH._replace(finish="content_filter"))]
    reply = await model_of(protocol, provider).complete("Hi")
    assert (reply.finish, reply.tool_calls, reply.echo) == ("content_filter", [], None)


@every_protocol
async def test_a_stream_that_ends_early_fails(provider, protocol):
    events = wires.script(protocol, RICH)[1]
    for count in range(1, len(events) - {"openai-chat": 2, "cohere": 1}.get(protocol, 0)):
        provider.script = [streams(protocol, events[:count])]
        with pytest.raises(TransientError, match="ended early") as raised:
            await model_of(protocol, provider).complete("Hi")
        assert raised.value.status is None


@every_protocol
async def test_unknown_events_are_ignored(provider, protocol):
    news = ("news", {"a": 1}) if protocol == "bedrock-converse" else {"type": "news", "a": 1}
    provider.script = [streams(protocol, [it for event in wires.script(protocol, RICH)[1] for it in (news, event)])]
    assert (await model_of(protocol, provider).complete("Hi")).text == RICH.text


def damaged(value, rng):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice([None, 7, 1e999, "x", [], {}, [None], {"a": 1}, True])
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = damaged(value[key], rng)
    return value


@every_protocol
async def test_a_damaged_response_gives_a_sound_reply_or_a_model_error(provider, protocol):
    rng, (body, events), failures = random.Random(protocol), wires.script(protocol, RICH), 0
    model = model_of(protocol, provider)
    for _ in range(40):
        broken, n = list(events), rng.randrange(len(events))
        is_aws = protocol == "bedrock-converse"
        broken[n] = (events[n][0], damaged(events[n][1], rng)) if is_aws else damaged(events[n], rng)
        provider.script, pieces = [rng.choice([answers(damaged(body, rng)), streams(protocol, broken)])], []
        try:
            reply = await model.attempt(Request([HI], [ADD]), pieces.append)
        except ModelError:
            failures += 1
        else:
            assert "".join(pieces) == reply.text
            provider.script = [replies("Fine")]
            assert (await model.complete(answered(reply.message), tools=[ADD])).text == "Fine"
    assert failures


@every_protocol
async def test_only_a_tools_schema_is_sent(provider, protocol):
    provider.script = [replies("Hello")]
    await model_of(protocol, provider).complete("Hi", tools=[tool(lambda: 1, name="one")])
    assert ("one" in str(provider.bodies[0]), "on_crash" in str(provider.bodies[0])) == (True, False)


async def test_null_arguments_other_choices_and_a_missing_content_type_do_no_harm(provider):
    async def untyped(request):
        other = {"choices": [{"index": 1, "delta": {"content": "Other"}}]}
        said = chunk("stop", content="Own", tool_calls=[{"id": "c", "function": {"name": "now", "arguments": "null"}}])
        body = "".join(f"data: {each}\n\n" for each in (json.dumps(other), json.dumps(said), "[DONE]"))
        request.transport.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        request.transport.close()
        return web.Response()

    provider.script = [untyped]
    reply = await model_of("openai-chat", provider).complete("Hi")
    assert (reply.text, reply.tool_calls[0].arguments) == ("Own", {})


async def test_a_damaged_aws_frame_fails(provider):
    provider.script = [wires.sends(wires.aws_frame("messageStart", {})[:-1] + b"?", wires.AWS_STREAM)]
    with pytest.raises(TransientError, match="Checksum"):
        await model_of("bedrock-converse", provider).complete("Hi")


async def test_bedrock_names_its_extra_before_it_asks(provider, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(UsageError, match=r"pip install 'trouper\[aws\]'"):
        model_of("bedrock-converse", provider).check()


@every_protocol
@pytest.mark.parametrize(("stop", "text"), [("END", "one "), ("two!", "one END two")])
async def test_a_stop_sequence_holds_even_if_the_provider_has_none(provider, protocol, stop, text):
    provider.script, pieces = [replies("one END two")], []
    reply = await model_of(protocol, provider, stop=stop).attempt(Request([HI]), pieces.append)
    assert (reply.text, "".join(pieces)) == (text, text)


async def test_what_is_charged_is_told_apart(provider):
    chat, cohere = wires.script("openai-chat", Said("A"))[0], wires.script("cohere", Said("A"))[0]
    chat["usage"] |= {"total_tokens": 50, "cost": 0.25}
    cohere["usage"]["billed_units"] = {"input_tokens": 2, "output_tokens": 3}
    provider.script = [answers(chat), answers(chat), answers(cohere)]
    names = ("openai:m", "openrouter:m", COMMAND)
    compatible, routed, command = [await model_of(None, provider, name).complete("Hi") for name in names]
    assert (compatible.usage.output_tokens, compatible.billed.output_tokens, compatible.usage.cost) == (7, 39, None)
    assert (routed.usage.cost, routed.billed.cost) == (0.25, 0.25)
    assert (command.usage.total_tokens, command.billed.total_tokens) == (18, 5)


async def test_responses_are_read_from_whichever_events_a_server_sends(provider):
    body, events = wires.script("openai-responses", RICH)
    no_output = [*events[:-1], events[-1] | {"response": body | {"output": []}}]
    refusal = {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]}
    provider.script = [sse(*no_output), sse(events[-1]), answers(refusal)]
    first, second, third = [await model_of("openai-responses", provider).complete("Hi") for _ in range(3)]
    assert (first, first.text, len(first.tool_calls), third.text) == (second, RICH.text, 2, "No.")


async def test_a_prompt_that_gemini_blocks_is_filtered(provider):
    provider.script = [sse({"promptFeedback": {"blockReason": "OTHER"}})]
    assert (await model_of("gemini", provider).complete("Hi")).finish == "content_filter"


# What a model wants back


async def test_claudes_blocks_return_unchanged_and_in_order(provider):
    search = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {"query": "x"}}
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "a"},
        {"type": "text", "text": "One"},
        {"type": "redacted_thinking", "data": "b"},
        search,
        {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []},
        {"type": "tool_use", "id": "call_0", "name": "add", "input": {"a": 1}},
        {"type": "thinking", "thinking": "Hm", "signature": "c"},
        {"type": "text", "text": "Two"},
    ]
    events = [{"type": "content_block_start", "index": n, "content_block": block} for n, block in enumerate(blocks)]
    events[3]["content_block"] = search | {"input": {}}
    piece = {"type": "input_json_delta", "partial_json": '{"query": "x"}'}
    events[4:4] = [
        {"type": "content_block_delta", "index": 3, "delta": piece},
        {"type": "content_block_stop", "index": 3},
    ]
    provider.script = [sse(*events, {"type": "message_stop"}), replies("Done")]
    model = model_of("anthropic", provider)
    await model.complete(answered((await model.complete("Hi")).message), tools=[ADD])
    assert provider.bodies[1]["messages"][1]["content"] == blocks
    assert provider.requests[1].headers["anthropic-version"] == "2023-06-01"


def test_bedrocks_blocks_return_unchanged_and_in_order():
    blocks = [
        {"reasoningContent": {"redactedContent": "YQ=="}},
        {"text": "One"},
        {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "b"}}},
        {"toolUse": {"toolUseId": "call_0", "name": "add", "input": {}}},
    ]
    message = read(BEDROCK_CLAUDE, {"output": {"message": {"content": blocks}}, "stopReason": "tool_use"})
    assert written(BEDROCK_CLAUDE, answered(message), [ADD])["messages"][1]["content"] == blocks


def test_geminis_signatures_return_on_the_parts_that_bore_them():
    parts = [
        {"text": "One"},
        {"text": "Two", "thoughtSignature": "a"},
        {"text": "Three"},
        {"executableCode": {"code": "1"}},
        {"functionCall": {"id": "call_0", "name": "add", "args": {}}, "thoughtSignature": "b"},
        {"functionCall": {"id": "call_1", "name": "add", "args": {}}},
        {"text": "", "thoughtSignature": "c"},
    ]
    message = read("gemini:gemini-3-flash", {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]})
    assert written("gemini:gemini-3-flash", answered(message), [ADD])["contents"][1]["parts"] == parts


def test_codexs_items_return_unchanged_and_in_order():
    def says(id, text, phase):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return dict(type="message", id=id, role="assistant", status="completed", phase=phase, content=content)  # noqa: C408

    summary = [{"type": "summary_text", "text": text} for text in ("First.", "Then.")]
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "a"},
        says("msg_1", "Looking", "commentary"),
        {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "b"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "function_call", "id": "fc_1", "call_id": "call_0", "name": "add", "arguments": "{}"},
        says("msg_2", "Found", "final_answer"),
    ]
    orphan = {"type": "reasoning", "id": "rs_3", "summary": [], "encrypted_content": "c"}
    body = written(CODEX, answered(read(CODEX, {"output": [*items, orphan]})), [ADD])
    assert (body["input"][1:-1], body["store"], body["include"]) == (items, False, ["reasoning.encrypted_content"])


def test_a_signature_that_names_a_call_follows_its_new_id():
    detail, extra = {"type": "reasoning.encrypted", "id": "theirs", "data": "a"}, {"google": {"thought_signature": "b"}}
    call = {"id": "theirs", "function": {"name": "add", "arguments": "{}"}, "extra_content": extra}
    body = {"choices": [{"message": {"reasoning_details": [detail], "tool_calls": [call]}}]}
    sent = written("openrouter:google/g", answered(read("openrouter:google/g", body)), [ADD])["messages"][1]
    assert (sent["reasoning_details"], sent["tool_calls"][0]["extra_content"]) == ([detail | {"id": "call_0"}], extra)


def test_thinking_and_plans_return_in_a_tool_loop():
    chat, cohere = wires.script("openai-chat", RICH._replace(signature=""))[0], wires.script("cohere", RICH)[0]
    chat["choices"][0]["message"]["reasoning_content"], cohere["message"]["tool_plan"] = RICH.thinking, "A plan"
    sent = written("deepseek:d", answered(read("deepseek:d", chat)), [ADD])["messages"][1]
    assert sent["reasoning_content"] == RICH.thinking
    sent = written(COMMAND, answered(read(COMMAND, cohere)), [ADD])["messages"][2]
    assert (sent["tool_plan"], sent["content"]) == ("A plan", [{"type": "thinking", "thinking": RICH.thinking}])


def test_an_edited_message_is_sent_as_it_now_reads():
    message = replace(read(CLAUDE, wires.script("anthropic", RICH)[0]), text="Edited, and longer")
    body = written(CLAUDE, answered(message), [ADD], reasoning_effort="low")
    assert (body["messages"][1]["content"][0]["text"], body.get("thinking")) == (message.text, None)


async def test_thinking_that_is_bound_to_its_prompt_may_be_dropped(provider):
    provider.script = [replies(*RICH), replies("Done")]
    model = model_of("anthropic", provider, "anthropic:claude-opus-5-6")
    await model.complete(answered((await model.complete("Hi")).message), tools=[ADD], instructions="New")
    assert [at(body, "thinking.block_binding.prefix_mismatch_behavior") for body in provider.bodies] == [
        None,
        "drop_block",
    ]
    assert ["anthropic-beta" in request.headers for request in provider.requests] == [False, True]


SPEAKERS = [
    *(f"{wires.PROVIDERS[protocol]}:{model}" for protocol, model in wires.MODELS.items()),
    *("mistral:large", "deepseek:d", "kimi:k", "openrouter:anthropic/c", "anthropic:claude-opus-5", NOVA, LLAMA),
]


def random_history(rng):
    """The messages, and who gave each signature."""
    messages, signers = [], {}

    def text():
        return rng.choice(["", " \n", *[f"word{rng.randrange(10**9)}"] * 4])

    for _ in range(rng.randrange(1, 8)):
        if rng.random() < 0.4:
            messages.append(UserMessage(text(), rng.choice([(), (), [PNG]])))
            continue
        name, signature = rng.choice(SPEAKERS), rng.choice(["", *[f"signature{len(messages)}."] * 3])
        calls = [(rng.choice(["add", "a b.c", "x" * 70]), rng.choice([{}, {"a": 1}, "[1"])) for _ in range(3)]
        said = Said(text(), calls[: rng.randrange(4)], text() if signature else "", signature)
        message = read(name, wires.script(target_of(name)[0], said)[0])
        ids = ["", "same", "functions.add:0", "x" * 80, f"call_{rng.randrange(16**24):024x}"]
        calls = [call.model_copy(update={"id": rng.choice(ids)}) for call in message.tool_calls]
        results = [ToolMessage(call.id, call.name, text(), rng.random() < 0.2) for call in calls]
        messages += [replace(message, tool_calls=calls), *rng.sample(results, len(results))]
        signers[signature] = name
    return [*messages, *([UserMessage(text())] if messages[-1].role == "assistant" else [])], signers


@pytest.mark.parametrize("name", SPEAKERS)
def test_any_history_makes_a_valid_request_that_loses_nothing_and_leaks_no_signature(name):
    for seed in range(150):
        rng = random.Random(seed)
        messages, signers = random_history(rng)
        before = repr(messages)
        body = written(
            name,
            messages,
            rng.choice([(), [ADD], [ADD]]),
            instructions=rng.choice(["", "Be brief."]),
            reasoning_effort=rng.choice([None, "none", "low", "high"]),
            tool_choice=rng.choice([None, None, "auto", "none", "required", "add"]),
            max_tokens=rng.choice([None, 500, 4000]),
            temperature=0.5,
        )
        wires.check(target_of(name)[0], body, name)
        sent = json.dumps(body)
        assert all(each.text in sent for each in messages if each.text.strip()), seed
        assert all(signer == name for signature, signer in signers.items() if signature and signature in sent), seed
        assert repr(messages) == before


# Options


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "openai:gpt-4o",
            {"max_tokens": 9, "host": "api.openai.com"},
            {"max_completion_tokens": 9, "max_tokens": None},
        ),
        ("openai:llama", {"max_tokens": 9, "stop": "x"}, {"max_tokens": 9, "stop": ["x"]}),
        ("openai:gpt-4o", {"temperature": 0, "reasoning_effort": "low"}, {"temperature": 0, "reasoning_effort": None}),
        ("openai:o3", {"temperature": 0, "stop": "x"}, {"temperature": None, "stop": None}),
        ("openai:gpt-5", {"reasoning_effort": "none"}, {"reasoning_effort": "minimal"}),
        (
            "openai:gpt-5.2",
            {"temperature": 0, "tool_choice": "add"},
            {"temperature": 0, "tool_choice.function.name": "add"},
        ),
        ("mistral:m", {"reasoning_effort": "low"}, {"reasoning_effort": "high", "stream_options": None}),
        ("openrouter:m", {"reasoning_effort": "low"}, {"reasoning.effort": "low"}),
        ("glm:m", {"reasoning_effort": "none"}, {"thinking.type": "disabled"}),
        ("glm:glm-5.3", {"reasoning_effort": "none"}, {"reasoning_effort": "low", "thinking": None}),
        ("kimi:kimi-k3", {"temperature": 0}, {"temperature": None}),
        ("openai:gpt-5.6-sol", {}, {"reasoning_effort": "none"}),
        ("bedrock:global.anthropic.claude-sonnet-4-6", {}, {"inferenceConfig.maxTokens": 32000}),
        ("qwen:m", {"reasoning_effort": "low"}, {"enable_thinking": True}),
        (CODEX, {"max_tokens": 99, "reasoning_effort": "none"}, {"max_output_tokens": 99, "reasoning.effort": "low"}),
        (CODEX, {"temperature": 0, "tool_choice": "add"}, {"temperature": None, "tool_choice.name": "add"}),
        ("openai-responses:gpt-4o", {"reasoning_effort": "low"}, {"include": None, "reasoning": None}),
        ("anthropic:claude-3-haiku-20240307", {"reasoning_effort": "low"}, {"max_tokens": 4096, "thinking": None}),
        (CLAUDE, {"temperature": 0, "stop": "x"}, {"temperature": 0, "stop_sequences": ["x"], "max_tokens": 32000}),
        (
            CLAUDE,
            {"reasoning_effort": "high", "max_tokens": 4000},
            {"max_tokens": 4000, "thinking.budget_tokens": 3000},
        ),
        (CLAUDE, {"reasoning_effort": "high", "max_tokens": 1000}, {"max_tokens": 1000, "thinking": None}),
        (
            CLAUDE,
            {"reasoning_effort": "high", "tool_choice": "required"},
            {"tool_choice.type": "any", "thinking": None},
        ),
        (
            "anthropic:claude-opus-4-6",
            {"reasoning_effort": "low"},
            {"thinking.type": "adaptive", "output_config.effort": "low"},
        ),
        (
            "anthropic:claude-opus-5",
            {"reasoning_effort": "none", "temperature": 0},
            {"thinking.type": "disabled", "temperature": None},
        ),
        (
            "gemini:gemini-2.5-flash",
            {"reasoning_effort": "none"},
            {"generationConfig.thinkingConfig.thinkingBudget": 0},
        ),
        (
            "gemini:gemini-3-pro",
            {"reasoning_effort": "medium"},
            {"generationConfig.thinkingConfig.thinkingLevel": "HIGH"},
        ),
        (
            "gemini:g",
            {"tool_choice": "add"},
            {"toolConfig.functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["add"]}},
        ),
        (
            "gemini:g",
            {"temperature": 0, "max_tokens": 9, "stop": "x"},
            {"generationConfig": {"temperature": 0, "maxOutputTokens": 9, "stopSequences": ["x"]}},
        ),
        (
            NOVA,
            {"temperature": 0, "max_tokens": 9, "stop": "x"},
            {"inferenceConfig": {"temperature": 0, "maxTokens": 9, "stopSequences": ["x"]}},
        ),
        (NOVA, {"tool_choice": "none"}, {"toolConfig": None}),
        (NOVA, {"tool_choice": "add"}, {"toolConfig.toolChoice.tool.name": "add"}),
        (NOVA, {"reasoning_effort": "low"}, {"additionalModelRequestFields.reasoningConfig.maxReasoningEffort": "low"}),
        (BEDROCK_CLAUDE, {"reasoning_effort": "low"}, {"additionalModelRequestFields.thinking.budget_tokens": 2048}),
        (COMMAND, {"tool_choice": "add", "stop": "x"}, {"tool_choice": "REQUIRED", "stop_sequences": ["x"]}),
        (COMMAND, {"reasoning_effort": "low", "max_tokens": 400}, {"thinking.token_budget": 300, "max_tokens": 400}),
    ],
)
def test_options_are_sent_as_the_model_takes_them(name, options, expected):
    body = written(name, tools=[ADD], **options)
    assert {path: at(body, path) for path in expected} == expected


@pytest.mark.parametrize("name", [CLAUDE, BEDROCK_CLAUDE, NOVA, "openrouter:anthropic/c", LLAMA, "openrouter:x/y"])
def test_a_prompt_is_marked_for_caching_when_it_may_come_again(name):
    cases = [{}, {"tools": [ADD], "cache": False}, {"cache": True}, {"tools": [ADD]}, {"messages": [HI, HI]}]
    by_default = name not in (LLAMA, "openrouter:x/y")
    marked = ["cache" in json.dumps(written(name, **case)) for case in cases]
    assert marked == [False, False, True, by_default, by_default]


@pytest.mark.parametrize("name", SPEAKERS)
def test_attachments_are_sent_or_refused_by_name(name):
    def sent(*files):
        body = written(name, [UserMessage("", files)])
        wires.check(target_of(name)[0], body, name)
        return wires.turns_of(target_of(name)[0], body)[0][1]

    assert sent(PNG, Attachment.from_bytes(b"a,b", "text/csv", "t")) == [
        ("file", "image/png", PNG.data),
        ("text", "Attachment t:\na,b"),
    ]
    refused = [Attachment.from_bytes(b"\xff", "application/zip", "a.zip")]
    if name.startswith(("cohere", "deepseek", "kimi")):
        refused.append(PDF)
    else:
        assert PDF.data in sent(PDF)[0][2]
    for file in refused:
        with pytest.raises(BadRequest, match=file.name) as raised:
            sent(file)
        assert raised.value.unsent


# Typed output


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[str] = Field(default_factory=list, min_length=2)


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    stray: Cat = Field(description="Visits.")
    rent: Decimal
    default: str | None = Field(None, max_length=5)


class Tree(BaseModel):
    branches: list["Tree"]


def schema_of(annotation):
    return create_model("Output", value=annotation).model_json_schema()


@pytest.mark.parametrize("subset", [schemas.OPENAI, schemas.CLAUDE, schemas.GEMINI, schemas.COHERE])
def test_an_adapted_schema_keeps_its_meaning(subset):
    original = Home.model_json_schema()
    adapted = schemas.adapt(original, subset)
    cat = {"kind": "cat", "lives": 3}
    home = {"pet": {"kind": "dog", "tricks": ["a", "b"]}, "stray": cat, "rent": "1.5", "default": None}
    validator = jsonschema.Draft202012Validator(adapted)
    homes = [home, home | {"pet": cat}, home | {"pet": {"kind": "cow"}}, home | {"stray": {}}]
    assert [validator.is_valid(each) for each in homes] == [True, True, False, False]
    assert not any(f'"{word}"' in json.dumps(adapted) for word in ("oneOf", "const", "discriminator", "maxLength"))
    assert adapted["properties"]["stray"] == {"anyOf": [{"$ref": "#/$defs/Cat"}], "description": "Visits."}
    assert "maxLength: 5" in json.dumps(adapted)
    assert original == Home.model_json_schema()


@pytest.mark.parametrize(
    ("name", "enforced"),
    [
        ("openai:gpt-4o", "plain tools tree"),
        ("openai:llama", "plain tree"),
        ("openai:gpt-3.5-turbo", ""),
        ("groq:openai/gpt-oss-20b", "plain tree"),
        ("deepseek:d", ""),
        (CODEX, "plain tools tree"),
        (CLAUDE, "plain tools"),
        ("anthropic:claude-sonnet-4-20250514", ""),
        (BEDROCK_CLAUDE, "plain tools"),
        (NOVA, ""),
        ("gemini:gemini-2.5-pro", "plain dict any"),
        ("gemini:gemini-3-pro", "plain tools dict any"),
        (COMMAND, "plain"),
    ],
)
def test_a_schema_is_sent_exactly_when_it_is_enforced(name, enforced):
    protocol, target = target_of(name)
    cases = {"plain": schema_of(int), "tools": schema_of(int), "dict": schema_of(dict[str, int]), "any": schema_of(Any)}
    for case, output in (cases | {"tree": Tree.model_json_schema()}).items():
        tools = [ADD] if case == "tools" else []
        says_so = wire_of(protocol).enforces_output(target, Request([HI], tools, output=output))
        is_sent = "required" in json.dumps(written(name, tools=tools, output=output))
        assert says_so == is_sent == (case in enforced), case


def test_a_provider_without_schemas_is_held_to_json():
    body = written("deepseek:d", output=schema_of(int), instructions="Answer in JSON.")
    assert body["response_format"] == {"type": "json_object"}


# Failures


def error(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("status", "body", "kind", "transient"),
    [
        (400, [error("API key expired. Please renew it.")], AuthError, False),
        (403, {"Message": "Not authorized"}, AuthError, False),
        (429, {"message": "Too many tokens, please wait."}, RateLimited, True),
        (429, error("Quota", details=[{"violations": [{"quotaId": "RequestsPerDay"}]}]), RateLimited, False),
        (429, error("Pay", type="insufficient_quota"), RateLimited, False),
        (400, error("Your credit balance is too low."), RateLimited, False),
        (402, error("Pay"), RateLimited, False),
        (400, error("request (5000 tokens) exceeds the available context size"), ContextOverflow, False),
        (400, {"message": "The prompt is longer than the maximum model length of 4096"}, ContextOverflow, False),
        (500, {"error": "the input length exceeds the context length"}, ContextOverflow, False),
        (400, error("The input token count (1200000) exceeds the maximum"), ContextOverflow, False),
        (400, error("Too much", code="context_length_exceeded"), ContextOverflow, False),
        (400, error("The total length of all messages is too long"), ContextOverflow, False),
        (413, None, ContextOverflow, False),
        (400, {"message": "The provided model identifier is invalid."}, ModelNotFound, False),
        (400, error("max_tokens is too large"), BadRequest, False),
        (422, {"detail": [{"msg": "Extra inputs"}]}, BadRequest, False),
        (400, error("Failed to call", code="tool_use_failed"), BadRequest, True),
        (424, {"message": "The model failed"}, TransientError, True),
        (529, error("Overloaded"), TransientError, True),
        (200, error("Upstream", code=429), RateLimited, True),
    ],
)
async def test_a_refusal_is_sorted_by_what_to_do_next(provider, status, body, kind, transient):
    provider.script = [answers(body, status)]
    with pytest.raises(ModelError) as raised:
        await model_of("openai-chat", provider).complete("Hi")
    got = raised.value
    assert (type(got), got.transient, got.status) == (kind, transient, None if status == 200 else status)


@pytest.mark.parametrize(
    ("protocol", "event", "kind"),
    [
        ("openai-chat", error("Oops", code="tool_use_failed", status_code=400), TransientError),
        ("openai-chat", {"object": "error", "message": "Oops", "code": 400}, BadRequest),
        ("openai-chat", {"choices": [chunk("error")["choices"][0] | error("Oops", code=429)]}, RateLimited),
        ("openai-responses", {"type": "error", "code": "context_length_exceeded", "message": "Oops"}, ContextOverflow),
        ("openai-responses", {"type": "response.failed", "response": error("Oops", code="rate_limit")}, RateLimited),
        ("anthropic", {"type": "error", **error("Oops", type="overloaded_error")}, TransientError),
        ("gemini", error("Oops", code=429), RateLimited),
        ("bedrock-converse", ("throttlingException", {"message": "Oops"}), RateLimited),
        ("bedrock-converse", ("validationException", {"message": "Oops"}), BadRequest),
        ("cohere", {"type": "message-end", "delta": {"finish_reason": "ERROR", "error": "Oops"}}, TransientError),
    ],
)
async def test_an_error_in_a_stream_is_sorted_too(provider, protocol, event, kind):
    provider.script = [streams(protocol, [wires.script(protocol, RICH)[1][0], event])]
    with pytest.raises(ModelError, match="Oops") as raised:
        await model_of(protocol, provider).complete("Hi")
    assert (type(raised.value), raised.value.status) == (kind, None)


@pytest.mark.parametrize(
    ("headers", "delay", "expected"),
    [
        ({"retry_after": "2.5"}, "9s", 2.5),
        ({"retry_after_ms": "nan", "retry_after": "3"}, None, 3),
        ({"retry_after": "Wed, 21 Oct 2015 07:28:00 GMT"}, None, 0),
        ({"retry_after": "inf"}, "48s", 48),
        ({"retry_after": "-1"}, "soon", None),
    ],
)
async def test_the_wait_is_as_told(provider, headers, delay, expected):
    provider.script = [answers(error("Wait", details=[{"retryDelay": delay}]), 429, **headers)]
    with pytest.raises(RateLimited) as raised:
        await model_of("gemini", provider).complete("Hi")
    assert raised.value.retry_after == expected


async def test_a_request_is_unsent_only_if_no_server_took_it(provider):
    async def hangs_up(request):
        request.transport.close()
        return web.Response()

    provider.script = [hangs_up]
    for url, unsent in ((provider.url, False), (f"http://127.0.0.1:{free_port()}", True)):
        with pytest.raises(TransientError) as raised:
            await Model("openai:m", base_url=url, api_key="a-test-key", retries=0).complete("Hi")
        assert raised.value.unsent == unsent
    assert len(provider.requests) == 1


async def test_a_connection_that_closed_before_the_request_was_written_is_replaced(provider, monkeypatch):
    write, failures = aiohttp.http.StreamWriter.write, [ConnectionResetError()]

    async def closed_once(self, *args, **kwargs):
        if failures:
            raise failures.pop()
        return await write(self, *args, **kwargs)

    monkeypatch.setattr(aiohttp.http.StreamWriter, "write", closed_once)
    provider.script = [replies("Hello")]
    assert ((await model_of("openai-chat", provider).complete("Hi")).text, failures) == ("Hello", [])
    assert len(provider.bodies) == 1


async def test_a_long_error_is_not_cut_through_a_key(provider):
    key = "sk-0123456789abcdefghij"
    provider.script = [answers(error("x" * 1985 + key + "y" * 999), 400), sse(error("x" * 1985 + key))]
    for _ in range(2):
        with pytest.raises(ModelError) as raised:
            await model_of("openai-chat", provider, api_key=key).complete("Hi")
        assert "sk-01" not in str(raised.value)
        assert len(str(raised.value)) < 2100
