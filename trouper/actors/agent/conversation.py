"""The messages that a session's next prompt is made from, and what is known of their size."""

from dataclasses import replace

from trouper.providers import tokens
from trouper.providers.messages import Message, ToolMessage, UserMessage

_SUMMARY = "This sums up the conversation so far:\n\n"


class Conversation:
    """With `keeps_all`, cuts are ignored, which gives the transcript."""

    def __init__(self, keeps_all: bool = False) -> None:
        self.messages: list[Message] = []
        self.task = 0  # The place of the message that began the latest run.
        self._keeps_all = keeps_all
        self.measured = 0, 0  # So many messages came to so many tokens.

    def begin(self, task: UserMessage) -> None:
        self.task = len(self.messages)
        self.messages.append(task)

    def keep(self, messages: list[Message]) -> None:
        self.messages, self.measured = messages, (0, 0)

    def tokens(self, framing: int) -> int:
        """No message is estimated twice, even if the model reports no usage."""
        count, known = self.measured
        total = (known if count else framing) + sum(map(tokens.in_message, self.messages[count:]))
        self.measured = len(self.messages), total
        return total

    def boundary(self, until: int) -> int:
        """The nearest place to cut at. Earlier runs go whole, and the last call of this one stays."""
        messages, until = self.messages, max(min(until, len(self.messages) - 1), 0)
        while 0 < until < self.task and not isinstance(messages[until], UserMessage):
            until += 1
        while until > self.task and isinstance(messages[until], ToolMessage):
            until -= 1
        return self.task if until == self.task + 1 else until

    def is_changed_by(self, until: int, clip: int | None) -> bool:
        results = (each for each in self.messages[until:] if isinstance(each, ToolMessage))
        return until > 0 or (clip is not None and any(clipped(each.text, clip) != each.text for each in results))

    def cut(self, until: int, summary: str | None, clip: int | None) -> None:
        if self._keeps_all:
            return
        first: list[Message] = [UserMessage(_SUMMARY + summary, is_feedback=True)] if summary else []
        rest = self.messages[until:]
        if clip is not None:
            rest = [replace(m, text=clipped(m.text, clip)) if isinstance(m, ToolMessage) else m for m in rest]
        task = [m for m in self.messages[self.task : until] if isinstance(m, UserMessage) and not m.is_feedback]
        self.task = len(first) + max(self.task - until, 0)
        self.keep([*first, *task, *rest])


def clipped(text: str, limit: int) -> str:
    if len(text) <= limit or (len(text) <= limit + 80 and text.endswith(" characters.]")):
        return text
    return f"{text[:limit]}\n[Cut: these are the first {limit:,} of {len(text):,} characters.]"
