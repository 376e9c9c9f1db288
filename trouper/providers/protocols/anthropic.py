"""The Anthropic Messages protocol."""

from typing import ClassVar

from trouper.providers.failures import Failed
from trouper.providers.messages import Attachment, Finish, Message, Request, ToolMessage, Usage, UserMessage
from trouper.providers.protocols import attachments, claude, history, schemas
from trouper.providers.protocols.reader import BaseReader, counted, parse_object
from trouper.providers.protocols.wire import Json, Target, given, wants_cache

_CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp", "image/*")
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


def headers(body: Json) -> dict[str, str]:
    beta = {"anthropic-beta": _BINDING_BETA} if "block_binding" in body.get("thinking", ()) else {}
    return {"anthropic-version": "2023-06-01", **beta}


def enforces_output(target: Target, request: Request) -> bool:
    return _schema(target, request) is not None


def _schema(target: Target, request: Request) -> Json | None:
    return schemas.adapt(request.output, schemas.CLAUDE) if claude.version(target.model) >= 4.5 else None


def write(target: Target, request: Request) -> tuple[str, Json]:
    options, messages = request.options, history.tidy(request.messages)
    messages = history.led_by_user(messages if request.tools else list(history.without_tools(messages)))
    turns = history.merge(
        ("assistant" if each.role == "assistant" else "user", _blocks(each, target.tag)) for each in messages
    )
    settings, schema = claude.settle(target.model, request, turns), _schema(target, request)
    system = [_text(request.instructions)] if history.has_text(request.instructions) else []
    tools = [given(name=t.name, description=t.description, input_schema=t.parameters) for t in request.tools]
    if wants_cache(request):
        # The turn before last too: a mark finds an earlier one's entry only within twenty blocks.
        for blocks in (system or tools, *[blocks for role, blocks in turns if role == "user"][-2:]):
            if blocks:
                blocks[-1]["cache_control"] = {"type": "ephemeral"}
    choice = options.tool_choice if tools else None
    return "/v1/messages", given(
        model=target.model,
        max_tokens=settings.cap,
        system=system,
        messages=[{"role": role, "content": blocks} for role, blocks in turns],
        tools=tools,
        tool_choice=choice and _CHOICES.get(choice, {"type": "tool", "name": choice}),
        temperature=settings.temperature,
        stop_sequences=[each for each in options.stop or () if history.has_text(each)],
        thinking=_forgiving(settings.thinking, target, request),
        output_config=given(effort=settings.effort, format=schema and {"type": "json_schema", "schema": schema}),
        stream=target.stream,
    )


def _forgiving(thinking: Json | None, target: Target, request: Request) -> Json | None:
    """From 5.1, thinking is refused once the instructions or tools before it change, unless it may be dropped."""
    if claude.version(target.model) < 5.1 or not any(
        target.tag in (getattr(m, "echo", None) or ()) for m in request.messages
    ):
        return thinking
    thinking = thinking or {"type": "adaptive"}
    betas = (request.options.headers or {}).get("anthropic-beta", _BINDING_BETA)
    if thinking["type"] != "adaptive" or _BINDING_BETA not in betas:
        return thinking
    return thinking | {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}


def _blocks(message: Message, tag: str) -> list[Json]:
    if isinstance(message, ToolMessage):
        content = message.text if history.has_text(message.text) else None
        return [given(type="tool_result", tool_use_id=message.call_id, content=content, is_error=message.is_error)]
    if isinstance(message, UserMessage):
        return attachments.content(message, _text, _file)
    return [_said(part) for part in history.solid_parts(message, tag)]


def _said(part: history.Part) -> Json:
    if call := part.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
    if part.kind == "text":
        return _text(part.text)
    return part.extra if "type" in part.extra else {"type": "thinking", "thinking": part.text, **part.extra}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _file(file: Attachment) -> Json | None:
    if file.media_type not in (*_IMAGES, attachments.PDF):
        return None
    inline = {"type": "base64", "media_type": file.media_type, "data": file.data}
    source = {"type": "url", "url": file.url} if file.url else inline
    return {"type": "document" if file.media_type == attachments.PDF else "image", "source": source}


class Reader(BaseReader):
    FINISHES: ClassVar[dict[str | None, Finish]] = {
        None: "stop",
        "end_turn": "stop",
        "stop_sequence": "stop",
        "max_tokens": "length",
        "model_context_window_exceeded": "length",
        "refusal": "content_filter",
    }

    def read_event(self, name: str, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._add(event["index"], event["delta"])
            case "content_block_start":
                block = event["content_block"]
                # The empty input of a call is only a placeholder for the pieces that follow.
                self._open(event["index"], block | {"input": None} if _is_bare_call(block) else block)
            case "content_block_stop":
                if (block := self.by_key.get(event["index"])) and block.kind == "opaque" and block.pieces:
                    block.extra["input"] = parse_object("".join(block.pieces))
            case "message_start":
                self.read_body({"content": []} | event["message"])
            case "message_delta":
                self.finish = event["delta"].get("stop_reason") or self.finish
                self.used |= given(**event.get("usage") or {})  # The counts are totals so far.
            case "message_stop":
                self.is_done = True
            case "error":
                raise Failed(event)

    def read_body(self, body: Json) -> None:
        for index, block in enumerate(body["content"]):
            self._open(index, block)
        self.finish, self.used = body.get("stop_reason"), body.get("usage") or {}

    def _open(self, index: int, block: Json) -> None:
        match block.get("type", ""):
            case "text":
                self.add("text", index, block.get("text"))
            case "thinking":
                self.add("thinking", index, block.get("thinking")).extra = {"signature": block.get("signature") or ""}
            case "redacted_thinking":
                self.open("thinking", index, block)
            case "tool_use":
                self.open_call(index, block.get("id"), block["name"], block.get("input"))
            case kind if kind.endswith(("_tool_use", "_tool_result")):  # Run by the provider.
                self.open("opaque", index, block)

    def _add(self, index: int, delta: Json) -> None:
        match delta.get("type"):
            case "text_delta":
                self.add("text", index, delta["text"])
            case "thinking_delta":
                self.add("thinking", index, delta["thinking"]).extra.setdefault("signature", "")
            case "signature_delta":
                extra = self.add("thinking", index, None).extra
                extra["signature"] = extra.get("signature", "") + delta["signature"]
            case "input_json_delta" if index in self.by_key:
                self.by_key[index].add_arguments(delta["partial_json"])

    def usage(self) -> Usage:
        return self._counted(self.used)

    def billed(self, usage: Usage) -> Usage | None:
        """What the provider does on its own side, such as compacting, is counted apart."""
        passes = self.used.get("iterations") or ()
        return sum(map(self._counted, passes), Usage()) if len(passes) > 1 else None

    def _counted(self, used: Json) -> Usage:
        read, written = used.get("cache_read_input_tokens") or 0, used.get("cache_creation_input_tokens") or 0
        return counted(
            input_tokens=(used.get("input_tokens") or 0) + read + written,
            output_tokens=used.get("output_tokens"),
            cached_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=(used.get("output_tokens_details") or {}).get("thinking_tokens"),
        )


def _is_bare_call(block: Json) -> bool:
    return block.get("type") == "tool_use" and not block.get("input")
