"""The provider's side of each protocol: scripted responses for `Provider`, and a strict reading of requests.

`provider.script = [replies("Hello")]` answers in whichever protocol it is asked, streamed if that was asked for.
"""

import asyncio
import itertools
import json
import random
import re
import struct
import zlib
from collections import namedtuple

from aiohttp import web

from trouper import Model

PROVIDERS = {
    "openai-chat": "openai",
    "openai-responses": "openai-responses",
    "anthropic": "anthropic",
    "gemini": "gemini",
    "bedrock-converse": "bedrock",
    "cohere": "cohere",
}
MODELS = {
    "openai-chat": "gpt-5",
    "openai-responses": "gpt-5.3-codex",
    "anthropic": "claude-sonnet-4-5",
    "gemini": "gemini-3-pro-preview",
    "bedrock-converse": "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
    "cohere": "command-a-reasoning-08-2025",
}
PATHS = {
    "openai-chat": r"/chat/completions$",
    "openai-responses": r"/responses$",
    "anthropic": r"/v1/messages$",
    "gemini": r"/models/[^/]+:(generateContent|streamGenerateContent)$",
    "bedrock-converse": r"/model/.+/converse(-stream)?$",
    "cohere": r"/chat$",
}
SKIP = "skip_thought_signature_validator"
AWS_STREAM = "application/vnd.amazon.eventstream"

Said = namedtuple("Said", "text calls thinking signature tokens finish", defaults=("", (), "", "", (11, 7), "stop"))
"""`calls` are (name, arguments), `tokens` are (input, output), and `finish` is stop, length or content_filter."""


def model_of(protocol, provider, name=None, api_key="a-test-key", **options):
    """A model that speaks `protocol` to a `Provider`."""
    name = name or f"{PROVIDERS[protocol]}:{MODELS[protocol]}"
    return Model(name, base_url=provider.origin, api_key=api_key, **{"retries": 0, **options})


def protocol_of(path):
    return next(protocol for protocol, pattern in PATHS.items() if re.search(pattern, path))


def is_streamed(path, body):
    return bool(body.get("stream")) or "converse-stream" in path or "streamGenerateContent" in path


def replies(*args, **fields):
    """Takes the fields of `Said`."""

    async def respond(request):
        protocol = protocol_of(request.path)
        body, events = script(protocol, Said(*args, **fields))
        is_stream = is_streamed(request.path, await request.json())
        return await streams(protocol, events)(request) if is_stream else web.json_response(body)

    return respond


def script(protocol, said):
    """The whole response, and the events of its stream."""
    calls = [(f"id{n}of{protocol[:4]}", name, arguments) for n, (name, arguments) in enumerate(said.calls)]
    return _SCRIPTS[protocol](said._replace(calls=calls))


def streams(protocol, events):
    if protocol == "bedrock-converse":
        return sends(b"".join(aws_frame(*each) for each in events), AWS_STREAM)
    lines = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in events)
    return sends("".join(f"data: {line}\r\n\r\n" for line in lines).encode(), "text/event-stream")


def sends(data, content_type, status=200, seed=0, cuts=6):
    """The bytes, split at random places."""
    places = sorted(random.Random(seed).sample(range(len(data)), min(cuts, len(data))))

    async def respond(request):
        response = web.StreamResponse(status=status, headers={"content-type": content_type})
        await response.prepare(request)
        for start, end in zip([0, *places], [*places, len(data)], strict=True):
            if request.transport and not request.transport.is_closing():
                await response.write(data[start:end])
            for _ in range(3):  # Lets a client on this loop read each piece by itself.
                await asyncio.sleep(0)
        return response

    return respond


def aws_frame(name, payload):
    kind = "exception" if name.endswith("Exception") else "event"
    fields = {":message-type": kind, f":{kind}-type": name}.items()
    head = b"".join(bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode() for k, v in fields)
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", len(head) + len(body) + 16, len(head))
    frame += struct.pack(">I", zlib.crc32(frame)) + head + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def _json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _reason(said, stop, calls, length, content_filter):
    return {"stop": calls if said.calls else stop, "length": length, "content_filter": content_filter}[said.finish]


