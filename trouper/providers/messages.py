"""A conversation, in a form that belongs to no provider."""

import mimetypes
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, model_validator

from trouper.errors import UsageError
from trouper.providers.options import Options
from trouper.values import check_size


class Attachment(BaseModel, frozen=True, extra="forbid"):
    """A file for the model to read: its bytes in base64, or an address from which the provider fetches it."""

    media_type: str
    name: str | None = None
    data: str | None = Field(default=None, repr=False, pattern=r"^[A-Za-z0-9+/]*={0,2}$")
    url: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if (self.data is None) == (self.url is None) or len(self.data or "") % 4:
            raise ValueError("give either `data`, in padded base64, or `url`")
        return self

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str, name: str | None = None) -> Self:
        check_size(len(data), "The attachment")
        return cls(media_type=media_type, name=name, data=b64encode(data).decode())

    @classmethod
    def load(cls, source: str | PathLike[str]) -> Self:
        """From a path, which is read now, or from the http(s) address of an image."""
        if isinstance(source, str) and urlsplit(source).scheme in ("http", "https"):
            return cls(media_type=mimetypes.guess_type(urlsplit(source).path)[0] or "image/*", url=source)
        path = Path(source)
        try:
            check_size(path.stat().st_size, f"The attachment {path}")
            return cls.from_bytes(path.read_bytes(), mimetypes.guess_type(path)[0] or "text/plain", path.name)
        except OSError as error:
            raise UsageError(f"Cannot attach {path}: {error.strerror}.") from None

    @property
    def size(self) -> int:
        return len(self.data.rstrip("=")) * 3 // 4 if self.data else 0


class Usage(BaseModel, frozen=True):
    requests: int = 0
    input_tokens: int = 0
    """The whole prompt, with what was read from the cache or written to it."""
    output_tokens: int = 0
    """With those of reasoning."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = Field(default_factory=lambda counts: None if any(counts.values()) else 0.0)
    """In US dollars, or None if any of it is unknown."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        counts = {name: count + getattr(other, name) for name, count in vars(self).items() if name != "cost"}
        return Usage(
            **counts, cost=None if self.cost is None or other.cost is None else round(self.cost + other.cost, 12)
        )


class ToolCall(BaseModel, frozen=True):
    id: str
    name: str
    arguments: dict[str, Any] | str
    """Text only when the model wrote something other than a JSON object."""


@dataclass(frozen=True, slots=True)
class UserMessage:
    text: str
    attachments: Sequence[Attachment] = ()
    is_feedback: bool = False
    """Trouper wrote it, to have an answer corrected."""
    role: Literal["user"] = "user"


@dataclass(frozen=True, slots=True)
class AssistantMessage:
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    thinking: str = ""
    echo: dict[str, Any] | None = None
    """Data that a model wants back untouched, under a key that names it."""
    interrupted: bool = False
    role: Literal["assistant"] = "assistant"


@dataclass(frozen=True, slots=True)
class ToolMessage:
    call_id: str
    name: str
    text: str
    is_error: bool = False
    role: Literal["tool"] = "tool"


Message: TypeAlias = UserMessage | AssistantMessage | ToolMessage
Finish: TypeAlias = Literal["stop", "tool_calls", "length", "content_filter", "other"]


class ToolSchema(BaseModel, frozen=True):
    name: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Request:
    messages: Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    instructions: str = ""
    options: Options = Options()  # noqa: RUF009
    output: dict[str, Any] | None = None
    """The JSON Schema that an answer must fit. Its root is an object."""
    replies: int = field(default=0, compare=False)
    """How often the model has replied since the user last spoke, shown in `messages` or not. It is not sent."""
    summarises: bool = False
    """It asks for a summary of the conversation, and is no step of it."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    thinking: str = ""
    usage: Usage = Usage(requests=1)  # noqa: RUF009
    finish: Finish = "stop"
    echo: dict[str, Any] | None = None
    billed: Usage | None = None
    """What the provider charges for, where that is not `usage`."""
    output: Any = None
    """From `complete`: the text, or a value of the type that was asked for."""

    @property
    def message(self) -> AssistantMessage:
        return AssistantMessage(self.text, self.tool_calls, self.thinking, self.echo)


def is_request(message: Message) -> bool:
    """A task, or a message that steers one."""
    return isinstance(message, UserMessage) and not message.is_feedback
