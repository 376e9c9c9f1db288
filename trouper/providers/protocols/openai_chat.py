"""The OpenAI Chat Completions protocol, which most other servers speak too.

An echo here holds fields of the model's message. In it, True stands for the message's thinking, and a number in
place of an id for the call at that position.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from trouper.providers.failures import Failed
from trouper.providers.messages import (
    AssistantMessage,
    Attachment,
    Finish,
    Message,
    Request,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from trouper.providers.options import Effort
from trouper.providers.protocols import attachments, history, openai_common
from trouper.providers.protocols.reader import BaseReader
from trouper.providers.protocols.wire import Json, Target, given, no_headers, wants_cache

_USUAL_ID, _OPENAI_ID = re.compile(r".{1,64}"), re.compile(r".{1,40}")
_BROKEN = ("error", "abort", "insufficient_system_resource", "network_error")
_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3"}
_WORDS = {"reasoning.text": "text", "reasoning.summary": "summary"}
_REASONS_BY_DEFAULT = re.compile(r"gpt-(5\.[6-9]|[6-9])")
_GRADED_GLM = re.compile(r"glm-5\.[3-9]")
_GOOGLE = "generativelanguage.googleapis.com"

headers = no_headers
enforces_output = openai_common.enforces_output


def write(target: Target, request: Request) -> tuple[str, Json]:
    options, dialect = request.options, target.dialect
    body: Json = {"model": target.model, "messages": _messages(target, request)}
    if (temperature := openai_common.temperature(target, options)) is not None:
        body["temperature"] = temperature
    if options.max_tokens:
        is_new = openai_common.is_home(target) or openai_common.reasons(target)
        body[dialect.cap_field or ("max_completion_tokens" if is_new else "max_tokens")] = options.max_tokens
    if options.stop and not (openai_common.reasons(target) or target.model.startswith("grok")):
        body |= given(stop=[each for each in options.stop if each][:4])  # No more are taken.
    if effort := openai_common.effort(target, options) or _effort_for_tools(target, request):
        thinks = effort != "none"
        switch = {"type": "enabled" if thinks else "disabled"}
        forms = {"reasoning": {"effort": effort}, "thinking": switch, "enable_thinking": thinks}
        field = "reasoning_effort" if _GRADED_GLM.match(target.model) else dialect.effort_field
        body[field] = forms.get(field, effort)
    if request.tools:
        body["tools"] = tools(request)
        if choice := options.tool_choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
    if format := openai_common.output_format(target, request):
        kind = format.pop("type")
        body["response_format"] = given(type=kind, json_schema=format)
    if target.stream:
        body["stream"] = True
        if dialect.stream_options:
            body["stream_options"] = {"include_usage": True}
    return "/chat/completions", body


def _effort_for_tools(target: Target, request: Request) -> Effort | None:
    """In this protocol OpenAI's newer models take tools only if they do not reason, which by default they do."""
    return "none" if request.tools and _REASONS_BY_DEFAULT.match(target.model) else None


def tools(request: Request) -> list[Json]:
    return [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in request.tools
    ]


def tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": history.arguments_of(call)}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(file: Attachment) -> Json | None:
    return {"type": "image_url", "image_url": {"url": attachments.url_of(file)}} if attachments.is_image(file) else None


def _messages(target: Target, request: Request) -> list[Json]:
    dialect = target.dialect
    tidied = history.tidy(
        request.messages, dialect.call_ids or (_OPENAI_ID if openai_common.is_openai(target) else _USUAL_ID)
    )
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    messages = [*system, *(_message(target, each) for each in (_alternating(tidied) if dialect.alternates else tidied))]
    if dialect.cache_models and wants_cache(request, bool(dialect.cache_models.search(target.model))):
        for message in (*system, *messages[len(system) :][-1:]):
            if content := message["content"]:
                parts = message["content"] = [text_part(content)] if isinstance(content, str) else content
                parts[-1]["cache_control"] = {"type": "ephemeral"}
    return messages


def _alternating(messages: list[Message]) -> Iterator[Message]:
    turns: list[history.Turn[Any]] = history.merge((each.role, [each]) for each in history.led_by_user(messages))
    for role, said in history.bridge(turns, AssistantMessage(history.BRIDGE)):
        if role == "tool" or len(said) == 1:
            yield from said
            continue
        text = "\n\n".join(each.text for each in said if each.text)
        if role == "user":
            yield UserMessage(text, [file for each in said for file in each.attachments])
        else:
            yield replace(said[-1], text=text)


def _message(target: Target, message: Message) -> Json:
    if isinstance(message, ToolMessage):
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if isinstance(message, UserMessage):
        if not message.attachments:
            return {"role": "user", "content": message.text or history.BLANK}
        return {"role": "user", "content": attachments.content(message, text_part, partial(_file, target))}
    fields: Json = {"role": "assistant", "content": message.text or None}
    if message.tool_calls:
        fields["tool_calls"] = [tool_call(call) for call in message.tool_calls]
        if target.dialect.missing_reasoning is not None:
            fields["reasoning_content"] = target.dialect.missing_reasoning
        if target.host == _GOOGLE:
            skip = {"google": {"thought_signature": "skip_thought_signature_validator"}}
            fields["tool_calls"][0]["extra_content"] = skip
    if message.echo and (echo := message.echo.get(target.tag)):
        _restore(fields, echo, message)
    return fields


