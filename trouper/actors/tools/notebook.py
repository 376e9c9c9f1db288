"""What a session keeps besides its conversation: named pages of JSON. A tool or a hook works on a copy."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from trouper import patch
from trouper.errors import UsageError, explain
from trouper.values import check_no_secret, dumped, plain, typed

Page: TypeAlias = dict[str, Any]
Pages: TypeAlias = Mapping[str, Page]
STATE, INSTRUCTIONS = "state", "instructions"
FOR_THE_RUN = "run."
"""A page whose name begins so is blank again in the next run, unless that is a retry."""
SKILLS = f"{FOR_THE_RUN}skills"  # The page of those that the caller has invoked.
SWITCHED_OFF = "skills.off"


class Notebook:
    def __init__(self, stored: str, state_type: Any) -> None:
        self._stored = stored
        self._state_type = state_type
        self._opened: dict[str, Any] = {}

    @staticmethod
    def copy_of(pages: Pages) -> str:
        return to_json(pages).decode()

    @cached_property
    def _before(self) -> dict[str, Page]:
        pages: dict[str, Page] = from_json(self._stored)
        return pages

    def open(self, name: str) -> Any:
        if name == STATE and self._state_type is None:
            raise UsageError("The agent has no state. Declare its type, as Agent(state=TYPE).")
        if name not in self._opened:
            try:
                self._opened[name] = typed(self._state_type if name == STATE else Any, self._before.get(name, {}))
            except ValidationError as error:
                problem = f"The session's stored state does not fit its type ({explain(error)})."
                raise UsageError(f"{problem} Replace it with `set_state`.") from None
        return self._opened[name]

    def write(self, name: str, page: object) -> None:
        self.open(name)
        self._opened[name] = page

    def changes(self) -> list[patch.Change]:
        """Key by key, so that what others have written meanwhile under other keys stays. Raises `UsageError`."""
        changes: list[patch.Change] = []
        for name, opened in self._opened.items():
            check_no_secret(opened, "The session's state")
            old = self._before.get(name, {})
            new = plain(dumped(self._state_type, opened) if name == STATE else opened, "The session's state")
            if not isinstance(new, dict):
                raise UsageError(f"The session's state must have fields, and cannot be {new!r:.60}.")
            changes += [("drop", [name, key], None) for key in old.keys() - new.keys()]
            changes += [("set", [name, key], new[key]) for key in new if key not in old or old[key] != new[key]]
        return changes


def with_changes(pages: Pages, changes: Sequence[patch.Change]) -> dict[str, Page]:
    """The pages that the changes touch, as they would be."""
    touched = {name: dict(pages.get(name, {})) for name in {str(path[0]) for _, path, _ in changes}}
    for operation, (name, key), value in changes:
        if operation == "set":
            touched[str(name)][str(key)] = value
        else:
            touched[str(name)].pop(str(key), None)
    return touched
