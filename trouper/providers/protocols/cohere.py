"""The Cohere v2 chat protocol. Its tools and parts look like those of Chat Completions."""

import re
from collections.abc import Iterator
from typing import ClassVar

from trouper.providers.failures import Failed
from trouper.providers.messages import Finish, Message, Request, ToolCall, ToolMessage, Usage, UserMessage
from trouper.providers.options import Options
from trouper.providers.protocols import attachments, efforts, history, openai_chat, schemas
from trouper.providers.protocols.reader import BaseReader, counted
from trouper.providers.protocols.wire import Json, Target, given, no_headers

_NEVER_REASONS = re.compile(r"command-(r|a-03|a-vision|a-translate)|c4ai")

headers = no_headers


def enforces_output(target: Target, request: Request) -> bool:
    return _schema(request) is not None


def _schema(request: Request) -> Json | None:
    return None if request.tools else schemas.adapt(request.output, schemas.COHERE)


def write(target: Target, request: Request) -> tuple[str, Json]:
    options, tools, schema = request.options, openai_chat.tools(request), _schema(request)
    choice = "REQUIRED" if options.forces_a_call else "NONE" if options.tool_choice == "none" else None
    # A tool cannot be named, but it can be the only one.
    named = [tool for tool in tools if tool["function"]["name"] == options.tool_choice]
    system = [{"role": "system", "content": request.instructions}] if history.has_text(request.instructions) else []
    return "/chat", given(
        model=target.model,
        messages=[*system, *(each for said in history.tidy(request.messages) for each in _messages(said, target.tag))],
        tools=named or tools,
        tool_choice=choice if tools else None,
        temperature=options.temperature,
        max_tokens=options.max_tokens,
        stop_sequences=[each for each in options.stop or () if each][:5],
        thinking=_thinking(target.model, options),
        response_format=schema and {"type": "json_object", "json_schema": schema},
        stream=target.stream,
    )


def _thinking(model: str, options: Options) -> Json | None:
    if options.reasoning_effort is None or _NEVER_REASONS.match(model):
        return None
    budget = efforts.budget(options.reasoning_effort, options.max_tokens)
    return {"type": "enabled", "token_budget": budget} if budget else {"type": "disabled"}


def _messages(message: Message, tag: str) -> Iterator[Json]:
    if isinstance(message, ToolMessage):
        content = message.text if history.has_text(message.text) else history.BLANK
        yield {"role": "tool", "tool_call_id": message.call_id, "content": content}
        return
    if isinstance(message, UserMessage):
        yield {"role": "user", "content": attachments.content(message, openai_chat.text_part, openai_chat.image_part)}
        return
    if history.has_text(message.text):  # Text may not share a message with calls.
        yield {"role": "assistant", "content": message.text}
    if message.tool_calls:
        echo = (message.echo or {}).get(tag) or {}
        thinking = [{"type": "thinking", "thinking": message.thinking}] if echo.get("thinking") else None
        calls = [openai_chat.tool_call(call) for call in message.tool_calls]
        yield given(role="assistant", content=thinking, tool_plan=echo.get("tool_plan"), tool_calls=calls)


class Reader(BaseReader):
    FINISHES: ClassVar[dict[str | None, Finish]] = {
        "COMPLETE": "stop",
        "STOP_SEQUENCE": "stop",
        "MAX_TOKENS": "length",
    }

    def read_event(self, name: str, event: Json) -> None:
        delta = event.get("delta") or {}
        match event.get("type"):
            case "content-start" | "content-delta":
                self._add_content(delta["message"]["content"])
            case "tool-plan-delta":
                self.add("opaque", "plan", delta["message"]["tool_plan"])
            case "tool-call-start":
                self._add_call(event.get("index"), delta["message"]["tool_calls"])
            case "tool-call-delta":
                self.by_key[event.get("index")].add_arguments(delta["message"]["tool_calls"]["function"]["arguments"])
            case "message-end":
                self._end(delta)

    def read_body(self, body: Json) -> None:
        self._end(body)
        message = body["message"]
        self.add("opaque", "plan", message.get("tool_plan"))
        for content in message.get("content") or ():
            self._add_content(content)
        for call in message.get("tool_calls") or ():
            self._add_call(None, call)

    def _add_content(self, content: Json) -> None:
        for kind in ("text", "thinking"):
            if content.get(kind):
                self.add(kind, kind, content[kind])

    def _add_call(self, index: int | None, call: Json) -> None:
        self.open_call(index, call.get("id"), call["function"]["name"], call["function"].get("arguments"))

    def _end(self, end: Json) -> None:
        self.finish, self.used, self.is_done = end.get("finish_reason"), end.get("usage") or {}, True
        if end.get("error") or self.finish in ("ERROR", "TIMEOUT"):
            raise Failed(end.get("error") or f"The reply ended early ({self.finish})")

    def echo(self, calls: list[ToolCall], thinking: str) -> Json:
        plan = "".join(self.by_key["plan"].pieces) if "plan" in self.by_key else ""
        return given(tool_plan=plan, thinking=bool(thinking) or None) if calls else {}

    def usage(self) -> Usage:
        tokens = self.used.get("tokens") or {}
        counts = {name: tokens.get(name) for name in ("input_tokens", "output_tokens", "reasoning_tokens")}
        return counted(**counts, cached_tokens=self.used.get("cached_tokens"))

    def billed(self, usage: Usage) -> Usage | None:
        units = self.used.get("billed_units")
        return (
            counted(input_tokens=units.get("input_tokens"), output_tokens=units.get("output_tokens")) if units else None
        )