def _function(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": _json(arguments)}}


def _chat(said):
    finish = _reason(said, "stop", "tool_calls", "length", "content_filter")
    usage = {"prompt_tokens": said.tokens[0], "completion_tokens": said.tokens[1]}
    detail = {"type": "reasoning.text", "index": 0}
    message = {"content": said.text, "reasoning": said.thinking, "tool_calls": [_function(*c) for c in said.calls]}
    deltas = [{"reasoning": half} for half in _halves(said.thinking)]
    if said.signature:
        message["reasoning_details"] = [detail | {"text": said.thinking, "signature": said.signature}]
        deltas = [each | {"reasoning_details": [detail | {"text": each["reasoning"]}]} for each in deltas]
        deltas.append({"reasoning_details": [detail | {"signature": said.signature}]})
    deltas += [{"content": half} for half in _halves(said.text)]
    for index, (id, name, arguments) in enumerate(said.calls):
        pieces = [_function(id, name, ""), *({"function": {"arguments": half}} for half in _halves(_json(arguments)))]
        deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events += [{"choices": [{"delta": {}, "finish_reason": finish}]}, {"choices": [], "usage": usage}, "[DONE]"]
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}, events


def _responses(said):
    items, events = [], []
    if said.thinking or said.signature:
        summary = [{"type": "summary_text", "text": half} for half in _halves(said.thinking)]
        items.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": said.signature})
    if said.text:
        content = [{"type": "output_text", "text": said.text}]
        items.append({"type": "message", "id": "msg_1", "role": "assistant", "content": content})
        events += [{"type": "response.output_text.delta", "delta": half} for half in _halves(said.text)]
    for id, name, arguments in said.calls:
        call = {"id": f"fc_{id}", "call_id": id, "name": name, "arguments": _json(arguments)}
        items.append({"type": "function_call", **call})
    reason = _reason(said, None, None, "max_output_tokens", "content_filter")
    body = {
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": items,
        "usage": {"input_tokens": said.tokens[0], "output_tokens": said.tokens[1]},
    }
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    return body, [*events, {"type": f"response.{body['status']}", "response": body}]


def _anthropic(said):
    blocks = []  # Each whole, as it starts, and as deltas.
    if said.thinking or said.signature:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(said.thinking)]
        deltas.append({"type": "signature_delta", "signature": said.signature})
        whole = {"type": "thinking", "thinking": said.thinking, "signature": said.signature}
        blocks.append((whole, {"thinking": "", "signature": ""}, deltas))
    if said.text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(said.text)]
        blocks.append(({"type": "text", "text": said.text}, {"text": ""}, deltas))
    for id, name, arguments in said.calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(_json(arguments))]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": arguments or {}}, {"input": {}}, deltas))
    stop = {"stop_reason": _reason(said, "end_turn", "tool_use", "max_tokens", "refusal")}
    usage = {"input_tokens": said.tokens[0], "output_tokens": said.tokens[1]}
    events = [{"type": "message_start", "message": {"content": [], "usage": usage | {"output_tokens": 1}}}]
    for index, (whole, blank, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": whole | blank})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": said.tokens[1]}})
    return {"content": [each[0] for each in blocks], **stop, "usage": usage}, [*events, {"type": "message_stop"}]


def _gemini(said):
    parts = [{"text": half, "thought": True} for half in _halves(said.thinking)]
    parts += [{"text": half} for half in _halves(said.text)]
    calls = [{"functionCall": {"name": name, "args": arguments or {}}} for _, name, arguments in said.calls]
    parts += calls or [{"text": ""}]
    if said.signature:
        (calls[0] if calls else parts[-1])["thoughtSignature"] = said.signature

    def response(parts, **candidate):
        usage = {"promptTokenCount": said.tokens[0], "candidatesTokenCount": said.tokens[1]}
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **candidate}], "usageMetadata": usage}

    finish = {"finishReason": _reason(said, "STOP", "STOP", "MAX_TOKENS", "SAFETY")}
    return response(parts, **finish), [*(response([part]) for part in parts), response([], **finish)]


