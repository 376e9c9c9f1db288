"""A session as it was at some event, and a copy of that under a new key."""

import sys
import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from trouper.actors.agent import edits, facts
from trouper.actors.agent.state import SessionState
from trouper.actors.agent.transcript import story
from trouper.actors.agent.turn import Turn
from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs.facts import Ended, RunStarted
from trouper.bus.address import Address, given_id, new_id
from trouper.bus.bus import Bus
from trouper.bus.events import split_cursor
from trouper.bus.lanes import WORK, ranked
from trouper.bus.mail import WAKE, Letter, Mail
from trouper.errors import Conflict, NotFound, UsageError
from trouper.providers.messages import AssistantMessage, Message
from trouper.runtime.sessions import editing
from trouper.runtime.sessions.messages import renamed

_GUARD_SECONDS = 10
_TIES = ("parent", "group", "batch", "retry_of", "reply_to", "not_before")  # They are the source's alone.


class Moment:
    """`whole` has the transcript, and `seen` what was left after cuts. Neither has shortened a result."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.whole, self.seen = SessionState(None), SessionState(sys.maxsize)
        self.cursor = ""
        self.started = 0.0  # When the latest run did.

    def apply(self, cursor: str, at: float, fact: Fact) -> None:
        editing.check_is_an_agents(self.address, fact.type)
        self.whole.apply(fact)
        self.seen.apply(fact)
        self.cursor, self.started = cursor, at if fact.type == RunStarted.type else self.started


async def moment(
    bus: Bus,
    address: Address,
    run_id: str | None = None,
    step: int | None = None,
    cursor: str | None = None,
    *,
    within: bool = False,
) -> Moment:
    """Just before that step, or just after that event, or after that run, or now. `within` stops short of its end."""
    if step is not None and (run_id is None or cursor is not None):
        raise UsageError("A step is counted within a run. Give `run` with `step`, or else a `cursor`.")
    last, reached, has_started = split_cursor(cursor or "")[0], Moment(address), False
    before: Fact | None = None
    present = None if step or cursor else await editing.look(bus, address)
    async with aclosing(story(bus, address)) as told:
        async for place, at, fact in told:
            is_ours = run_id is not None and fact.run_id == run_id
            is_ending = is_ours and isinstance(fact, Ended)
            if is_ours and isinstance(fact, facts.ModelCalled) and fact.step == step:
                return reached
            if within and is_ending:
                last = "" if place == last else last
                break
            if last and place > last and not (before and _belong_together(before, fact)):
                break
            before = fact
            reached.apply(place, at, fact)
            has_started |= is_ours and isinstance(fact, RunStarted)
            if is_ending:
                break
    if not (reached.cursor or run_id or last):
        raise NotFound(f"There is no session {address}. `trouper sessions list` shows them.")
    if run_id and not has_started:
        raise NotFound(f"The run {run_id} is unknown, or had not started by then. `trouper runs list` shows the ids.")
    if step is not None:
        raise NotFound(f"The run {run_id} has no step {step}. `trouper runs show` has the step of each model call.")
    if last and reached.cursor < last:
        raise NotFound(f"No event of {run_id or address} has the cursor {cursor}. Pass one from its events.")
    if present and present.ledger.cursor == reached.cursor:  # Edits may still be in its mailbox.
        reached.whole.pages = present.state.pages
    return reached


def _belong_together(one: Fact, next: Fact) -> bool:
    """A fork's start is nothing without its state. What a call or a reply has written stands or falls with it."""
    has_written = isinstance(one, facts.PagesChanged) and one.run_id == next.run_id
    is_outcome = isinstance(next, facts.ToolReturned | facts.ToolFailed | facts.ModelReplied)
    return isinstance(next, edits.Forked) or (has_written and is_outcome)


async def fork(bus: Bus, source: Moment, to: Address, id: str | None = None) -> str | None:
    """Returns the id of the run that carries on, if one was in progress. It has `id`, or else that one's own."""
    opened = edits.Opened(user=source.whole.claims.user)
    if (turn := source.whole.turn) is None:
        await editing.begin(bus, to, [*[opened] * source.whole.claims.is_opened, _forked(source, None)])
        return None
    run_id, now, lane = to.run_id(id or given_id(turn.id)), time.time(), ranked(WORK, turn.start.priority)
    deadline = turn.start.deadline and now + max(turn.start.deadline - source.started, 0)
    start = turn.start.model_copy(update=dict.fromkeys(_TIES) | {"run_id": run_id, "deadline": deadline})
    # An entry alone wakes no worker. The timer does, should this process die before it has posted the mail.
    guard = await bus.mailboxes.wake(to, lane, now + _GUARD_SECONDS, patient=False)
    try:
        await editing.begin(bus, to, [start, _forked(source, run_id)])
    except Conflict:
        await bus.mailboxes.remove(guard)
        raise
    await bus.mailboxes.post(Letter(to, lane, Mail(WAKE, new_id(), {"at": now})))
    await bus.mailboxes.remove(guard)
    return run_id


def _forked(source: Moment, run_id: str | None) -> edits.Forked:
    whole, seen, salt = source.whole, source.seen, new_id()

    def copied(state: SessionState) -> tuple[list[Message], int]:
        messages = _unanswered(state.messages) if state.turn else state.messages
        return [renamed(each, salt) for each in messages], state.conversation.task

    return edits.Forked(
        run_id=run_id,
        source=whole.turn.id if whole.turn else str(source.address),
        cursor=source.cursor,
        transcript=copied(whole),
        conversation=None if seen.messages == whole.messages else copied(seen),
        pages=whole.pages,
        windows=whole.windows,
        remote_tools=whole.remote_tools,
        **_progress(whole.turn, salt) if whole.turn else {},
    )


def _unanswered(messages: Sequence[Message]) -> Sequence[Message]:
    """A run that has its answer and has not ended asks for it again, as no model carries on from its own words."""
    while isinstance(last := messages[-1], AssistantMessage) and not last.tool_calls:
        messages = messages[:-1]
    return messages


def _progress(turn: Turn, salt: str) -> dict[str, Any]:
    """Nothing is kept of a call that has not finished, so hooks and people are asked about it again."""
    last = turn.said[-1]
    asks_again = isinstance(last, AssistantMessage) and not (last.tool_calls or last.interrupted)
    return {
        "steps": turn.steps - asks_again,
        "repairs": turn.repairs,
        "consulted": {point: min(step, turn.steps - asks_again) for point, step in turn.consulted.items()},
        "answers": [renamed(each.answer, salt) for each in turn.calls.values() if each.answer],
        "final": turn.final and turn.final.model_dump(),
    }
