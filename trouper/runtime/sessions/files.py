"""A session as JSON. docs/sessions.md describes the format."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json, to_jsonable_python

from trouper.actors.agent import edits
from trouper.actors.agent.state import SessionState
from trouper.actors.kernel.behavior import Fact
from trouper.actors.tools.notebook import INSTRUCTIONS, Page
from trouper.bus.address import new_id
from trouper.errors import UsageError, explain
from trouper.runtime.sessions.messages import checked, message_in, role_of, settled, text_of
from trouper.values import check_size, digest, storable

FORMAT = 1
Source: TypeAlias = Mapping[str, Any] | Sequence[object] | str | PathLike[str]


class _File(BaseModel, extra="forbid", defer_build=True):
    format: int = FORMAT
    user: str | None = None
    pages: dict[str, Page] = Field(default_factory=dict)
    messages: list[Any]


def exported(state: SessionState) -> dict[str, Any]:
    user = {"user": state.claims.user} if state.claims.is_opened else {}
    return {"format": FORMAT, **user, "pages": state.pages, "messages": to_jsonable_python(settled(state.messages))}


def facts_in(source: Source, user: str | None) -> list[Fact]:
    if not isinstance(source, str | PathLike):
        return list(_facts_in(storable(source, "The session"), user))
    try:
        return list(_facts_in(_load(Path(source)), user))
    except UsageError as error:
        raise type(error)(f"{source}: {error}") from None


def _load(path: Path) -> object:
    try:
        check_size(path.stat().st_size, "The file")
        return from_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"The file cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError("The file is not UTF-8. Save it as UTF-8.") from None
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"The file is not valid JSON: {error}.") from None


def _facts_in(data: object, user: str | None) -> Iterator[Fact]:
    file = _checked_file({"messages": data} if isinstance(data, list) else data)
    if user is not None or "user" in file.model_fields_set:
        yield edits.Opened(user=file.user if user is None else user)
    said = []
    for number, written in enumerate(file.messages, 1):
        if isinstance(written, dict) and role_of(written) in ("system", "developer"):
            text = text_of(written, number)
            file.pages.setdefault(INSTRUCTIONS, {})[digest(text)] = text
        else:
            said.append((number, message_in(written, number)))
    yield edits.Appended(messages=checked(said, new_id(), is_first=True))
    for name, page in file.pages.items():
        yield from edits.Edit(page=name, value=page, is_whole=True).facts({})


def _checked_file(data: object) -> _File:
    if not isinstance(data, dict):
        raise UsageError(f"A session is a list of messages, or an object with `messages`, and not {data!r:.60}.")
    if isinstance(format := data.get("format"), int) and format > FORMAT:
        raise UsageError(f"The session is in format {format}, and this Trouper reads {FORMAT}. Upgrade Trouper.")
    try:
        return _File.model_validate(data)
    except ValidationError as error:
        raise UsageError(f"The session is not valid. {explain(error)}") from None
