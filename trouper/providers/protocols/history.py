"""A conversation, made fit to send, whichever models have had a part in it."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

from pydantic_core import to_json

from trouper.providers.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from trouper.providers.protocols.reader import Kind
from trouper.providers.protocols.wire import Json
from trouper.values import digest

T = TypeVar("T")
Turn: TypeAlias = tuple[str, list[T]]

BLANK = "(empty)"
"""Stands where a provider refuses to be sent nothing."""
BRIDGE = "OK."
"""Is said for the model where the user may not speak straight after a tool."""
PLAIN = re.compile(r"[A-Za-z0-9_-]{1,64}")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")


class Part(NamedTuple):
    kind: Kind
    text: str
    extra: Json
    call: ToolCall | None = None


def tidy(messages: Sequence[Message], ids: re.Pattern[str] = PLAIN) -> list[Message]:
    """Calls get names, arguments and ids that are safe, and their results follow at once and in order.

    An answer that says nothing is left out. The same history is always tidied alike, so prompt caches hold.
    """
    tidied: list[Message | None] = []
    seen: set[str] = set()
    waiting: dict[str, list[tuple[int, ToolCall]]] = {}
    for message in messages:
        if isinstance(message, ToolMessage) and (places := waiting.get(message.call_id)):
            place, call = places.pop(0)
            is_same = message.call_id == call.id and message.name == call.name
            tidied[place] = message if is_same else replace(message, call_id=call.id, name=call.name)
        elif not isinstance(message, AssistantMessage):
            tidied.append(message)
        elif message.tool_calls:
            place, calls, waiting, is_changed = len(tidied), [], {}, False
            tidied.append(message)
            for call in message.tool_calls:
                calls.append(safe := _safe(call, ids, seen))
                waiting.setdefault(call.id, []).append((len(tidied), safe))
                tidied.append(None)  # A place for its result.
                is_changed = is_changed or safe is not call
            if is_changed:
                tidied[place] = replace(message, tool_calls=calls)
        elif has_text(message.text):
            tidied.append(message)
    return [each for each in tidied if each is not None]


def _safe(call: ToolCall, ids: re.Pattern[str], seen: set[str]) -> ToolCall:
    id = call.id
    if id in seen or not ids.fullmatch(id):
        id = digest(f"{id} {len(seen)}")[:9]
    seen.add(id)
    if id is call.id and isinstance(call.arguments, dict) and PLAIN.fullmatch(call.name):
        return call
    # Servers refuse a history that holds a broken name or arguments. The call's result quotes them instead.
    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    return ToolCall(id=id, name=_UNSAFE.sub("_", call.name)[:64] or "_", arguments=arguments)


def has_text(text: str) -> bool:
    return bool(text) and not text.isspace()


def led_by_user(messages: list[Message]) -> list[Message]:
    return messages if messages and messages[0].role == "user" else [UserMessage(BLANK), *messages]


def without_tools(messages: Sequence[Message]) -> Iterator[Message]:
    """Calls and results retold as text, for providers that refuse them in a request that offers no tools."""
    for message in messages:
        if isinstance(message, ToolMessage):
            yield UserMessage(f"[{message.name} {'failed' if message.is_error else 'returned'}: {message.text}]")
        elif isinstance(message, AssistantMessage) and message.tool_calls:
            calls = [f"[Called {call.name} with {arguments_of(call)}]" for call in message.tool_calls]
            yield AssistantMessage("\n".join([message.text, *calls]).lstrip())
        else:
            yield message


def arguments_of(call: ToolCall) -> str:
    return to_json(call.arguments).decode()


def parts(message: AssistantMessage, tag: str) -> list[Part]:
    """As the model wrote them, if it is the one under `tag` and nobody has edited them. Else only text and calls."""
    layout = (message.echo or {}).get(tag) or ()
    whole, used = {"text": message.text, "thinking": message.thinking}, {"text": 0, "thinking": 0}
    calls, found = deque(message.tool_calls), []
    if layout and len(calls) == sum(kind == "call" for kind, _, _ in layout):
        for kind, size, extra in layout:
            if kind in whole:
                found.append(Part(kind, whole[kind][used[kind] : used[kind] + size], extra))
                used[kind] += size
            else:
                found.append(Part(kind, "", extra, calls.popleft() if kind == "call" else None))
        if all(used[kind] == len(whole[kind]) for kind in whole):
            return found
    return [Part("text", message.text, {}), *(Part("call", "", {}, call) for call in message.tool_calls)]


def solid_parts(message: AssistantMessage, tag: str) -> list[Part]:
    """Without blank text, and without reasoning that led to nothing. Most providers refuse both."""
    solid = [part for part in parts(message, tag) if part.kind != "text" or has_text(part.text)]
    while solid and solid[-1].kind == "thinking":
        solid.pop()
    return solid


def merge(turns: Iterable[Turn[T]]) -> list[Turn[T]]:
    """What one role says in a row becomes one turn."""
    merged: list[Turn[T]] = []
    for role, content in turns:
        if not merged or merged[-1][0] != role:
            merged.append((role, []))
        merged[-1][1].extend(content)
    return merged


def bridge(turns: list[Turn[T]], filler: T, is_needed: Callable[[list[T]], bool] = bool) -> Iterator[Turn[T]]:
    """With a word from the model between a tool's turn and the user's."""
    for at, (role, content) in enumerate(turns):
        if role == "user" and at and turns[at - 1][0] == "tool" and is_needed(content):
            yield "assistant", [filler]
        yield role, content
