"""Calls that wait for a person: the question, the answer, and its absence."""

import time
from typing import Any

from pydantic import BaseModel

from trouper.actors.agent import facts
from trouper.actors.agent.scene import Scene
from trouper.actors.agent.turn import UNKNOWN, OpenCall, Phase, Turn
from trouper.actors.kernel.behavior import Decisions

DECIDE = "decide"


class Verdict(BaseModel, frozen=True):
    request_id: str
    approved: bool
    reason: str | None = None
    by: str | None = None
    arguments: dict[str, Any] | None = None
    """In place of the model's."""
    answer: str | None = None
    """In place of making the call."""


def question(
    scene: Scene, turn: Turn, call: OpenCall, now: float | None = None, *, in_doubt: bool = False
) -> facts.ApprovalAsked:
    patience, spec = scene.limits.approval, scene.spec(call.call.name)
    return facts.ApprovalAsked(
        run_id=turn.id,
        id=call.call.id,
        tool=call.call.name,
        arguments=call.arguments,
        request_id=f"{turn.id}/{call.call.id.removeprefix('call_')[:8]}{call.askings}",
        in_doubt=in_doubt or call.attempts > 0,
        reason=call.ask,
        expires=patience and (now or time.time()) + patience,
        parameters=spec.parameters if spec else None,
    )


def on_verdict(turn: Turn, verdict: Verdict, decision_id: str) -> Decisions:
    for asking in turn.calls_in(Phase.ASKING):
        if asking.question and asking.question.request_id == verdict.request_id:
            id, name = asking.call.id, asking.call.name
            yield facts.ApprovalGiven(run_id=turn.id, id=id, tool=name, decision_id=decision_id, **vars(verdict))
            if verdict.answer is not None:
                yield facts.ToolReturned(run_id=turn.id, id=id, tool=name, result=verdict.answer, final=False)
            elif not verdict.approved:
                denied = (
                    f"{UNKNOWN} A person chose not to repeat it." if asking.attempts else "A person denied this call."
                )
                yield asking.failed(turn, f"{denied} {verdict.reason or ''}".strip())


def expire(turn: Turn, now: float) -> Decisions:
    for asking in turn.calls_in(Phase.ASKING):
        if (asked := asking.question) and asked.expires and asked.expires <= now:
            yield facts.ApprovalExpired(run_id=turn.id, id=asked.id, tool=asked.tool, request_id=asked.request_id)
            unanswered = "Nobody answered in time, so the call was not made"
            yield asking.failed(turn, f"{UNKNOWN} {unanswered} again." if asking.attempts else f"{unanswered}.")


def next_expiry(turn: Turn) -> float:
    return min(filter(None, (each.expires for each in turn.questions())), default=0)
