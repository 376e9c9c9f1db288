"""Messages that come from outside: read as people write them, and checked to make a valid history."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from trouper.errors import UsageError, explain
from trouper.providers.messages import AssistantMessage, Message, ToolMessage, UserMessage
from trouper.values import adapter, digest

_TYPES = {"user": UserMessage, "assistant": AssistantMessage, "tool": ToolMessage}


def role_of(written: object) -> str:
    return str(written.get("role", "")).strip().lower() if isinstance(written, Mapping) else ""


def text_of(written: Mapping[str, Any], number: int) -> str:
    content = written.get("text", written.get("content"))
    parts = content if isinstance(content, list) else [content] if content is not None else []
    texts = [each.get("text") if isinstance(each, Mapping) else each for each in parts]
    if not all(isinstance(each, str) for each in texts):
        raise UsageError(f"Message {number} has content that is not text. Put it in quotes, or leave it out.")
    return "\n".join(map(str, texts))


def message_in(written: object, number: int) -> Message:
    """From text, from JSON as `export` gives it, or from JSON as Chat Completions has it."""
    if isinstance(written, str):
        return UserMessage(written)
    if not isinstance(written, Mapping) or (role := role_of(written)) not in _TYPES:
        raise UsageError(f"Message {number} needs a `role` of user, assistant or tool: {written!r:.80}.")
    fields = {"name": "", "call_id": written.get("tool_call_id")} | {k: v for k, v in written.items() if v is not None}
    fields |= {"role": role, "text": text_of(written, number)}
    if isinstance(calls := fields.get("tool_calls"), list):
        fields["tool_calls"] = list(map(_call_in, calls))
    try:
        message: Message = adapter(_TYPES[role]).validate_python(fields)
    except ValidationError as error:
        raise UsageError(f"Message {number} is not valid. {explain(error)}") from None
    return message


def _call_in(written: Any) -> Any:
    if not (isinstance(written, dict) and isinstance(written.get("function"), dict)):
        return written
    call = written | written["function"]
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(arguments := from_json(call["arguments"]), dict):
            call["arguments"] = arguments
    return call


def checked(numbered: Iterable[tuple[int, Message]], salt: str, *, is_first: bool) -> list[Message]:
    """Raises `UsageError` unless they may follow a valid history. Calls get ids that are theirs alone."""
    messages: list[Message] = []
    open_calls: dict[str, str] = {}
    own = salt
    for number, message in numbered:
        if is_first and not messages and not isinstance(message, UserMessage):
            raise UsageError(f"A conversation begins with the user, and message {number} is not the user's.")
        if isinstance(message, ToolMessage):
            if message.call_id not in open_calls:
                raise UsageError(f"Message {number} answers {message.call_id!r:.60}, which is not an open call.")
            messages.append(renamed(replace(message, name=open_calls.pop(message.call_id)), own))
            continue
        _check_answered(open_calls, f" before message {number}")
        calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
        if not (message.text.strip() or calls or getattr(message, "attachments", ())):
            raise UsageError(f"Message {number} is empty. Give it `content` or `text`.")
        open_calls, own = {each.id: each.name for each in calls}, f"{salt} {number}"
        if len(open_calls) < len(calls):
            raise UsageError(f"Message {number} has two calls with one id.")
        messages.append(renamed(message, own))
    _check_answered(open_calls, "")
    return messages


def _check_answered(open_calls: Mapping[str, str], where: str) -> None:
    if open_calls:
        raise UsageError(f"The call {min(open_calls)!r:.60} has no result{where}. Add a message with the role tool.")


def renamed(message: Message, salt: str) -> Message:
    """A call's id is its idempotency key too, so no two sessions may share one."""
    if isinstance(message, ToolMessage):
        return replace(message, call_id=_call_id(message.call_id, salt))
    if isinstance(message, AssistantMessage) and message.tool_calls:
        calls = [each.model_copy(update={"id": _call_id(each.id, salt)}) for each in message.tool_calls]
        return replace(message, tool_calls=calls)
    return message


def _call_id(old: str, salt: str) -> str:
    return f"call_{digest(f'{salt} {old}')}"


def settled(messages: Sequence[Message]) -> Sequence[Message]:
    """Without a last reply whose calls are still open."""
    return messages[:-1] if messages and getattr(messages[-1], "tool_calls", ()) else messages