def _restore(fields: Json, echo: Json, message: AssistantMessage) -> None:
    ids = dict(enumerate(call.id for call in message.tool_calls))
    for name, value in echo.items():
        if name == "tool_calls":
            for call, extra in zip(fields.get(name, ()), value, strict=False):
                call |= extra
        elif name == "reasoning_details":
            fields[name] = details = [dict(each) for each in value]
            for detail in details:
                if detail.get(words := _WORDS.get(detail.get("type", ""))) is True:
                    detail[words] = message.thinking
                if isinstance(detail.get("id"), int):
                    detail["id"] = ids.get(detail["id"])
        else:
            fields[name] = message.thinking if value is True else value


def _file(target: Target, file: Attachment) -> Json | None:
    kind, pdf_part = file.media_type, target.dialect.pdf_part
    if kind == attachments.PDF and pdf_part == "document_url":
        return {"type": "document_url", "document_url": attachments.url_of(file)}
    if kind == attachments.PDF and pdf_part == "file" and file.data is not None:
        return {"type": "file", "file": {"filename": file.name or "file.pdf", "file_data": attachments.url_of(file)}}
    if kind in _AUDIO and file.data is not None:
        return {"type": "input_audio", "input_audio": {"data": file.data, "format": _AUDIO[kind]}}
    return image_part(file)


class Reader(BaseReader):
    FINISHES: ClassVar[dict[str | None, Finish]] = {
        None: "stop",
        "stop": "stop",
        "length": "length",
        "model_length": "length",
        "model_context_window_exceeded": "length",
        "content_filter": "content_filter",
        "sensitive": "content_filter",
    }

    def __init__(self, target: Target, on_text: Callable[[str], None] | None) -> None:
        super().__init__(target, on_text)
        self._has_choice = False
        self._thinking_field: str | None = None
        self._extra_content: object = None
        self._details: list[tuple[Json, list[str]]] = []

    def read_event(self, name: str, event: Json) -> None:
        if used := event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage")):
            self.used = used
        choices = event.get("choices")
        if choices and choices[0].get("index"):  # Several were asked for, by `extra_body`.
            choices = [each for each in choices if not each.get("index")]
        if choices:
            choice, self._has_choice = choices[0], True
            self._add(choice.get("delta") or choice.get("message") or {})
            if finish := choice.get("finish_reason"):
                if choice.get("error"):
                    raise Failed(choice["error"])
                self.finish, self.used = finish, self.used or choice.get("usage") or {}
        elif event.get("object") == "error":
            raise Failed(event)

    def read_body(self, body: Json) -> None:
        self.read_event("", body)

    def end_of_stream(self) -> None:
        self.is_done = True

    def is_complete(self) -> bool:
        return self._has_choice and (self.is_done or bool(self.finish)) and self.finish not in _BROKEN

    def _add(self, part: Json) -> None:
        content = part.get("content") or part.get("refusal")
        if isinstance(content, list):
            for bit in (bit for each in content for bit in each.get("thinking") or ()):
                self.add("thinking", "thinking", bit.get("text"))
            content = "".join(each.get("text") or "" for each in content)
        if content:
            self.tell(content)
            if len(part) == 1:  # Most chunks hold nothing else.
                return
        for name in ("reasoning_content", "reasoning"):
            if thinking := part.get(name):
                self.add("thinking", "thinking", thinking)
                self._thinking_field = name
                break
        for detail in part.get("reasoning_details") or ():
            self._add_detail(detail)
        self._extra_content = part.get("extra_content") or self._extra_content
        for call in part.get("tool_calls") or ():
            self._add_call(call)

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter streams a block of reasoning in pieces, and its signature last."""
        words, last = _WORDS.get(detail.get("type", "")), self._details[-1][0] if self._details else {}
        is_same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if words and is_same and not last.get("signature"):
            last |= {key: value for key, value in detail.items() if value}
        else:
            self._details.append((detail, []))
        if words:
            self._details[-1][1].append(detail.get(words) or "")

    def _add_call(self, call: Json) -> None:
        function, index, id = call.get("function") or {}, call.get("index"), call.get("id")
        name, arguments, known = function.get("name"), function.get("arguments"), self.by_key.get(index)
        # Some servers send each call whole, with no index or the same one, and even without an id.
        if known and name and known.name:
            is_whole = not known.id and "".join(known.pieces[-1:]).endswith("}") and str(arguments).startswith("{")
            known = None if index is None or (id and id != known.id) or is_whole else known
        known = known or self.open_call(index, id, name)
        known.name = known.name or name or ""
        known.add_arguments(arguments)
        if extra := call.get("extra_content"):
            known.extra = {"extra_content": extra}

    def echo(self, calls: list[ToolCall], thinking: str) -> Json:
        echo: Json = {"extra_content": self._extra_content} if self._extra_content else {}
        field = self._thinking_field
        if calls and field and (field == "reasoning_content" or self.target.dialect.returns_reasoning):
            echo[field] = True
        if any(extras := [block.extra for block in self.blocks if block.kind == "call"]):
            echo["tool_calls"] = extras
        if self._details:
            places = {call.id: place for place, call in enumerate(calls)}
            for detail, pieces in self._details:
                if pieces:
                    words = "".join(pieces)
                    detail[_WORDS[detail["type"]]] = True if words == thinking else words
                if detail.get("id") in places:
                    detail["id"] = places[detail["id"]]
            echo["reasoning_details"] = [detail for detail, _ in self._details]
        return echo

    def usage(self) -> Usage:
        return openai_common.usage(self.target, self.used, "prompt_tokens", "completion_tokens")

    def billed(self, usage: Usage) -> Usage | None:
        return openai_common.billed(self.used, usage)
