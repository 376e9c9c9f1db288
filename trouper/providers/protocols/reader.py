"""The building of a reply, which is the same in every protocol once its events are understood."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from pydantic_core import from_json, to_json

from trouper.providers.failures import Failed
from trouper.providers.messages import Finish, Reply, ToolCall, Usage
from trouper.providers.protocols.wire import Json, Target

Kind: TypeAlias = Literal["text", "thinking", "call", "opaque"]


@dataclass(slots=True)
class Block:
    kind: Kind
    extra: Json
    """What the provider wants back with it, and the message will not hold."""
    pieces: list[str] = field(default_factory=list)
    id: str = ""
    name: str = ""
    came_parsed: bool = False

    def add_arguments(self, arguments: object) -> None:
        if arguments is not None and arguments != "":
            self.came_parsed = not isinstance(arguments, str)
            self.pieces.append(arguments if isinstance(arguments, str) else to_json(arguments).decode())


class BaseReader(ABC):
    """Takes the events of a stream, or one whole response. Raises `Failed` for an error that either holds."""

    FINISHES: ClassVar[dict[str | None, Finish]]

    def __init__(self, target: Target, on_text: Callable[[str], None] | None) -> None:
        self.target = target
        self.is_done = False  # Nothing more will come.
        self.finish: str | None = None
        self.used: Json = {}
        self.told: list[str] = []
        self.blocks: list[Block] = []
        self.by_key: dict[Hashable, Block] = {}
        self._on_text = on_text

    @abstractmethod
    def read_event(self, name: str, event: Json) -> None: ...

    @abstractmethod
    def read_body(self, body: Json) -> None: ...

    @abstractmethod
    def usage(self) -> Usage: ...

    def billed(self, usage: Usage) -> Usage | None:
        return None

    def is_complete(self) -> bool:
        return self.is_done

    def end_of_stream(self) -> None:  # noqa: B027
        """The server has sent `[DONE]`, which proves nothing where a protocol has a last event of its own."""

    def feed(self, name: str, data: str) -> None:
        if data == "[DONE]":
            self.end_of_stream()
        elif name == "error":
            raise Failed(parse_object(data))
        elif name != "ping":
            event = from_json(data)
            if event.get("error"):
                raise Failed(event)
            self.read_event(name, event)

    def read_whole(self, body: Any) -> None:
        for each in body if isinstance(body, list) else [body]:  # Google wraps some answers in a list.
            if each.get("error"):
                raise Failed(each)
            self.read_body(each)
            self.is_done = True

    def open(self, kind: Kind, key: Hashable = None, extra: Json | None = None) -> Block:
        block = self.by_key[key] = Block(kind, extra or {})
        self.blocks.append(block)
        return block

    def open_call(self, key: Hashable, id: str | None, name: str | None, arguments: object = None) -> Block:
        block = self.open("call", key)
        block.id, block.name = id or "", name or ""
        block.add_arguments(arguments)
        return block

    def add(self, kind: Kind, key: Hashable, text: str | None) -> Block:
        """To the block under `key`, which is opened if need be."""
        block = self.by_key.get(key)
        if block is None or block.kind != kind:
            block = self.open(kind, key)
        if text:
            block.pieces.append(text)
            if kind == "text":
                self.tell(text)
        return block

    def tell(self, text: str) -> None:
        """The reply's text is what was told, so the two cannot differ."""
        if not isinstance(text, str):
            raise TypeError("its text is not a string")
        self.told.append(text)
        if self._on_text:
            self._on_text(text)

    def echo(self, calls: list[ToolCall], thinking: str) -> object:
        """The blocks in order, with lengths in place of text. `history.parts` puts them together again."""
        if not any(block.extra for block in self.blocks):
            return None
        return [
            [block.kind, sum(map(len, block.pieces)) if block.kind in ("text", "thinking") else 0, block.extra]
            for block in self.blocks
        ]

    def reply(self) -> Reply:
        if not self.is_complete():
            raise Failed(f"The reply ended early ({self.finish or 'no reason given'})")
        finish = self.FINISHES.get(self.finish, "other")
        is_cut, is_filtered = finish == "length", finish == "content_filter"
        calls = [self._call(block, is_cut) for block in self.blocks if block.kind == "call" and not is_filtered]
        thinking = "".join([piece for block in self.blocks if block.kind == "thinking" for piece in block.pieces])
        finish = "tool_calls" if calls and not is_cut else finish
        usage, echo = self.usage(), None if is_filtered else self.echo(calls, thinking)
        tagged = {self.target.tag: echo} if echo else None
        return Reply("".join(self.told), calls, thinking, usage, finish, tagged, self.billed(usage))

    def _call(self, block: Block, is_cut: bool) -> ToolCall:
        # A call that the cap cut short must not run on its defaults, even if the provider has closed its braces.
        text = "".join(block.pieces).strip()
        text = "{}" if text in ("", "null") and not is_cut else text
        arguments = text if is_cut and block.came_parsed and block is self.blocks[-1] else parse_object(text)
        return ToolCall(id=block.id or f"call_{secrets.token_hex(12)}", name=block.name, arguments=arguments)


def parse_object(text: str) -> Json | str:
    try:
        parsed = from_json(text, allow_inf_nan=False)
    except ValueError:
        return text
    return parsed if isinstance(parsed, dict) else text


def counted(**counts: float | None) -> Usage:
    """Of one request. What was not reported is 0."""
    return Usage.model_validate({"requests": 1, **{name: count for name, count in counts.items() if count}})