def _bedrock(said):
    blocks = []  # Each whole, as it starts, and as deltas.
    if said.thinking or said.signature:
        signed = {"signature": said.signature} if said.signature else {}
        deltas = [{"reasoningContent": each} for each in (*({"text": half} for half in _halves(said.thinking)), signed)]
        blocks.append(({"reasoningContent": {"reasoningText": {"text": said.thinking, **signed}}}, None, deltas))
    if said.text:
        blocks.append(({"text": said.text}, None, [{"text": half} for half in _halves(said.text)]))
    for id, name, arguments in said.calls:
        use, deltas = {"toolUseId": id, "name": name}, [{"toolUse": {"input": h}} for h in _halves(_json(arguments))]
        blocks.append(({"toolUse": use | {"input": arguments or {}}}, {"toolUse": use}, deltas))
    stop = {"stopReason": _reason(said, "end_turn", "tool_use", "max_tokens", "content_filtered")}
    usage = {"usage": {"inputTokens": said.tokens[0], "outputTokens": said.tokens[1]}}
    events = [("messageStart", {"role": "assistant"})]
    for index, (_, start, deltas) in enumerate(blocks):
        events += [("contentBlockStart", {"contentBlockIndex": index, "start": start})] if start else []
        events += [("contentBlockDelta", {"contentBlockIndex": index, "delta": delta}) for delta in deltas]
    body = {"output": {"message": {"content": [each[0] for each in blocks]}}, **stop, **usage}
    return body, [*events, ("messageStop", stop), ("metadata", usage)]


def _cohere(said):
    def event(type, index=0, **message):
        return {"type": type, "index": index, "delta": {"message": message}}

    texts = {kind: text for kind, text in (("thinking", said.thinking), ("text", said.text)) if text}
    events = [event("content-delta", content={kind: half}) for kind, text in texts.items() for half in _halves(text)]
    for index, (id, name, arguments) in enumerate(said.calls):
        events.append(event("tool-call-start", index, tool_calls=_function(id, name, "")))
        pieces = ({"function": {"arguments": half}} for half in _halves(_json(arguments)))
        events += [event("tool-call-delta", index, tool_calls=piece) for piece in pieces]
    tokens = {"input_tokens": said.tokens[0], "output_tokens": said.tokens[1]}
    finish = _reason(said, "COMPLETE", "TOOL_CALL", "MAX_TOKENS", "ERROR")
    end = {"finish_reason": finish, "usage": {"tokens": tokens, "billed_units": tokens}}
    content = [{"type": kind, kind: text} for kind, text in texts.items()]
    message = {"content": content, "tool_calls": [_function(*call) for call in said.calls]}
    return {"message": message, **end}, [*events, {"type": "message-end", "delta": end}, "[DONE]"]


_SCRIPTS = dict(zip(PROVIDERS, (_chat, _responses, _anthropic, _gemini, _bedrock, _cohere), strict=True))


# Requests, whoever wrote them, are read as turns of (role, atoms). An atom is one of:
# ("text", text), ("file", media type, data or URL), ("call", id, name, arguments), ("result", id, text),
# ("signed", signature). Anything else is left out.


