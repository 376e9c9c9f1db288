"""Recordings of real providers, replayed on loopback. They are not part of the project, so these tests may skip.

Each request is rebuilt as a conversation and sent again through `Model`. Where the recorded client sent back a reply
that we have read too, ours goes in its place, so that signatures make the round trip.
"""

import json
import os
import re
from base64 import b64decode
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.support import wires
from trouper.errors import ModelError
from trouper.providers.messages import (
    AssistantMessage,
    Attachment,
    Request,
    ToolCall,
    ToolMessage,
    ToolSchema,
    UserMessage,
)
from trouper.providers.options import Options
from trouper.values import plain

TRAFFIC = Path(os.environ.get("TRAFFIC") or Path(__file__).parents[2] / "shared" / "traffic")
RECORDINGS = sorted(TRAFFIC.glob("*/*.json"))
DIALECTS = {"azure", "groq", "mistral", "together", "xai", "deepseek", "glm", "kimi", "qwen", "openrouter", "ollama"}
COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")


@pytest.mark.skipif(not RECORDINGS, reason="needs the recordings: set TRAFFIC")
@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
async def test_a_recording_gives_its_result_and_our_request_agrees_with_its_own(path, provider):
    recording, earlier = json.loads(path.read_text()), []
    protocol, who = recording["protocol"], recording["provider"]
    prefix = who if protocol == "openai-chat" and who in {*DIALECTS, "huggingface"} else wires.PROVIDERS[protocol]
    for step, interaction in enumerate(recording["interactions"]):
        response, expected = interaction["response"], interaction["expected"]
        url, recorded = unquote(urlsplit(interaction["request"]["url"]).path), interaction["request"]["body"]
        asked, turns = settings_of(url, recorded), wires.turns_of(protocol, recorded)
        data = b64decode(response["body_base64"]) if "body_base64" in response else response["body"].encode()
        provider.script = [
            wires.sends(data, response["content_type"], response["status"], f"{path.name} {step} {n}", cuts)
            for n, cuts in enumerate((3, 40))
        ]
        model = wires.model_of(protocol, provider, f"{prefix}:{asked['model']}", stream=asked["stream"])
        messages, carried = rebuild(turns, earlier)
        tools = [ToolSchema(name=name, description="", parameters=schema) for name, schema in asked["tools"].items()]
        instructions = "".join(atom[1] for role, atoms in turns if role == "system" for atom in atoms)
        options = Options(max_tokens=asked["cap"], tool_choice=asked["choice"], temperature=asked["temperature"])
        pieces = []

        outcomes = [
            await outcome(model.complete(messages, tools=tools, instructions=instructions)),
            await outcome(
                model.attempt(Request(messages, tools, instructions, options, asked["output"]), pieces.append)
            ),
        ]

        for each in outcomes:
            check_outcome(each, expected)
        sent, sent_to = provider.bodies[-1], provider.requests[-1].path
        assert wires.protocol_of(sent_to) == protocol
        check_settings(settings_of(sent_to, sent), asked)
        check_conversation(wires.turns_of(protocol, sent), turns, carried)
        wires.check(protocol, sent, model.name)
        if "error" not in expected:
            assert "".join(pieces) == expected["text"]
            earlier.append((outcomes[0], data.decode(errors="replace")))


async def outcome(call):
    try:
        return await call
    except ModelError as error:
        return error


def check_outcome(got, expected):
    if error := expected.get("error"):
        assert isinstance(got, ModelError)
        assert "did not answer in its protocol" not in str(got)
        assert got.status == (None if error["status"] == 200 else error["status"])
        if error["kind"] == "stream_error":
            assert "failed while answering" in str(got)
            assert "ended early" not in str(got)  # The provider's own words are kept.
        else:
            assert got.kind == error["kind"]
        return
    assert not isinstance(got, ModelError), got
    assert (got.text, got.thinking) == (expected["text"], expected["thinking"])
    calls = expected["tool_calls"]
    assert [(call.name, call.arguments) for call in got.tool_calls] == [(c["name"], c["arguments"]) for c in calls]
    assert all(call.id and call.id == (c["id"] or call.id) for call, c in zip(got.tool_calls, calls, strict=True))
    # Some servers report cache reads where OpenAI's SDK does not look.
    counts = [name for name in COUNTS if name != "cached_tokens" or expected[name] is not None]
    assert {name: getattr(got.usage, name) for name in counts} == {name: expected[name] or 0 for name in counts}
    assert got.finish == (expected["finish"] or "stop")


