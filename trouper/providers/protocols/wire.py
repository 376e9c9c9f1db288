"""What each protocol's module provides."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

from pydantic import BaseModel

from trouper.providers.messages import Request
from trouper.providers.options import Effort

if TYPE_CHECKING:
    from trouper.providers.protocols.reader import BaseReader

Json: TypeAlias = dict[str, Any]


class Dialect(BaseModel, frozen=True, extra="forbid"):
    """How one provider differs from others that speak OpenAI's protocols. The defaults suit an unknown server."""

    cap_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    output: Literal["schema", "schema-without-tools", "json", "none"] | None = None
    """What it can hold an answer to."""
    schema_models: re.Pattern[str] | None = None
    """If given, other models are held only to JSON."""
    effort_field: Literal["reasoning_effort", "reasoning", "thinking", "enable_thinking"] = "reasoning_effort"
    efforts: tuple[Effort, ...] = ()
    """The levels that it knows, if not all."""
    pdf_part: Literal["file", "document_url", "none"] = "file"
    cache_models: re.Pattern[str] | None = None
    """The models whose prompts are cached only if marked."""
    stream_options: bool = True
    call_ids: re.Pattern[str] | None = None
    """The ids that it takes. Others are replaced by nine letters and digits."""
    alternates: bool = False
    """No role may speak twice in a row, nor the user straight after a tool."""
    missing_reasoning: str | None = None
    """The `reasoning_content` for calls that came without any, if it insists on some."""
    returns_reasoning: bool = False
    """It wants `reasoning` back in a tool loop."""
    reports_cost: bool = False


class Target(NamedTuple):
    model: str
    stream: bool
    dialect: Dialect
    host: str
    tag: str
    """The key of this model's data in a message's `echo`. What is under any other key is not for it."""


class Wire(Protocol):
    def write(self, target: Target, request: Request) -> tuple[str, Json]:
        """The path below the base URL, encoded and with any query, and the body but for `extra_body`."""

    def headers(self, body: Json) -> dict[str, str]:
        """Those that the protocol requires with this body."""

    def enforces_output(self, target: Target, request: Request) -> bool:
        """Whether the provider can hold this reply to `request.output`. If not, the instructions ask for it."""

    @property
    def Reader(self) -> Callable[[Target, Callable[[str], None] | None], "BaseReader"]: ...


def no_headers(body: Json) -> dict[str, str]:
    return {}


def given(**fields: object) -> Json:
    """The fields that say something. Zero and False do."""
    return {name: value for name, value in fields.items() if value or isinstance(value, int | float)}


def wants_cache(request: Request, by_default: bool = True) -> bool:
    """Writing to a cache costs extra, so a prompt that is unlikely to come again is not marked unasked."""
    if request.options.cache is not None:
        return request.options.cache
    return by_default and (bool(request.tools) or len(request.messages) > 1)
