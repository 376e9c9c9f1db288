"""A tool with which a model looks up what it is no longer shown."""

import re

from pydantic_core import to_json

from trouper.actors.tools.context import Context
from trouper.actors.tools.tool import tool
from trouper.providers.messages import Message, ToolMessage, UserMessage

_PAGE, _HITS, _AROUND = 3000, 8, 150


def retold(message: Message) -> str:
    """A message as text, which any model takes in any place."""
    if isinstance(message, ToolMessage):
        return f"Result of {message.name}: {message.text}"
    if isinstance(message, UserMessage):
        files = "".join(f"\n[Attached: {each.name or each.url or each.media_type}]" for each in message.attachments)
        return f"{'Note' if message.is_feedback else 'User'}: {message.text}{files}"
    calls = [f"Called {each.name} with {to_json(each.arguments).decode()}" for each in message.tool_calls]
    return "\n".join([*[f"Assistant: {message.text}"] * bool(message.text), *calls])


@tool(read_only=True)
async def recall(ctx: Context, query: str = "", message: int | None = None, offset: int = 0) -> str:
    """Search or read this session's full record, which has the messages and results that were cut.

    Args:
        query: Words that a message must all contain. The latest matches come first.
        message: The number of a message to read, in place of a search.
        offset: How many characters of that message, or how many matches, to skip.
    """
    messages, offset = await ctx.history(), max(offset, 0)
    if message is None:
        return _search(messages, query, offset)
    if not 1 <= message <= len(messages):
        raise ValueError(f"The messages are numbered from 1 to {len(messages)}.")
    text, end = retold(messages[message - 1]), offset + _PAGE
    return text[offset:end] + (f"\n[It has {len(text)} characters. Go on with offset={end}.]" * (end < len(text)))


def _search(messages: list[Message], query: str, skipped: int) -> str:
    words = [re.compile(re.escape(each), re.IGNORECASE) for each in query.split()] or [re.compile("")]
    hits: list[str] = []
    for number, message in reversed([*enumerate(messages, 1)]):
        text = retold(message)
        if _is_lookup(message) or not ((found := words[0].search(text)) and all(each.search(text) for each in words)):
            continue
        start = max(found.start() - _AROUND, 0)
        hits.append(f"[message={number} offset={start}] {text[start : start + 2 * _AROUND]}")
    end = skipped + _HITS
    more = [f"[{len(hits)} messages match. Go on with offset={end}.]"] * (end < len(hits))
    return "\n\n".join([*hits[skipped:end], *more]) or "Nothing matches."


def _is_lookup(message: Message) -> bool:
    """Or each search would find itself, and the ones before it."""
    if isinstance(message, ToolMessage):
        return message.name == recall.name
    return not isinstance(message, UserMessage) and {each.name for each in message.tool_calls} == {recall.name}