def rebuild(turns, earlier):
    """The messages, and the raw responses of those that are our own replies."""
    messages, carried, open_calls = [], [], []
    for role, atoms in turns:
        text = "".join(atom[1] for atom in atoms if atom[0] == "text")
        if role == "assistant":
            calls = [ToolCall(id=a[1], name=a[2], arguments=a[3]) for a in atoms if a[0] == "call"]
            message = AssistantMessage(text, calls)
            for reply, raw in earlier:
                if gist_of(reply) == gist_of(message):  # With other ids and through storage, as an agent sends it.
                    message = AssistantMessage(reply.text, calls, reply.thinking, plain(reply.echo, "The echo"))
                    carried.append(raw)
            messages.append(message)
            open_calls = list(calls)
        elif role != "system":
            for _, id, result in (atom for atom in atoms if atom[0] == "result"):
                call = next(call for call in open_calls if call.id == id)
                open_calls.remove(call)
                messages.append(ToolMessage(id, call.name, result))
            files = [
                Attachment(media_type=kind, **{"url" if ":" in source else "data": source})
                for _, kind, source in (atom for atom in atoms if atom[0] == "file")
            ]
            messages += [UserMessage(text, files)] if text or files else []
    return messages, carried


def gist_of(message):
    return words(message.text), [(call.name, call.arguments) for call in message.tool_calls]


def words(text):
    """Recorders change punctuation, and some clients send thinking back as text."""
    return re.sub(r"(?s)<think>.*?</think>|\W", "", text)


def check_conversation(ours, theirs, carried):
    assert story(ours) == story(theirs)
    signed, recorded = signatures(ours), signatures(theirs)
    raw = "".join(carried).replace("-", "+").replace("_", "/").replace("\\u003d", "=")
    assert all(each in raw for each in signed)
    assert [each for each in recorded if each in raw] == [each for each in signed if each in recorded]


def signatures(turns):
    found = (atom[1] for _, atoms in turns for atom in atoms if atom[0] == "signed" and atom[1] != wires.SKIP)
    return list(dict.fromkeys(each.replace("-", "+").replace("_", "/") for each in found))


def story(turns):
    """What was said, by whom and in which order, however it is divided into messages and whatever the ids."""
    told, files = [], []
    for role, atoms in turns:
        for kind, *fields in atoms:
            if kind == "text" and told and told[-1][0] == role:
                told[-1][1] += words(fields[0])
            elif kind == "text" and words(fields[0]):
                told.append([role, words(fields[0])])
            elif kind in ("call", "result"):
                told.append([kind, *fields[1:]])
            elif kind == "file":
                files.append(fields)
    return told, files


def check_settings(ours, theirs):
    if theirs["output"]:
        assert ours["output"]["properties"].keys() == theirs["output"]["properties"].keys()
    ours_to_choose = dict.fromkeys(["output"] + ["cap"] * (theirs["cap"] is None and "claude" in str(ours["model"])))
    assert ours | ours_to_choose == theirs | ours_to_choose


def settings_of(path, body):
    config = body.get("generationConfig") or body.get("inferenceConfig") or body
    tool_config = body.get("toolConfig") or {}
    tools = [
        each.get("function") or each.get("toolSpec") or each
        for tool in body.get("tools") or tool_config.get("tools") or ()
        for each in tool.get("functionDeclarations") or [tool]
    ]
    schemas = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
    tools = {tool["name"]: first(tool, *schemas) or {} for tool in tools if "name" in tool}
    in_path = re.search(r"/models?/(.+)(?::\w+|/converse.*)$", path)
    return {
        "model": in_path[1] if in_path else body["model"],
        "stream": wires.is_streamed(path, body),
        "tools": {name: schema.get("json", schema) for name, schema in tools.items()},
        "choice": choice_of(body.get("tool_choice") or first(tool_config, "toolChoice", "functionCallingConfig")),
        "cap": first(
            config, "max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens"
        ),
        "temperature": config.get("temperature"),
        "output": schema_in(
            first(body, "response_format", "text", "output_config", "outputConfig", "generationConfig")
        ),
    }


def first(fields, *names):
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def choice_of(choice):
    text = json.dumps(choice)
    if named := re.search(r'"(?:name|allowedFunctionNames)": \[?"([^"]+)"\]?}', text):
        return named[1]
    return "required" if re.search('"(any|required)"', text.lower()) else "none" if '"none"' in text.lower() else None


def schema_in(value):
    value = json.loads(value) if isinstance(value, str) and value.startswith("{") else value
    if not isinstance(value, dict):
        return None
    return value if "properties" in value else next(filter(None, map(schema_in, value.values())), None)
