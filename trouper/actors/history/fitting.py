"""Where to cut a conversation so that it fits a number of tokens."""

from bisect import bisect_right

from trouper.actors.history.strategy import Cut, History
from trouper.providers import tokens
from trouper.providers.messages import AssistantMessage, ToolMessage, is_request

DEEP = 0.4
_LEAST_CLIP = 40


def to_tokens(history: History, limit: int | None, share: float = DEEP) -> Cut | None:
    """None, at no cost, within the limit. Past it, what may be cut keeps `share` of the room that it has."""
    if limit is None or history.tokens <= limit:
        return None
    messages, task = history.messages, history.task
    estimates = [*map(tokens.in_message, messages)]
    limit = int(limit / max(history.tokens / (history.framing + sum(estimates)), 1))  # The provider counts better.
    sizes = [0 if at >= task and is_request(messages[at]) else size for at, size in enumerate(estimates)]
    asked = sum(estimates) - sum(sizes)
    # A task that takes all the room must not have every step cut, unless the provider insists.
    free = max(limit - history.framing - asked, 0 if history.overflows else limit // 10)
    if sum(sizes) <= free:
        return None

    step = next((at for at in range(len(messages) - 1, task, -1) if isinstance(messages[at], AssistantMessage)), task)
    # A new task that outweighs all before it may never fit, and then nothing should have been lost for it.
    is_in_doubt = step == task and asked > sum(sizes) and (history.overflows or history.framing + asked > limit)
    kept = free * (DEEP**history.overflows if history.overflows else share)
    until, total = step, sum(sizes[step:])
    latest_may = kept if history.overflows else free * max(share, 0.75)
    clip = _clip(history, step, sizes, latest_may) if total > latest_may else None
    for at in reversed(range(step)):
        if (total := total + sizes[at]) > kept:
            break
        until = until if isinstance(messages[at], ToolMessage) else at
    return Cut(until if any(sizes[:until]) else 0, clip=clip, lasts=not is_in_doubt)


def _clip(history: History, step: int, sizes: list[int], room: float) -> int:
    """The most characters that each result of the latest step may keep. Short ones leave more for the others."""
    latest = zip(history.messages[step:], sizes[step:], strict=True)
    results = [(len(each.text), size) for each, size in latest if isinstance(each, ToolMessage) and each.text]
    room -= sum(sizes[step:]) - sum(size for _, size in results)

    def size_at(clip: int) -> float:
        return sum(size * min((clip + _LEAST_CLIP) / length, 1) for length, size in results)  # With its notice.

    longest = max((length for length, _ in results), default=0)
    return max(bisect_right(range(longest), room, key=size_at) - 1, _LEAST_CLIP)


def to_messages(history: History, count: int) -> int:
    """The place from which at most so many messages are left, or 0."""
    messages = history.messages
    until = max(len(messages) - count, 0)
    while 0 < until < len(messages) - 1 and isinstance(messages[until], ToolMessage):
        until += 1
    return until
