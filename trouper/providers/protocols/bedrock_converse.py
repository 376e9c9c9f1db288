"""The AWS Bedrock Converse protocol. One form of request reaches many families of model, which take different parts."""

import itertools
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from functools import partial
from typing import ClassVar
from urllib.parse import quote

from pydantic_core import to_json

from trouper.providers.failures import Failed
from trouper.providers.messages import Attachment, Finish, Message, Request, ToolCall, ToolMessage, Usage, UserMessage
from trouper.providers.protocols import attachments, claude, efforts, history, schemas
from trouper.providers.protocols.reader import BaseReader, counted
from trouper.providers.protocols.wire import Json, Target, given, no_headers, wants_cache

_IDS = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_FULL_FEATURED = re.compile(r"claude|amazon\.nova")
_IMAGES = {f"image/{format}": format for format in ("png", "jpeg", "gif", "webp")}
_DOCUMENTS = {
    attachments.PDF: "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
}
_CACHE_POINT = {"cachePoint": {"type": "default"}}

headers = no_headers


def enforces_output(target: Target, request: Request) -> bool:
    return _schema(target, request) is not None


def _schema(target: Target, request: Request) -> Json | None:
    can = claude.version(target.model) >= 4.5 and "fable" not in target.model
    return schemas.adapt(request.output, schemas.CLAUDE) if can else None


def write(target: Target, request: Request) -> tuple[str, Json]:
    model, options = target.model, request.options
    tools = _tools(request)
    turns = _turns(target, request, has_tools=bool(tools))
    system: list[Json] = [{"text": request.instructions}] if history.has_text(request.instructions) else []
    cap, temperature, effort, own = options.max_tokens, options.temperature, None, _reasoning(model, request)
    if claude.version(model):
        settings = claude.settle(model, request, turns)
        temperature, effort, own = settings.temperature, settings.effort, given(thinking=settings.thinking)
        cap = settings.cap  # Bedrock's own default is short.
    _mark_for_cache(model, request, system, tools, turns)
    stop = [each for each in options.stop or () if history.has_text(each)][:4] if _FULL_FEATURED.search(model) else None
    return f"/model/{quote(model, safe='')}/converse{'-stream' * target.stream}", given(
        messages=[{"role": role, "content": blocks} for role, blocks in turns],
        system=system,
        inferenceConfig=given(maxTokens=cap, temperature=temperature and min(temperature, 1), stopSequences=stop),
        toolConfig=tools and given(tools=tools, toolChoice=_choice(request)),
        outputConfig=given(textFormat=_format(_schema(target, request)), effort=effort),
        additionalModelRequestFields=own,
    )


def _tools(request: Request) -> list[Json]:
    """There is no choice of none, but for offering none."""
    return [
        {"toolSpec": given(name=tool.name, description=tool.description, inputSchema={"json": tool.parameters})}
        for tool in request.tools
        if request.options.tool_choice != "none"
    ]


def _choice(request: Request) -> Json | None:
    if not request.options.forces_a_call:
        return None
    return {"any": {}} if (choice := request.options.tool_choice) == "required" else {"tool": {"name": choice}}


def _format(schema: Json | None) -> Json | None:
    structure = {"jsonSchema": {"name": "output", "schema": to_json(schema).decode()}}
    return schema and {"type": "json_schema", "structure": structure}


def _reasoning(model: str, request: Request) -> Json:
    if (effort := request.options.reasoning_effort) is None:
        return {}
    level = efforts.nearest(effort, efforts.GRADED)
    if "gpt-oss" in model:
        return {"reasoning_effort": level}
    if "openai." in model or "xai." in model:
        return {"reasoning": {"effort": level}}
    if "nova-2" in model and effort != "none":
        return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": level}}
    return {}


def _mark_for_cache(
    model: str, request: Request, system: list[Json], tools: list[Json], turns: list[history.Turn[Json]]
) -> None:
    is_nova = "amazon.nova" in model
    if wants_cache(request, is_nova or claude.version(model) >= 3.7 or "claude-3-5-haiku" in model):
        # Nova takes no mark among tools or their results.
        asked = [blocks for role, blocks in turns if role == "user" and not (is_nova and "toolResult" in blocks[0])]
        for blocks in (system or ([] if is_nova else tools), *asked[-2:]):
            if blocks:
                blocks.append(_CACHE_POINT)


def _turns(target: Target, request: Request, has_tools: bool) -> list[history.Turn[Json]]:
    messages, numbers = history.tidy(request.messages, _IDS), itertools.count(1)
    messages = history.led_by_user(messages if has_tools else list(history.without_tools(messages)))
    turns = history.merge((each.role, _blocks(target, each, numbers)) for each in messages)

    def must_stand_apart(blocks: list[Json]) -> bool:
        return not _FULL_FEATURED.search(target.model) or any("document" in block for block in blocks)

    bridged = history.bridge(turns, _text(history.BRIDGE), must_stand_apart)
    return history.merge(("user" if role == "tool" else role, blocks) for role, blocks in bridged)


