"""Typed answers: what the model is asked for, and what is made of its text."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError
from pydantic_core import PydanticSerializationError, from_json, to_json

from trouper import schemas
from trouper.errors import InvalidOutput, UsageError, explain
from trouper.providers.messages import Reply, UserMessage
from trouper.values import adapter, typed

REPAIRS = 2
_KEYWORDS = {"type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
_WRAPPER = "value"
_FENCED = re.compile(r"^```(?:json)?[ \t]*\r?\n(.*?)\n[ \t]*```", re.DOTALL | re.MULTILINE | re.IGNORECASE)


class Output:
    """A type that pydantic knows, or a JSON Schema."""

    def __init__(self, kind: Any) -> None:
        self._type = Any if isinstance(kind, dict) else kind
        self.schema: dict[str, Any] = kind if isinstance(kind, dict) else adapter(kind).json_schema()
        self._check = schemas.checker(kind, "the output") if isinstance(kind, dict) else None
        self.is_text = self.schema == {"type": "string"}
        self.is_plain = self.is_text and (kind is str or isinstance(kind, dict))
        self._is_wrapped = self.schema.get("type") != "object"
        self.wanted = None if self.is_text else _wrapped(self.schema) if self._is_wrapped else self.schema
        """For `Request.output`."""

    @staticmethod
    def of(kind: Any) -> "Output":
        try:
            if isinstance(kind, dict) and not kind.keys() & _KEYWORDS:
                raise TypeError("A dict is read as a JSON Schema, and this one names no type")
            return _of_schema(to_json(kind)) if isinstance(kind, dict) else _of_type(kind)
        except (PydanticUserError, PydanticSerializationError, TypeError, NameError, SyntaxError) as error:
            why = str(error).splitlines()[0].rstrip(".")
            raise UsageError(f"`output` must be a type that pydantic knows, not {kind!r:.80}. {why:.200}.") from None

    def typed(self, value: object) -> Any:
        """From JSON's types. Raises `InvalidOutput`."""
        try:
            if not (problem := self._check and self._check(value)):
                return typed(self._type, value)
        except Exception as error:  # noqa: BLE001 - Validators are the user's code.
            problem = explain(error)
        raise InvalidOutput(f"The answer does not fit the output type. {problem:.2000}")

    def read(self, reply: Reply) -> Any:
        """The answer in JSON's types, as the model gave it: to validate it twice might change it twice."""
        if self.is_text:
            if not self.is_plain:
                self.typed(reply.text)
            return reply.text
        if reply.finish in ("length", "content_filter"):
            why = "Raise `max_tokens`" if reply.finish == "length" else "The provider's filter stopped it"
            raise InvalidOutput(f"The answer was cut short. {why}.")
        try:
            value = _json_in(reply.text)
        except InvalidOutput:
            if (bare := reply.text.strip()) and not {*bare} & {*"{[`"}:  # An enum's value, say, without its quotes.
                with suppress(InvalidOutput):
                    self.typed(bare)
                    return bare
            raise
        if self._is_wrapped and isinstance(value, dict) and value.keys() == {_WRAPPER}:
            with suppress(InvalidOutput):
                self.typed(value[_WRAPPER])
                return value[_WRAPPER]
            with suppress(InvalidOutput):  # The type's own field may have that name.
                kept = adapter(self._type).dump_python(self.typed(value), by_alias=True)
                if isinstance(kept, dict) and _WRAPPER in kept:
                    return value
            value = value[_WRAPPER]
        self.typed(value)
        return value


_of_type = lru_cache(maxsize=256)(Output)


@lru_cache(maxsize=256)
def _of_schema(schema: bytes) -> Output:
    return Output(from_json(schema))


def _wrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers take only an object at the root."""
    inner = dict(schema)
    shared: dict[str, Any] = {key: inner.pop(key) for key in ("$defs", "definitions") if key in inner}
    return {"type": "object", "properties": {_WRAPPER: inner}, "required": [_WRAPPER], **shared}


def _json_in(text: str) -> Any:
    """A model that is only asked for JSON may think aloud first, or put it in a code block."""
    with suppress(ValueError):
        return from_json(text, allow_inf_nan=False)
    answer = text.partition("</think>")[2] or text
    fenced = _FENCED.search(answer)
    try:
        return from_json(fenced[1] if fenced else answer, allow_inf_nan=False)
    except ValueError as error:
        raise InvalidOutput(f"The answer is not JSON: {error}. It begins {answer.strip()[:60]!r}.") from None


def asking_for(schema: dict[str, Any]) -> str:
    return f"Give your final answer as JSON that fits this schema, with nothing else:\n{to_json(schema).decode()}"


def feedback(problem: str) -> UserMessage:
    return UserMessage(f"{problem}\nCorrect this, and answer again in the form that was asked for.", is_feedback=True)


def may_repair(reply: Reply, made: int, allowed: int) -> bool:
    return made < allowed and reply.finish not in ("length", "content_filter")
