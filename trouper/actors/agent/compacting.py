"""When a session forgets: the strategy proposes a cut, and this makes it safe and journals it."""

from trouper.actors.agent import facts
from trouper.actors.agent.scene import Scene
from trouper.actors.agent.state import Turn
from trouper.actors.history.strategy import History
from trouper.errors import UsageError, explain
from trouper.providers.base import LanguageModel

MOST_OVERFLOWS = 4  # In one step.


def history(scene: Scene, turn: Turn, model: LanguageModel) -> History:
    conversation = scene.state.conversation
    tokens = conversation.tokens(scene.agent.framing_tokens)
    windows = (model.members[0].context_window, scene.state.windows.get(model.name))
    window = min(filter(None, windows), default=None)
    return History(conversation.messages, conversation.task, tokens, window, turn.overflows, turn.can_summarise)


def after_overflow(before: History) -> History:
    window = max(min(before.tokens, before.window or before.tokens) * 3 // 4, 1)
    return before._replace(window=window, overflows=before.overflows + 1)


def proposed(scene: Scene, turn: Turn, seen: History) -> facts.Compacting | None:
    """Raises `UsageError` if the strategy does."""
    try:
        cut = scene.agent.history.cut(seen)
        if cut is None or (cut.summarise and not seen.can_summarise):
            return None
        until = scene.state.conversation.boundary(cut.until)
        if not scene.state.conversation.is_changed_by(until, cut.clip):
            return None
        return facts.Compacting(run_id=turn.id, until=until, clip=cut.clip, summarises=cut.summarise and until > 0)
    except Exception as error:  # noqa: BLE001 - A strategy may be the user's code.
        raise UsageError(f"The history's strategy raised {explain(error)}") from None
