"""What each protocol's module provides."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from pydantic import BaseModel

from trouper.providers.messages import Reply, Request

Json: TypeAlias = dict[str, Any]


class Dialect(BaseModel, frozen=True, extra="forbid"):
    """How one provider differs from others that speak its protocol."""

    cap_field: Literal["max_tokens", "max_completion_tokens"] | None = None


class Target(NamedTuple):
    model: str
    stream: bool
    dialect: Dialect
    host: str
    tag: str
    """The key of this model's data in a message's `echo`. What is under any other key is not for it."""


class Reader(Protocol):
    """Builds a reply from the events of a stream, or from one whole response."""

    is_done: bool

    def feed(self, data: str | bytes) -> None: ...

    def reply(self) -> Reply: ...


class Wire(Protocol):
    def write(self, target: Target, request: Request) -> tuple[str, Json]:
        """The path below the base URL, encoded and with any query, and the body but for `extra_body`."""

    def enforces_output(self, target: Target, request: Request) -> bool:
        """Whether the provider can hold this reply to `request.output`. If not, the instructions ask for it."""

    @property
    def Reader(self) -> Callable[[Target, Callable[[str], None] | None], Reader]: ...
