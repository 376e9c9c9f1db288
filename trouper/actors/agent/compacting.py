"""When a session forgets: the strategy proposes a cut, and this makes it safe and journals it."""

from contextlib import suppress
from copy import copy

from trouper.actors.agent import facts
from trouper.actors.agent.scene import Scene
from trouper.actors.agent.turn import Turn
from trouper.actors.history.strategy import History, Strategy
from trouper.errors import UsageError, explain
from trouper.providers import tokens
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Message, Request, UserMessage

_MOST_OVERFLOWS = 5  # In one step.
Plan = tuple[facts.Compacting | None, list[Message] | None]
"""A cut to journal, or else what to show in place of the conversation, or neither."""


def writes_prompts(strategy: Strategy) -> bool:
    return type(strategy).prompt is not Strategy.prompt


def window_of(scene: Scene, model: LanguageModel) -> int | None:
    known, found = model.members[0].context_window, scene.state.windows.get(model.name)
    return min(known, found) if known and found else known or found


def history(scene: Scene, turn: Turn, model: LanguageModel) -> History:
    talk, framing, window = scene.state.conversation, scene.agent.framing_tokens, window_of(scene, model)
    options, own = turn.start.model_options, model.members[0].options
    reply = window and (own.under(options) if options else own).most_output
    size = talk.tokens(framing)
    return History(talk.messages, talk.task, size, window, turn.overflows, turn.can_summarise, framing, reply or 0)


def proposed(scene: Scene, turn: Turn) -> Plan:
    """Raises `UsageError` if the strategy raises."""
    if turn.is_cut or turn.compacting:
        return None, None
    cut, shown = _plan(scene, turn, history(scene, turn, scene.agent.model_for(turn.start)))
    return None if turn.reservation else cut, shown  # What is reserved is for a step, and not for a summary.


def _plan(scene: Scene, turn: Turn, seen: History) -> Plan:
    conversation = scene.state.conversation
    try:
        cut = scene.agent.history.cut(seen)
        if cut is None or not conversation.is_changed_by(until := conversation.boundary(cut.until), cut.clip):
            return None, None
        if cut.lasts and (seen.can_summarise or not cut.summarise):
            summarises = cut.summarise and until > 0
            return facts.Compacting(run_id=turn.id, until=until, clip=cut.clip, summarises=summarises), None
        (shorter := copy(conversation)).cut(until, None, cut.clip)
    except Exception as error:  # noqa: BLE001 - A strategy may be the user's code.
        raise UsageError(f"The history's strategy raised {explain(error)}") from None
    first = seen.messages[0]  # An earlier summary is worth more than its size, so it is the last to go.
    keeps_first = until > 0 and seen.overflows < 2 and isinstance(first, UserMessage) and first.is_feedback
    return None, [*[first] * keeps_first, *shorter.messages]


def window_to_try(scene: Scene, turn: Turn, model: LanguageModel, sent: Request, showed_all: bool) -> int | None:
    """After an overflow, if the next request would be smaller.

    The session keeps it, so it goes by what was refused: a task that is far too large must not shrink it.
    """
    if turn.overflows >= _MOST_OVERFLOWS:
        return None
    seen = history(scene, turn, model)
    refused = seen.tokens if showed_all else tokens.in_request(sent)
    window = max(min(refused * 3 // 4, seen.window or refused), 1)
    if turn.compacting or writes_prompts(scene.agent.history):
        return window
    with suppress(UsageError):
        cut, shown = _plan(scene, turn, seen._replace(window=window, overflows=seen.overflows + 1))
        if cut or (shown and sum(map(tokens.in_message, shown)) < sum(map(tokens.in_message, sent.messages))):
            return window
    return None


def advice(strategy: Strategy) -> str:
    """For a run that fails of an overflow."""
    if type(strategy).cut is Strategy.cut and not writes_prompts(strategy):
        return "The agent's history is never cut. Give it a strategy that is, such as Summary()."
    return (
        "It cannot be shortened enough: the task, the instructions, the tools and the latest calls must all fit. "
        "Make them smaller, or use a model with a larger window."
    )
