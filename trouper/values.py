"""Values are made plain where they enter, so that nothing later can fail to store them."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from pydantic import TypeAdapter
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


adapter: Callable[[Any], TypeAdapter[Any]] = lru_cache(maxsize=1024)(TypeAdapter)


def typed(annotation: Any, value: object) -> Any:
    """The inverse of `plain`. It shares nothing with `value`. Raises pydantic's `ValidationError`."""
    return adapter(annotation).validate_json(to_json(value))


def digest(text: str) -> str:
    """A stable name for `text`: 24 hex digits."""
    return blake2b(text.encode(), digest_size=12).hexdigest()
