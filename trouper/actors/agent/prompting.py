"""The request that a turn makes next, before instructions are made and hooks have their say."""

from typing import NamedTuple

from trouper.actors.agent import compacting, summarising
from trouper.actors.agent.instructions import joined
from trouper.actors.agent.scene import Scene
from trouper.actors.agent.turn import Turn
from trouper.actors.tools.notebook import INSTRUCTIONS
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Message, Request
from trouper.providers.options import Options

_USUAL_GROWTH = 500  # Tokens, for instructions that are made only when the call is.
_UNSET, _UNFORCED = Options(), Options(tool_choice="auto")


class Planned(NamedTuple):
    request: Request
    shows_all: bool = False
    """Its messages are the conversation as it stands."""
    reached: int | None = None
    """For one part of a summary, how far it goes."""


def planned(scene: Scene, turn: Turn, model: LanguageModel, place: int, shown: list[Message] | None) -> Planned:
    """Raises `UsageError`."""
    if turn.compacting:
        request, reached = summarising.request(scene, turn, model)
        return Planned(request, reached=reached)
    agent, state = scene.agent, scene.state
    tools, options = [spec for spec, _ in scene.offered().values()], turn.start.model_options or _UNSET
    # A forced call would be forced again after its result, and the run could never answer.
    own = model.members[place].options.under(options)
    may_end_so = (each.final and own.tool_choice in ("required", each.name) for each in tools)
    if own.forces_a_call and turn.last_calls and not any(may_end_so):
        options = options.under(_UNFORCED)
    added = state.pages.get(INSTRUCTIONS)
    text = joined([agent.fixed_instructions, *added.values()]) if added else agent.fixed_instructions
    messages, replies = shown or state.messages.copy(), turn.steps - turn.steered_at
    request = Request(messages, tools, text, options, scene.output(turn).wanted, replies)
    return Planned(request, shown is None and not compacting.writes_prompts(agent.history))


def sized(scene: Scene, request: Request) -> tuple[Request, int]:
    """With the tokens that it may yet gain."""
    return request, scene.state.growth or (_USUAL_GROWTH if scene.agent.makers else 0)
