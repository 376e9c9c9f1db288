"""Checking values against JSON Schemas that come as data, with no type behind them."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, ValidationError

from trouper.errors import UsageError
from trouper.values import typed

_FORMATS = {"date": date, "date-time": datetime, "time": time, "duration": timedelta, "uuid": UUID, "uri": AnyUrl}


def checker(schema: dict[str, Any], what: str) -> Callable[[object], str | None]:
    """A function that says what is wrong with a value, if anything. Formats are read as pydantic reads them."""
    import jsonschema  # Slow to import, and seldom needed.
    import referencing

    validators: Any = jsonschema.validators
    kind = validators.validator_for(schema)
    try:
        kind.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        raise UsageError(f"The schema of {what} is not valid: {error.message}") from None
    kind = validators.extend(kind, {"pattern": partial(_pattern, kind.VALIDATORS["pattern"])})
    formats = jsonschema.FormatChecker(())
    for name, annotation in _FORMATS.items():
        formats.checks(name, ValidationError)(partial(_fits, annotation))
    validator = kind(schema, registry=referencing.Registry(), format_checker=formats)  # This registry fetches nothing.

    def check(value: Any) -> str | None:
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))
        return f"{error.json_path}: {error.message}" if error else None

    return check


def _pattern(check: Callable[..., Iterator[Any]], *arguments: object) -> Iterator[Any]:
    with suppress(re.error):  # Pydantic's dialect has more than Python's.
        yield from check(*arguments)


def _fits(annotation: type, value: object) -> bool:
    return not isinstance(value, str) or typed(annotation, value) is not None