def turns_of(protocol, body):
    system = body.get("system") or body.get("instructions") or (body.get("systemInstruction") or {}).get("parts")
    turns = [("system", _atoms(system))] if system else []
    messages = body.get("messages") or body.get("contents") or body.get("input") or []
    for each in [{"role": "user", "content": messages}] if isinstance(messages, str) else messages:
        role = each.get("role") or ("tool" if each["type"].endswith("_output") else "assistant")
        if each.get("role") == "tool":
            atoms = [("result", each["tool_call_id"], _plain(each["content"]))]
        elif "role" in each:
            parts = each.get("content") or each.get("parts")
            atoms = [*_atoms(each.get("reasoning_details")), *_atoms(parts), *_atoms(each.get("tool_calls"))]
        else:
            atoms = _atoms([each])
        role = {"model": "assistant", "developer": "system"}.get(role, role)
        if protocol == "openai-responses" and turns and role == turns[-1][0] == "assistant":
            turns[-1][1].extend(atoms)
        else:
            turns.append((role, atoms))
    return turns


def _plain(content):
    return "".join(atom[1] for atom in _atoms(content) if atom[0] == "text")


def _atoms(parts):
    return [("text", parts)] if isinstance(parts, str) else [atom for part in parts or () for atom in _atoms_of(part)]


def _atoms_of(part):
    reasoning = part.get("reasoningContent") or part
    reasoning = reasoning.get("reasoningText") or reasoning
    for key in ("signature", "thoughtSignature", "encrypted_content", "redactedContent", "data"):
        if reasoning.get(key):
            yield "signed", reasoning[key]
    match part:
        case {"thought": True} | {"type": "reasoning.text"}:
            pass
        case {"text": str(text)}:
            yield "text", text
        case {"function": {"name": name, "arguments": arguments}} | {"name": name, "arguments": arguments}:
            yield "call", part.get("call_id") or part["id"], name, json.loads(arguments or "{}")
        case {"type": "tool_use", "id": id, **use} | {"toolUse": {"toolUseId": id, **use}}:
            yield "call", id, use["name"], use["input"]
        case {"functionCall": call}:
            yield "call", call.get("id") or "", call["name"], call.get("args") or {}
        case {"type": "tool_result", "tool_use_id": id, **result} | {"toolResult": {"toolUseId": id, **result}}:
            yield "result", id, _plain(result.get("content"))
        case {"type": "function_call_output", "call_id": id, "output": output}:
            yield "result", id, _plain(output)
        case {"functionResponse": {"response": response, **result}}:
            text = response.get("output", response.get("error"))
            yield "result", result.get("id") or "", text if isinstance(text, str) else json.dumps(response)
        case {"image_url": {"url": url}} | {"image_url": url} | {"file": {"file_data": url}} | {"file_data": str(url)}:
            inline = re.fullmatch(r"data:(.*);base64,(.*)", url)
            yield "file", *(inline.groups() if inline else ("image/*", url))
        case {"file_url": url} | {"document_url": url} | {"type": "document", "source": {"url": url}}:
            yield "file", "application/pdf", url
        case {"source": {"url": url}} | {"fileData": {"fileUri": url}}:
            yield "file", "image/*", url
        case (
            {"source": {"type": "base64", "media_type": kind, "data": data}}
            | {"inlineData": {"mimeType": kind, "data": data}}
            | {"inline_data": {"mime_type": kind, "data": data}}
        ):
            yield "file", kind, data.replace("-", "+").replace("_", "/")
        case {"image": {"format": format, "source": {"bytes": data}}}:
            yield "file", f"image/{format}", data
        case {"document": {"format": "pdf", "source": {"bytes": data}}}:
            yield "file", "application/pdf", data


