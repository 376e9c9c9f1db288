"""A handle on one session, from any process."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from trouper.actors.agent import edits
from trouper.actors.agent.state import SessionState
from trouper.actors.tools.notebook import INSTRUCTIONS, STATE, SWITCHED_OFF, Page
from trouper.bus.address import Address, given_id, new_id
from trouper.bus.bus import Bus
from trouper.errors import NotFound, UsageError, explain
from trouper.providers.messages import Message
from trouper.runtime.patience import patience
from trouper.runtime.run import Run
from trouper.runtime.sessions import editing, files, forking
from trouper.runtime.sessions.messages import checked, message_in
from trouper.values import check_no_secret, digest, dumped, storable, typed


class Session:
    """To change the conversation of a busy session raises `Conflict`. Changes to its pages are mailed to it."""

    def __init__(self, bus: Bus, name: str, id: str, run: Run | None = None) -> None:
        self.address = Address.of(name, id)
        self.name = name
        self.id = id
        self.run = run
        """On a fork from the middle of a run, the new run that carries on."""
        self._bus = bus

    def __repr__(self) -> str:
        return f"Session({self.name!r}, {self.id!r})"

    async def exists(self) -> bool:
        async with patience(self._bus):
            return bool((await self._bus.journal.head(self.address)).seq)

    async def state(self, type: Any = None) -> Any:
        """What tools have as `ctx.state`: as a value of that type, or else as JSON."""
        page = await self.page(STATE)
        try:
            return page if type is None else typed(type, page)
        except ValidationError as error:
            raise UsageError(f"The state of {self.address} does not fit that type. {explain(error)}") from None

    async def page(self, name: str) -> Page:
        async with patience(self._bus):
            return (await editing.look(self._bus, self.address)).state.pages.get(name, {})

    async def append(self, *messages: str | Message | Mapping[str, Any]) -> None:
        """Add to the conversation without a run. Text is the user's. Every call must come with its result."""
        written = storable(messages, "The messages")
        numbered = [(number, message_in(each, number)) for number, each in enumerate(written, 1)]

        def appended(state: SessionState) -> list[edits.Appended]:
            valid = checked(numbered, new_id(), is_first=not state.messages)
            return [edits.Appended(messages=valid)] if valid else []

        async with patience(self._bus, "The messages may be stored: look before you append them again."):
            await editing.write(self._bus, self.address, appended)

    async def instruct(self, text: str) -> None:
        """Add to the instructions, for the rest of the session."""
        text = _text(text, "An instruction")
        await self._edit(edits.Edit(page=INSTRUCTIONS, value={digest(text): text}))

    async def set_state(self, value: object) -> None:
        check_no_secret(value, "The state")
        if not isinstance(page := storable(dumped(type(value), value), "The state"), dict):
            raise UsageError(f"The session's state must have fields, and cannot be {page!r:.60}.")
        await self._edit(edits.Edit(page=STATE, value=page, is_whole=True))

    async def switch_skill(self, name: str, on: bool) -> None:
        if not isinstance(on, bool):
            raise UsageError(f"`on` must be True or False, not {on!r:.60}.")
        await self._edit(edits.Edit(page=SWITCHED_OFF, value={_text(name, "A skill's name"): None if on else True}))

    async def _edit(self, edit: edits.Edit) -> None:
        async with patience(self._bus):
            await editing.edit_page(self._bus, self.address, edit)

    async def clear(self) -> None:
        """Start afresh, with no conversation and no pages. The user stays, and so do the runs and their ids."""

        def cleared(state: SessionState) -> list[edits.Cleared]:
            if not (state.claims.is_opened or state.messages or state.pages):
                raise NotFound(f"There is no session {self.address}. `trouper sessions list` shows them.")
            return [edits.Cleared()]

        async with patience(self._bus):
            await editing.write(self._bus, self.address, cleared)

    async def export(self) -> dict[str, Any]:
        """The transcript, the pages and the user, as JSON that `client.import_session` takes."""
        async with patience(self._bus):
            return files.exported((await forking.moment(self._bus, self.address)).whole)

    async def fork(
        self, new_id: str, run: Run | str | None = None, *, step: int | None = None, cursor: str | None = None
    ) -> "Session":
        """A copy as of now, of the end of a `run`, of just before its `step`, or of the event that has the `cursor`."""
        to = Address.of(self.name, new_id)
        async with patience(self._bus):
            source = await forking.moment(self._bus, self.address, self._run_id(run), step, cursor)
            run_id = await forking.fork(self._bus, source, to)
        return Session(self._bus, self.name, new_id, Run(self._bus, run_id, "") if run_id else None)

    def _run_id(self, run: Run | str | None) -> str | None:
        """Either its whole id, or the one that it was submitted with."""
        if not isinstance(run, str):
            return run.id if run else None
        return self.address.run_id(given_id(run) if run.startswith(f"{self.address}:") else run)


def _text(text: object, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"{what} must be text that is not blank, and not {text!r:.60}.")
    return str(storable(text, what))
