"""The requests for a summary. What does not fit one is summed up in parts, and nothing is cut before the last."""

from dataclasses import replace

from trouper.actors.agent import facts
from trouper.actors.agent.compacting import window_of
from trouper.actors.agent.scene import Scene
from trouper.actors.agent.turn import Turn
from trouper.actors.history.recall import retold
from trouper.actors.kernel.behavior import Fact
from trouper.errors import UsageError, explain
from trouper.providers import tokens
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Reply, Request

_MOST_WORDS = 1500


def request(scene: Scene, turn: Turn, model: LanguageModel) -> tuple[Request, int | None]:
    """With how far it reaches, if not to the end. Raises `UsageError`."""
    assert turn.compacting
    done, draft = turn.compacting.draft
    rest = "\n\n".join(map(retold, scene.state.messages[: turn.compacting.until]))[done:]
    lead = f"The summary so far: {draft}\n\nThe record goes on:\n" if done else ""
    window, readers = window_of(scene, model), window_of(scene, scene.agent.model_for(turn.start))
    words = max(min([_MOST_WORDS, *(each // 16 for each in (window, readers) if each)]), 20)

    def asking(part: str) -> Request:
        try:
            return replace(scene.agent.history.summary_request(lead + part, words), summarises=True)
        except Exception as error:  # noqa: BLE001 - A strategy may be the user's code.
            raise UsageError(f"The history's strategy raised {explain(error)}") from None

    part = rest
    if window:
        if (room := window * 4 // 5 - tokens.in_request(asking(""))) <= window // 10:
            raise UsageError(f"The window of {model.name} leaves no room beside the prompt and the summary so far.")
        while (size := tokens.in_text(part)) > room and len(part) > 1:
            part = part[: max(len(part) * room // size - 1, 1)]
    return asking(part), done + len(part) if len(part) < len(rest) else None


def outcome(turn: Turn, reply: Reply, reached: int | None) -> Fact:
    if reply.text.strip() and reply.finish == "stop":
        return facts.Summarised(run_id=turn.id, summary=reply.text, usage=reply.usage, reached=reached)
    error = f"The summary is empty or unfinished ({reply.finish})."
    return facts.SummaryFailed(run_id=turn.id, error=error, usage=reply.usage)
