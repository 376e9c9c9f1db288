"""Values are made plain where they enter, so that nothing later can fail to store them."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from pydantic import BaseModel, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from trouper.errors import TooLarge, UsageError

MAX_PAYLOAD = 64 * 2**20


def check_size(size: int, what: str) -> None:
    if size > MAX_PAYLOAD:
        raise TooLarge(
            f"{what} is {size:,} bytes, over the limit of {MAX_PAYLOAD // 2**20} MiB. "
            "Keep it in a file or a database and pass a reference to it."
        )


def plain(value: object, what: str) -> Any:
    """A copy of `value` made of JSON's types, within the size limit."""
    if isinstance(value, str):
        encoded = value.encode(errors="replace")
        check_size(len(encoded), what)
        return encoded.decode()
    try:
        encoded = to_json(value)
        check_size(len(encoded), what)
        return from_json(encoded)
    except TooLarge:
        raise
    except (PydanticSerializationError, ValueError) as error:
        raise UsageError(f"{what} cannot be stored as JSON: {error}") from None


def check_no_secret(value: object, what: str) -> None:
    """Stored, a secret would either leak or come back as asterisks."""
    if isinstance(value, SecretStr | SecretBytes):
        raise UsageError(f"{what} holds a secret, and would be stored. Give secrets to tools through `deps`.")
    if isinstance(value, BaseModel) or is_dataclass(value):
        value = getattr(value, "__dict__", {})
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            check_no_secret(each, what)


def storable(value: object, what: str) -> Any:
    """`plain`, for what must also hold no secret."""
    stored = plain(value, what)
    check_no_secret(value, what)
    return stored


def accepts(function: Any, count: int) -> bool:
    """Whether `function` can be called with that many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


adapter: Callable[[Any], TypeAdapter[Any]] = lru_cache(maxsize=1024)(TypeAdapter)


def typed(annotation: Any, value: object) -> Any:
    """The inverse of `plain`. It shares nothing with `value`. Raises pydantic's `ValidationError`."""
    return adapter(annotation).validate_json(to_json(value))


def typed_or_parsed(annotation: Any, value: object) -> Any:
    """`typed`, for what may have come from a command line, as JSON in text."""
    try:
        return typed(annotation, value)
    except ValidationError:
        if not isinstance(value, str):
            raise
        return adapter(annotation).validate_json(value)


def dumped(annotation: Any, value: object) -> Any:
    """In the form that `typed` reads back. Secrets are still objects in it, for `storable` to refuse."""
    return adapter(annotation).dump_python(value, by_alias=True, round_trip=True, warnings=False)


def completed(annotation: Any, value: object, what: str) -> Any:
    """Plain again, with its type's defaults filled in, since a factory gives another each time."""
    return storable(dumped(annotation, typed_or_parsed(annotation, value)), what)


def digest(text: str) -> str:
    """A stable name for `text`: 24 hex digits."""
    return blake2b(text.encode(), digest_size=12).hexdigest()


def dollars(amount: float) -> str:
    """With the fractions of a cent that a single call may cost."""
    whole, _, fraction = f"{amount:,.{2 if amount >= 1 else 6}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"
