"""The functions that steps call, and their arguments."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, get_type_hints

from pydantic import PydanticUserError

from trouper.actors.tools.signature import described
from trouper.actors.tools.tool import Tool
from trouper.errors import UsageError
from trouper.values import adapter, digest, plain


class Callee(NamedTuple):
    tool: Tool[..., Any]
    returns: Any
    is_plain: bool
    """It is no `@tool` and takes no `Context`, so it is simply called."""


def callee_of(function: Callable[..., Any]) -> Callee:
    if not callable(function):
        raise UsageError(
            f"A step is a function and then its arguments, as in ctx.step(f, 1), not {function!r:.60}. "
            "An agent or a workflow is started by `ctx.run`."
        )
    return _callee_of(function)


@lru_cache(maxsize=1024)
def _callee_of(function: Callable[..., Any]) -> Callee:
    tool = function if isinstance(function, Tool) else Tool(function)
    is_plain, returns = not tool.has_options, Any
    if (name := re.sub(r"[^\w-]", "", tool.name, flags=re.ASCII)[:64] or "step") != tool.name:  # Such as <lambda>.
        tool = Tool(function, name=name)
    with suppress(ValueError, UsageError):  # It need not have a signature that JSON can express, or any.
        is_plain = is_plain and not tool.signature.context_parameter
    with suppress(NameError, TypeError, PydanticUserError):
        adapter(hint := get_type_hints(described(tool.function)).get("return", Any))
        returns = hint
    return Callee(tool, returns, is_plain)


def by_name(tool: Tool[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [*tool.spec.parameters.get("properties", ())]
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        raise UsageError(f"{tool.name} is given too many arguments. It takes: {', '.join(names) or 'none'}.")
    return dict(zip(names, args, strict=False)) | kwargs


def digest_of(value: object) -> str:
    return "" if value is None else digest(_spelt(adapter(Any).dump_python(value, warnings=False)))


def _spelt(value: object) -> str:
    """The same in every process, though the order of a set is not."""
    if isinstance(value, dict):
        value = {(_spelt(key), _spelt(each)) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return f"{{{digest(','.join(sorted(map(_spelt, value))))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelt, value))}]"
    return repr(value if isinstance(value, bytes) else plain(value, "An argument"))
