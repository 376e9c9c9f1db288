"""The OpenAI Responses protocol, used without state on the server: each request carries the whole conversation."""

from collections.abc import Callable, Iterator
from typing import ClassVar

from trouper.providers.failures import Failed
from trouper.providers.messages import Attachment, Finish, Message, Request, ToolMessage, Usage, UserMessage
from trouper.providers.protocols import attachments, history, openai_chat, openai_common
from trouper.providers.protocols.reader import BaseReader
from trouper.providers.protocols.wire import Json, Target, given, no_headers

_REASONING = {"summary": "summary_text", "content": "reasoning_text"}

headers = no_headers
enforces_output = openai_common.enforces_output


def write(target: Target, request: Request) -> tuple[str, Json]:
    options, choice = request.options, request.options.tool_choice if request.tools else None
    effort = openai_common.effort(target, options)
    thinks = effort not in (None, "none")
    tools = [{"type": "function", **tool["function"], "strict": False} for tool in openai_chat.tools(request)]
    # Models that do not reason refuse to be asked for their reasoning.
    may_reason = thinks or openai_common.reasons(target) or target.model.startswith("grok")
    return "/responses", given(
        model=target.model,
        instructions=request.instructions,
        input=[item for each in history.tidy(request.messages) for item in _items(each, target.tag)],
        tools=tools,
        tool_choice=choice if choice in (None, "auto", "none", "required") else {"type": "function", "name": choice},
        temperature=openai_common.temperature(target, options),
        max_output_tokens=options.max_tokens,
        reasoning=given(effort=effort, summary="auto" if thinks else None),
        text=given(format=openai_common.output_format(target, request)),
        include=["reasoning.encrypted_content"] if may_reason else None,
        store=False,
        stream=target.stream,
    )


def _items(message: Message, tag: str) -> Iterator[Json]:
    if isinstance(message, ToolMessage):
        yield {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
    elif isinstance(message, UserMessage):
        content = attachments.content(message, lambda text: {"type": "input_text", "text": text}, _file)
        yield {"role": "user", "content": content if message.attachments else content[0]["text"]}
    else:
        yield from _output(history.parts(message, tag))


def _output(parts: list[history.Part]) -> Iterator[Json]:
    while parts and parts[-1].kind == "thinking":  # It is refused without the item that it led to.
        parts.pop()
    for kind, text, extra, call in parts:
        if call:
            arguments = history.arguments_of(call)
            yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments, **extra}
        elif kind == "text" and "id" in extra:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            yield {"type": "message", "role": "assistant", "status": "completed", "content": content, **extra}
        elif kind == "text" and text:
            yield {"type": "message", "role": "assistant", "content": text, **extra}
        elif kind == "thinking" and extra:
            yield _reasoning(text, extra)
        elif kind == "opaque":
            yield extra


def _reasoning(text: str, extra: Json) -> Json:
    item, at = {"type": "reasoning", "summary": [], **extra}, 0
    for field, kind in _REASONING.items():
        if field in extra:
            item[field] = [{"type": kind, "text": text[at : (at := at + size)]} for size in extra[field]]
    return item


def _file(file: Attachment) -> Json | None:
    if attachments.is_image(file):
        return {"type": "input_image", "image_url": attachments.url_of(file), "detail": "auto"}
    if file.media_type != attachments.PDF:
        return None
    if file.url:
        return {"type": "input_file", "file_url": file.url}
    return {"type": "input_file", "filename": file.name or "file.pdf", "file_data": attachments.url_of(file)}


class Reader(BaseReader):
    """Only text is taken piece by piece. The rest comes again, whole, as each item ends."""

    FINISHES: ClassVar[dict[str | None, Finish]] = {
        "completed": "stop",
        "max_output_tokens": "length",
        "max_tokens": "length",
        "content_filter": "content_filter",
    }

    def __init__(self, target: Target, on_text: Callable[[str], None] | None) -> None:
        super().__init__(target, on_text)
        self._items: list[Json] = []

    def read_event(self, name: str, event: Json) -> None:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta" if event["delta"]:
                self.tell(event["delta"])
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed" as kind:
                self.read_body({"output": [], "status": kind.removeprefix("response.")} | event["response"])
                self.is_done = True
            case "error":
                raise Failed(event)

    def read_body(self, body: Json) -> None:
        status = body.get("status") or "completed"
        if status not in ("completed", "incomplete"):
            raise Failed(body.get("error") or f"The response is {status}")
        self.finish = (body.get("incomplete_details") or {}).get("reason") or status
        self.used = body.get("usage") or {}
        items = max(self._items, body["output"] or [], key=len)  # Some servers leave one or the other empty.
        # The server keeps nothing, so reasoning can go back only with its content. Ids tie the other items to it.
        reasoning = [item for item in items if item.get("type") == "reasoning"]
        is_replayable = bool(reasoning) and all(it.get("encrypted_content") or it.get("content") for it in reasoning)
        for item in items:
            self._add(item, is_replayable)
        text = "".join(piece for block in self.blocks if block.kind == "text" for piece in block.pieces)
        told = "".join(self.told)
        if text != told and text.startswith(told):
            self.tell(text[len(told) :])

    def _add(self, item: Json, is_replayable: bool) -> None:
        id = item.get("id") if is_replayable else None
        match item.get("type"):
            case "message":
                block = self.open("text", extra=given(id=id, phase=item.get("phase")))
                block.pieces = [part.get("text") or part.get("refusal") or "" for part in item.get("content") or ()]
            case "function_call":
                call = self.open_call(None, item.get("call_id"), item["name"], item.get("arguments"))
                call.extra = given(id=id)
            case "reasoning":
                texts = {field: [part.get("text") or "" for part in item.get(field) or ()] for field in _REASONING}
                sizes = {field: list(map(len, each)) for field, each in texts.items()}
                extra = given(id=id, encrypted_content=item.get("encrypted_content"), **sizes)
                block = self.open("thinking", extra=extra if is_replayable else None)
                block.pieces = [text for each in texts.values() for text in each]
            case _ if is_replayable:  # The work of a tool on the server, which reasoning may have led to.
                self.open("opaque", extra=item)

    def usage(self) -> Usage:
        return openai_common.usage(self.target, self.used, "input_tokens", "output_tokens")

    def billed(self, usage: Usage) -> Usage | None:
        return openai_common.billed(self.used, usage)
