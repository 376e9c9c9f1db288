"""What each generation of Claude takes, from Anthropic or through Bedrock."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trouper.providers.messages import Request
from trouper.providers.protocols import efforts, history
from trouper.providers.protocols.wire import Json, given

_VERSION = re.compile(r"claude-(?:[a-z]+-|v)?(\d)(?:[-.](\d)(?!\d))?")
_CAN_BE_TOLD_NOT_TO_THINK = re.compile(r"claude-(opus-5|sonnet-5|haiku-5-5)(?!-\d(?!\d))")
_LEAST_BUDGET = 1024


class Settings(NamedTuple):
    cap: int
    temperature: float | None
    thinking: Json | None
    effort: str | None


def version(model: str) -> float:
    """0 for what is not Claude. A Claude without a number is taken to be new."""
    found = _VERSION.search(model)
    return float(f"{found[1]}.{found[2] or 0}") if found else 5.0 * ("claude" in model)


def settle(model: str, request: Request, turns: Sequence[history.Turn[Json]]) -> Settings:
    """If this leaves thinking off, that of earlier replies is removed from `turns`, as it would be refused."""
    options, number = request.options, version(model)
    effort, level = options.reasoning_effort, None
    thinking: Json | None = None
    cap = options.max_tokens or _default_cap(number)
    if number >= 4.6:  # These decide for themselves when to think, and take any history.
        if effort == "none" and _CAN_BE_TOLD_NOT_TO_THINK.search(model):
            thinking = {"type": "disabled"}
        elif effort and (effort != "none" or number >= 5):
            thinking = given(type="adaptive", display="summarized" if number >= 4.7 else None)
            level = efforts.nearest(effort, (*efforts.GRADED, "xhigh") if number >= 4.7 else efforts.GRADED)
    elif effort and _may_think(turns) and not (0 < number < 3.7 or (request.tools and options.forces_a_call)):
        budget = efforts.budget(effort, cap)
        thinking = {"type": "enabled", "budget_tokens": budget} if budget >= _LEAST_BUDGET else None
    thinks = thinking is not None and thinking["type"] != "disabled"
    temperature = None if options.temperature is None or thinks or number >= 4.7 else min(options.temperature, 1)
    if effort and not thinks:
        for _, blocks in turns:
            blocks[:] = [block for block in blocks if not _is_thinking(block)]
    return Settings(cap, temperature, thinking, level)


def _default_cap(number: float) -> int:
    if number >= 3.7:
        return 32_000
    return 4096 if 0 < number < 3.5 else 8192


def _may_think(turns: Sequence[history.Turn[Json]]) -> bool:
    """Not on a budget in a tool loop that began without thinking, as another model's does."""
    began_thinking = True
    for role, blocks in reversed(turns):
        if role == "assistant":
            began_thinking = _is_thinking(blocks[0])
        elif _kind(blocks[0]) not in ("tool_result", "toolResult"):
            break
    return began_thinking


def _is_thinking(block: Json) -> bool:
    return _kind(block) in ("thinking", "redacted_thinking", "reasoningContent")


def _kind(block: Json) -> str:
    """Anthropic's blocks name their type. Bedrock's have it as their only key."""
    return block.get("type") or next(iter(block))
