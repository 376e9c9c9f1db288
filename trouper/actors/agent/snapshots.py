"""A session between two runs, in a form that stays small: of the runs that have ended it keeps only short digests."""

from typing import Any

from pydantic import BaseModel

from trouper.actors.agent.edits import Messages
from trouper.actors.agent.state import SessionState
from trouper.actors.tools.notebook import Page
from trouper.actors.tools.tool import ToolSpec
from trouper.bus.envelope import compress, decompress

_OF_STATE = ("pages", "growth", "windows", "remote_tools", "paused", "permits_asked")
_OF_CONVERSATION = ("messages", "marks", "task", "turns", "measured")


class _Kept(BaseModel, defer_build=True):
    pages: dict[str, Page]
    growth: int | None
    windows: dict[str, int]
    remote_tools: dict[str, dict[str, ToolSpec]]
    paused: set[str]
    permits_asked: int
    messages: Messages
    marks: list[int]
    task: int
    turns: int
    measured: tuple[int, int]


def take(state: SessionState) -> dict[str, Any] | None:
    if state.turn or state.queue or state.permit:
        return None
    fields = {name: getattr(state, name) for name in _OF_STATE}
    fields |= {name: getattr(state.conversation, name) for name in _OF_CONVERSATION}
    kept = _Kept.model_construct(**fields).model_dump() | {"paused": sorted(state.paused)}
    return state.claims.snapshot() | {"result_chars": state.result_chars, "kept": compress(kept)}


def fits(state: SessionState, snapshot: dict[str, Any]) -> bool:
    """Its results were shortened to the limit of the code that took it."""
    return bool(snapshot.get("result_chars", state.result_chars) == state.result_chars)


def restore(state: SessionState, snapshot: dict[str, Any]) -> None:
    state.claims.restore(snapshot)
    if "kept" in snapshot:  # A tombstone has only the claims.
        for name, value in decompress(_Kept, snapshot["kept"]):
            setattr(state if name in _OF_STATE else state.conversation, name, value)
