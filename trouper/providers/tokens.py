"""Estimates of a prompt's size. They need no tokenizer, since several providers publish none."""

import math
import re
import string
from base64 import b64decode

from pydantic_core import to_json

from trouper.providers.messages import AssistantMessage, Attachment, Message, Request, UserMessage

_PROSE = (string.ascii_lowercase + " ").encode()
_PAGE = re.compile(rb"/Type\s*/Page\b")
_MESSAGE_TOKENS, _IMAGE_TOKENS, _PAGE_TOKENS = 6, 1600, 2500
_PAGE_BYTES, _AUDIO_BYTES = 10_000, 100  # Of a compressed page, and of one token of compressed speech.


def in_text(text: str) -> int:
    """Words are cheap. Capitals, digits and signs are dear, and other scripts lie between."""
    ascii = text.encode("ascii", errors="ignore")
    signs, foreign = len(ascii.translate(None, _PROSE)), len(text.encode(errors="replace")) - len(text)
    return math.ceil((len(ascii) - signs) / 4.6 + signs * 0.8 + foreign * 0.55)


def in_request(request: Request) -> int:
    schemas = [*request.tools, *filter(None, [request.output])]
    framing = in_text(request.instructions) + (in_text(to_json(schemas).decode()) if schemas else 0)
    return framing + sum(map(in_message, request.messages))


def in_message(message: Message) -> int:
    tokens = _MESSAGE_TOKENS + in_text(message.text)
    if isinstance(message, UserMessage):
        return tokens + sum(map(_in_attachment, message.attachments))
    if isinstance(message, AssistantMessage) and message.tool_calls:
        return tokens + in_text(to_json(message.tool_calls).decode() + message.thinking)
    return tokens


def _in_attachment(attachment: Attachment) -> int:
    kind = attachment.media_type
    if kind.startswith("image/") and kind != "image/svg+xml":
        return _IMAGE_TOKENS
    if kind.startswith("audio/"):
        return attachment.size // _AUDIO_BYTES
    data = b64decode(attachment.data or "")
    if kind == "application/pdf":
        return _PAGE_TOKENS * (len(_PAGE.findall(data)) or 1 + len(data) // _PAGE_BYTES)
    return in_text(data.decode(errors="replace"))
