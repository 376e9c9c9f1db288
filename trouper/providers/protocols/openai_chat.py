"""The OpenAI Chat Completions protocol, which most other servers speak too."""

import re
from base64 import b64decode
from collections.abc import Callable

from pydantic_core import from_json, to_json

from trouper.errors import ModelError
from trouper.providers.failures import describe
from trouper.providers.messages import (
    Attachment,
    Finish,
    Message,
    Reply,
    Request,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
)
from trouper.providers.protocols.wire import Json, Target

_FINISHES: dict[str | None, Finish] = {
    None: "stop",
    "stop": "stop",
    "eos": "stop",
    "length": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}
_BROKEN = ("error", "abort", "insufficient_system_resource")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3"}


def enforces_output(target: Target, request: Request) -> bool:
    return False


def write(target: Target, request: Request) -> tuple[str, Json]:
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    fields: Json = {
        "model": target.model,
        "messages": [*system, *(_message(each, target.tag) for each in request.messages)],
    }
    fields |= request.options.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
    if request.tools:
        fields["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
            }
            for t in request.tools
        ]
    if target.stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    return "/chat/completions", fields


def _message(message: Message, tag: str) -> Json:
    if isinstance(message, ToolMessage):
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if isinstance(message, UserMessage):
        if not message.attachments:
            return {"role": "user", "content": message.text}
        text = [{"type": "text", "text": message.text}] if message.text else []
        return {"role": "user", "content": [*text, *map(_part, message.attachments)]}
    if not message.tool_calls:
        return {"role": "assistant", "content": message.text}
    calls = [_call(call) for call in message.tool_calls]
    echo = message.echo.get(tag, {}) if message.echo else {}
    return {"role": "assistant", "content": message.text or None, "tool_calls": calls, **echo}


def _call(call: ToolCall) -> Json:
    # Some servers refuse a history that holds a broken name or arguments. The call's result quotes them instead.
    name = _UNSAFE.sub("_", call.name)[:64] or "_"
    arguments = "{}" if isinstance(call.arguments, str) else to_json(call.arguments).decode()
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _part(attachment: Attachment) -> Json:
    kind, data = attachment.media_type, attachment.data
    if kind.startswith("image/") and kind != "image/svg+xml":
        return {"type": "image_url", "image_url": {"url": attachment.url or f"data:{kind};base64,{data}"}}
    if data is None:
        raise ModelError(f"Only an image can be attached by its address. Download the {kind} file first.")
    if kind == "application/pdf":
        file = {"filename": attachment.name or "file.pdf", "file_data": f"data:{kind};base64,{data}"}
        return {"type": "file", "file": file}
    if kind in _AUDIO:
        return {"type": "input_audio", "input_audio": {"data": data, "format": _AUDIO[kind]}}
    name = attachment.name or kind
    try:
        return {"type": "text", "text": f"Attachment {name}:\n{b64decode(data).decode('utf-8-sig')}"}
    except UnicodeError:
        raise ModelError(f"The attachment {name} is not an image, a PDF, audio or UTF-8 text.") from None


class Reader:
    """Builds a reply from the chunks of a stream, or from one whole response."""

    def __init__(self, target: Target, on_text: Callable[[str], None] | None) -> None:
        self._tag = target.tag
        self._on_text = on_text
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._calls: list[tuple[str, str, list[str]]] = []
        self._by_index: dict[int | None, int] = {}
        self._usage: Json = {}
        self._finish: str | None = None
        self._wants_thinking_back = False
        self._has_choice = False
        self.is_done = False  # Nothing more will come.

    def feed(self, data: str | bytes) -> None:
        if data == "[DONE]":
            self.is_done = True
            return
        chunk = from_json(data)
        if error := chunk.get("error"):
            raise ModelError(f"The model failed while answering: {describe(error)}", transient=True)
        self._usage = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage") or self._usage
        for choice in (chunk.get("choices") or ())[:1]:
            self._add(choice.get("delta") or choice.get("message") or {})
            self._finish = choice.get("finish_reason") or self._finish
            self._has_choice = True

    def _add(self, part: Json) -> None:
        content = part.get("content") or part.get("refusal")
        if isinstance(content, list):
            self._thinking += [bit.get("text", "") for each in content for bit in each.get("thinking", ())]
            content = "".join(each.get("text", "") for each in content)
        if content:
            self._text.append(content)
            if self._on_text:
                self._on_text(content)
        if thinking := part.get("reasoning_content") or part.get("reasoning"):
            self._thinking.append(thinking)
            self._wants_thinking_back = "reasoning_content" in part
        for call in part.get("tool_calls") or ():
            self._add_call(call)

    def _add_call(self, call: Json) -> None:
        function, index, id = call.get("function") or {}, call.get("index"), call.get("id") or ""
        known = self._by_index.get(index)
        # Some servers send each call whole, with no index or the same one.
        if known is None or (function.get("name") and (index is None or id not in ("", self._calls[known][0]))):
            known = self._by_index[index] = len(self._calls)
            self._calls.append((id, function.get("name") or "", []))
        arguments = function.get("arguments") or ""
        self._calls[known][2].append(arguments if isinstance(arguments, str) else to_json(arguments).decode())

    def reply(self) -> Reply:
        if not (self._has_choice and (self.is_done or self._finish)) or self._finish in _BROKEN:
            raise ModelError(f"The model's reply ended early ({self._finish or 'no reason given'}).", transient=True)
        finish = _FINISHES.get(self._finish, "other")
        # No arguments mean `{}`, unless the cap on output came first: the tool must not run on its defaults.
        absent = "" if finish == "length" else "{}"
        calls = [
            ToolCall(id=id, name=name, arguments=_arguments("".join(bits).strip() or absent))
            for id, name, bits in self._calls
            if finish != "content_filter"
        ]
        thinking, used = "".join(self._thinking), self._usage
        usage = Usage(
            requests=1,
            input_tokens=used.get("prompt_tokens") or 0,
            output_tokens=used.get("completion_tokens") or 0,
            cached_tokens=(used.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            reasoning_tokens=(used.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
        )
        finish = "tool_calls" if calls and finish != "length" else finish
        echo = {self._tag: {"reasoning_content": thinking}} if calls and self._wants_thinking_back else None
        return Reply("".join(self._text), calls, thinking, usage, finish, echo)


def _arguments(text: str) -> Json | str:
    try:
        parsed = from_json(text)
    except ValueError:
        return text
    return parsed if isinstance(parsed, dict) else text
