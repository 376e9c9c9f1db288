"""From a function's signature to a JSON Schema, and from the model's arguments back to a call."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any, ForwardRef, get_args, get_origin

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import evaluate_forward_ref

from trouper import schemas
from trouper.actors.tools.context import Context, Types
from trouper.errors import UsageError, explain
from trouper.values import typed

_Parameter = inspect.Parameter


class BadArguments(Exception):
    """The model can put this right."""


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., Any], name: str, schema: dict[str, Any] | None) -> None:
        parameters = [_resolved(each, function, name) for each in inspect.signature(function).parameters.values()]
        doc = docstring_parser.parse(inspect.getdoc(described(function)) or "")
        self.description = "\n\n".join(filter(None, (doc.short_description, doc.long_description)))
        self._positional = [each.name for each in parameters if each.kind is _Parameter.POSITIONAL_ONLY]

        wanted = next((each for each in parameters if _context_in(each.annotation)), None)
        self.context_parameter = wanted and wanted.name
        self.types = Types(*get_args(_context_in(wanted.annotation))[::2]) if wanted else Types()

        # What a partial has bound is the programmer's choice, and not the model's to change.
        self._bound = function.keywords if isinstance(function, functools.partial) else {}
        parameters = [each for each in parameters if each is not wanted and each.name not in self._bound]
        self._parse, self.schema = _given(name, schema) if schema is not None else _derived(name, parameters)
        if schema is None:
            for each in doc.params:
                if each.description and each.arg_name in self.schema["properties"]:
                    self.schema["properties"][each.arg_name].setdefault("description", each.description)

    def bind(self, arguments: dict[str, Any] | str, context: object) -> tuple[list[Any], dict[str, Any]]:
        if isinstance(arguments, str):
            raise BadArguments(f"they must be a JSON object, not {arguments[:500]!r}")
        if taken := arguments.keys() & self._bound:
            raise BadArguments(f"{min(taken)}: Extra inputs are not permitted")
        values = self._parse(arguments)
        if self.context_parameter:
            values[self.context_parameter] = context
        return [values.pop(name) for name in self._positional], values


def described(function: Any) -> Any:
    """The object that has the name and the docstring."""
    if isinstance(function, functools.partial):
        return described(function.func)
    if inspect.isroutine(function) or inspect.isclass(function) or type(function).__doc__:
        return function
    return function.__call__


def _resolved(parameter: _Parameter, function: Any, name: str) -> _Parameter:
    """Hints are read one by one, since the result's and the context's may exist only for a type checker."""
    if not isinstance(hint := parameter.annotation, str):
        return parameter
    home = inspect.unwrap(described(function))
    names = getattr(home, "__globals__", None) or vars(sys.modules[home.__module__])
    try:
        return parameter.replace(annotation=evaluate_forward_ref(ForwardRef(hint), globals=names))
    except NameError as error:
        if hint.startswith("Context["):
            return parameter.replace(annotation=Context)
        raise UsageError(
            f"Cannot read the type of `{parameter.name}` in the tool {name!r}: {error}. "
            "Define or import it at the top level of the module, outside `if TYPE_CHECKING`."
        ) from None


def _context_in(annotation: Any) -> Any:
    options = (annotation, *get_args(annotation))
    return next((each for each in options if Context in (each, get_origin(each))), None)


Parser = Callable[[dict[str, Any]], dict[str, Any]]


def _derived(name: str, parameters: list[_Parameter]) -> tuple[Parser, dict[str, Any]]:
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters)
    # Aliases let a parameter have any name, including those that pydantic keeps for itself.
    fields: dict[str, Any] = {
        f"argument_{number}": (
            Annotated[Any if each.annotation is each.empty else each.annotation, Field(alias=each.name)],
            ... if each.default is each.empty else each.default,
        )
        for number, each in enumerate(named)
    }
    try:
        model = create_model(name, __config__=ConfigDict(extra="allow" if takes_more else "forbid"), **fields)
        schema = model.model_json_schema(schema_generator=_Untitled)
    except PydanticUserError as error:
        raise UsageError(
            f"The tool {name!r} has a parameter that JSON cannot express: {error.message.splitlines()[0][:160]} "
            "Take such objects from `ctx.deps` instead."
        ) from None
    del schema["title"]

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            valid = typed(model, arguments)
        except ValidationError as error:
            raise BadArguments(explain(error)) from None
        values = {each.name: value for each, value in zip(named, vars(valid).values(), strict=True)}
        return values | (valid.model_extra or {})

    return parse, schema


def _given(name: str, schema: dict[str, Any]) -> tuple[Parser, dict[str, Any]]:
    check = schemas.checker(schema, f"the tool {name!r}")

    def parse(arguments: dict[str, Any]) -> dict[str, Any]:
        if problem := check(arguments):
            raise BadArguments(problem)
        values: dict[str, Any] = typed(Any, arguments)  # A copy, which the tool is free to change.
        return values

    return parse, schema