def _blocks(target: Target, message: Message, numbers: Iterator[int]) -> list[Json]:
    if isinstance(message, ToolMessage):
        content = [_text(message.text if history.has_text(message.text) else history.BLANK)]
        status = "error" if message.is_error and _FULL_FEATURED.search(target.model) else None
        return [{"toolResult": given(toolUseId=message.call_id, content=content, status=status)}]
    if isinstance(message, UserMessage):
        blocks = attachments.content(message, _text, partial(_file, numbers))
        if any("document" in block for block in blocks) and not any("text" in block for block in blocks):
            blocks.append(_text(history.BLANK))
        # A document needs text beside it, and no cache point may follow it.
        return sorted(blocks, key=lambda block: "document" not in block)
    return [block for part in history.solid_parts(message, target.tag) if (block := _said(part))]


def _said(part: history.Part) -> Json | None:
    if call := part.call:
        return {"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}}
    if part.kind == "text":
        return _text(part.text)
    if "signature" in part.extra:
        return {"reasoningContent": {"reasoningText": {"text": part.text, **part.extra}}}
    return {"reasoningContent": part.extra} if part.extra else None  # Models that do not sign want none back.


def _text(text: str) -> Json:
    return {"text": text}


def _file(numbers: Iterator[int], file: Attachment) -> Json | None:
    source = {"bytes": file.data}
    if file.data is not None and file.media_type in _IMAGES:
        return {"image": {"format": _IMAGES[file.media_type], "source": source}}
    if file.data is not None and file.media_type in _DOCUMENTS:
        # Names must differ throughout the conversation, and may not hold even a dot.
        name = " ".join([*re.findall(r"[A-Za-z0-9]+", (file.name or "Document")[:100]), f"({next(numbers)})"])
        return {"document": {"format": _DOCUMENTS[file.media_type], "name": name, "source": source}}
    return None


class Reader(BaseReader):
    FINISHES: ClassVar[dict[str | None, Finish]] = {
        "end_turn": "stop",
        "stop_sequence": "stop",
        "max_tokens": "length",
        "model_context_window_exceeded": "length",
        "guardrail_intervened": "content_filter",
        "content_filtered": "content_filter",
    }

    def read_event(self, name: str, event: Json) -> None:
        match name:
            case "contentBlockDelta":
                index, delta = event["contentBlockIndex"], event["delta"]
                if "toolUse" not in delta:
                    self._add(index, delta)
                elif index in self.by_key:
                    self.by_key[index].add_arguments(delta["toolUse"].get("input"))
            case "contentBlockStart":
                self._add(event["contentBlockIndex"], event["start"])
            case "messageStop":
                self.finish = event["stopReason"]
            case "metadata":  # It comes last.
                self.used, self.is_done = event.get("usage") or {}, self.finish is not None
            case _ if name.endswith("Exception"):
                raise Failed(event | {"type": name})

    def read_body(self, body: Json) -> None:
        for index, block in enumerate(body["output"]["message"]["content"]):
            self._add(index, block)
        self.finish, self.used = body["stopReason"], body.get("usage") or {}

    def _add(self, index: int, block: Json) -> None:
        if "text" in block:
            self.add("text", index, block["text"])
        elif reasoning := block.get("reasoningContent"):
            reasoning = reasoning.get("reasoningText") or reasoning
            extra = self.add("thinking", index, reasoning.get("text")).extra
            for key in ("signature", "redactedContent"):
                if reasoning.get(key):
                    extra.setdefault(key, []).append(reasoning[key])
        elif (use := block.get("toolUse")) and use.get("type") != "server_tool_use":
            self.open_call(index, use.get("toolUseId"), use["name"], use.get("input"))
        elif cited := block.get("citationsContent"):
            self.add("text", index, "".join(each.get("text", "") for each in cited.get("content") or ()))

    def echo(self, calls: list[ToolCall], thinking: str) -> object:
        for extra in (block.extra for block in self.blocks):
            if "signature" in extra:
                extra["signature"] = "".join(extra["signature"])
            if pieces := extra.get("redactedContent"):  # Each is encoded by itself.
                joined = pieces[0] if len(pieces) == 1 else b64encode(b"".join(map(b64decode, pieces))).decode()
                extra["redactedContent"] = joined
        return super().echo(calls, thinking)

    def usage(self) -> Usage:
        read, written = self.used.get("cacheReadInputTokens") or 0, self.used.get("cacheWriteInputTokens") or 0
        return counted(
            input_tokens=(self.used.get("inputTokens") or 0) + read + written,
            output_tokens=self.used.get("outputTokens"),
            cached_tokens=read,
            cache_write_tokens=written,
        )
