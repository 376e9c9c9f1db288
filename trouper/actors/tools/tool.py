"""`@tool`: a function that a model may call, with the rules for calling it."""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cached_property, partial, update_wrapper
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

from cachetools import TTLCache
from pydantic import BaseModel, Field, ValidationError

from trouper.actors.tools.isolate import UNGUARDED
from trouper.actors.tools.signature import Signature, described
from trouper.errors import UsageError, explain
from trouper.providers.messages import ToolSchema

P = ParamSpec("P")
R = TypeVar("R")
OnCrash = Literal["report", "retry", "ask"]
_CACHED_RESULTS = 1024


class ToolSpec(ToolSchema, frozen=True):
    """All that an agent needs to know of a tool, wherever its code is."""

    on_crash: OnCrash = "report"
    approval: bool = False
    final: bool = False
    read_only: bool = False
    takes_context: bool = False


class Options(TypedDict, total=False):
    name: str
    description: str
    schema: dict[str, Any]
    idempotent: bool
    on_crash: OnCrash
    approval: bool
    final: bool
    read_only: bool
    timeout: float | None
    retries: int
    cache_ttl: float | None
    isolation: Literal["process"] | None


class _Rules(BaseModel, frozen=True, extra="forbid"):
    idempotent: bool = False
    on_crash: OnCrash | None = None
    approval: bool = False
    final: bool = False
    read_only: bool = False
    timeout: float | None = Field(default=None, gt=0)
    retries: int = Field(default=0, ge=0)
    cache_ttl: float | None = Field(default=None, gt=0)
    isolation: Literal["process"] | None = None


class Tool(Generic[P, R]):
    """Still callable as the function that it wraps."""

    def __init__(self, function: Callable[P, R], **options: Unpack[Options]) -> None:
        if not callable(function):
            raise UsageError(f"{function!r:.80} is not a tool. Pass a function, a Toolset or remote(NAME).")
        self._given = function
        if inner := _tool_within(function):  # A wrapper must not shed a rule such as `approval`.
            options = inner._options | options
        function = _bare(function)
        update_wrapper(self, function, updated=())
        self.function = function
        self.name = options.get("name") or _name_of(function)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._options: Options = options
        self.has_options = bool(options)
        rules = {key: value for key, value in options.items() if key not in ("name", "description", "schema")}
        try:
            self.rules = _Rules.model_validate(rules)
        except ValidationError as error:
            raise UsageError(f"The tool {self.name!r} has a bad option. {explain(error)}") from None
        ttl = self.rules.cache_ttl
        self.cache: TTLCache[str, Any] | None = TTLCache(_CACHED_RESULTS, ttl) if ttl else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        if instance is None or not inspect.isfunction(self.function):
            return self
        return Tool(self.function.__get__(instance, owner), **self._options)

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Another process imports it if it can. The function's own name leads to this, and not to the function."""
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(self.__module__)
        if getattr(getattr(module, "__spec__", None), "_initializing", False):  # Pickling would wait for the import.
            raise UsageError(UNGUARDED)
        if self.__module__ != "__main__" and getattr(module, name, None) is self:
            return name
        return partial(Tool, **self._options), (self._given,)

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.function, self.name, self._options.get("schema"))

    @cached_property
    def spec(self) -> ToolSpec:
        rules, signature = self.rules, self.signature
        try:
            return ToolSpec(
                name=self.name,
                description=self._options.get("description", signature.description),
                parameters=signature.schema,
                on_crash=rules.on_crash or ("retry" if rules.idempotent or rules.read_only else "report"),
                approval=rules.approval,
                final=rules.final,
                read_only=rules.read_only,
                takes_context=bool(signature.context_parameter),
            )
        except ValidationError:
            raise UsageError(
                f"{self.name!r} is not a name that models accept. "
                "Give one of up to 64 ASCII letters, digits, '_' or '-': tool(function, name=...)."
            ) from None


def _tool_within(function: object) -> Tool[..., Any] | None:
    while function is not None and not isinstance(function, Tool):
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)
    return function


def _bare(function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, partial):
        return partial(_bare(function.func), *function.args, **function.keywords)
    return function.function if isinstance(function, Tool) else function


def _name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(described(function), "__name__", "__call__")
    return type(function).__name__ if name == "__call__" else name


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[P, R] | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a tool of a function, a method or a callable object. A plain `def` runs in a thread.

    Args:
        name, description, schema: instead of the function's name, docstring and type hints.
        on_crash: what follows when a crash leaves a call in doubt. "report" tells the model that the
            outcome is unknown, "retry" calls again with the same idempotency key, "ask" asks a person.
        idempotent: short for `on_crash="retry"`.
        approval: a person must approve each call.
        read_only: it changes nothing, so permission policies may let it be, and it is safe to repeat.
        final: a successful call ends the run, with its result as the output.
        timeout: seconds for each attempt.
        retries: further attempts after an exception; after a timeout, only if the tool is idempotent.
        cache_ttl: seconds for which a worker reuses a result for the same arguments, user and context.
        isolation: "process" runs it in a subprocess, which a timeout or a cancel kills. A crash spares the worker.
    """
    return (lambda function: Tool(function, **options)) if function is None else Tool(function, **options)


def listed(tools: Iterable[R], owner: str) -> tuple[R, ...]:
    if isinstance(tools, str) or not isinstance(tools, Iterable):
        raise UsageError(f"{owner} takes a list of tools, not {tools!r:.60}.")
    return tuple(tools)


def by_name(functions: Iterable[Callable[..., Any]], owner: str) -> dict[str, Tool[..., Any]]:
    tools: dict[str, Tool[..., Any]] = {}
    for function in listed(functions, owner):
        made = function if isinstance(function, Tool) else Tool(function)
        if tools.setdefault(made.spec.name, made) is not made:
            raise UsageError(f"{owner} has two tools named {made.name!r}. Rename one: tool(function, name=...).")
    return tools