def check(protocol, body, model=""):
    """Fails for a request that the provider would refuse."""
    turns = [turn for turn in turns_of(protocol, body) if turn[0] != "system"]
    ids = {"anthropic": r"[\w-]+", "bedrock-converse": r"[\w.:-]{1,64}"}.get(protocol, r".{1,64}")
    ids = r"[A-Za-z0-9]{9}" if "mistral:" in model else ids
    seen, waiting = set(), []
    for role, atoms in turns:
        assert atoms, "an empty message"
        assert not (waiting and role == "assistant"), "a call has no result"
        for kind, *fields in atoms:
            if kind == "call":
                id, name, arguments = fields
                assert re.fullmatch(ids, id, re.ASCII), f"the id {id!r}"
                assert id not in seen, "an id is used twice"
                assert re.fullmatch(r"[\w-]{1,64}", name, re.ASCII), f"the name {name!r}"
                assert isinstance(arguments, dict), "arguments that are no object"
                seen.add(id)
                waiting.append(id)
            elif kind == "result":
                assert waiting[:1] == fields[:1], "a result is out of order"
                assert fields[1].strip() or protocol not in ("bedrock-converse", "cohere"), "a blank result"
                waiting.pop(0)
            else:
                assert role == "assistant" or not waiting, "something comes before a result"
            if kind == "text" and protocol in ("anthropic", "bedrock-converse", "cohere"):
                assert fields[0].strip(), "blank text"
    assert not waiting, "a call has no result"
    roles = [role for role, _ in turns]
    if protocol in ("anthropic", "bedrock-converse"):
        _check_claude(body, turns, has_calls=bool(seen), model=model)
    if protocol == "gemini":
        _check_gemini(body, model)
    if protocol == "openai-responses":
        for item, following in itertools.pairwise([*body["input"], {"role": "user"}]):
            if item.get("type") == "reasoning":
                assert item.get("encrypted_content") or item.get("content"), "reasoning that was never stored"
                assert "id" in following, "reasoning without the item that followed it"
    if protocol == "cohere":
        assert not any({"text", "call"} <= {atom[0] for atom in atoms} for _, atoms in turns), "text beside calls"
    if model.startswith(("mistral:", "deepseek:")):
        for pair in itertools.pairwise(["assistant", *roles]):
            assert pair not in (("user", "user"), ("assistant", "assistant"), ("tool", "user")), f"the order {pair}"
    if model.startswith(("deepseek:", "kimi:")):
        assert all("reasoning_content" in each for each in body["messages"] if "tool_calls" in each), "no reasoning"


def _check_claude(body, turns, has_calls, model):
    assert [role for role, _ in turns] == [("user", "assistant")[n % 2] for n in range(len(turns))], "no alternation"
    assert not has_calls or body.get("tools") or body.get("toolConfig"), "tool blocks without tools"
    assert len(re.findall(r'"(cache_control|cachePoint)"', json.dumps(body))) <= 4, "too many cache marks"
    for role, atoms in turns:
        assert role == "user" or atoms[-1][0] != "signed", "a message ends in thinking"
        kinds = {atom[0] for atom in atoms}
        assert "llama" not in model or "result" not in kinds or len(kinds) == 1, "results share a turn"
    thinking = (body.get("additionalModelRequestFields") or body).get("thinking") or {}
    if thinking.get("type") == "enabled":
        config = body.get("inferenceConfig") or body
        assert 1024 <= thinking["budget_tokens"] < (config.get("maxTokens") or config["max_tokens"])
        assert "temperature" not in config, "a temperature with thinking"
        assert body.get("tool_choice", {}).get("type") not in ("any", "tool"), "a forced call with thinking"
        assert "toolChoice" not in body.get("toolConfig", {}), "a forced call with thinking"
        start = max(n for n, (role, atoms) in enumerate(turns) if role == "user" and atoms[0][0] != "result")
        assert all(atoms[0][0] == "signed" for _, atoms in turns[start + 1 :][:1]), "a loop began without thinking"


def _check_gemini(body, model):
    assert body["contents"][0]["role"] == "user", "the model speaks first"
    for turn, following in itertools.pairwise([*body["contents"], {"role": "user", "parts": []}]):
        assert not turn["role"] == following["role"] == "model", "the model speaks twice"
        if calls := [part for part in turn["parts"] if "functionCall" in part]:
            assert "gemini-3" not in model or "thoughtSignature" in calls[0], "a call has no signature"
            answered = [part["functionResponse"]["name"] for part in following["parts"]]
            assert answered == [part["functionCall"]["name"] for part in calls], "results are not one turn"
