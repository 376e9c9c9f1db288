"""The messages that a session's next prompt is made from, and what is known of their size."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import dropwhile, groupby

from trouper.providers import tokens
from trouper.providers.messages import Message, ToolMessage, UserMessage, is_request

_SUMMARY = "This sums up the conversation so far:\n\n"
_RESULTS_IN_A_BATCH = 4  # Together, the results of one reply get the room of so many.


class Conversation:
    """With `keeps_all`, cuts are ignored, which gives the transcript."""

    def __init__(self, keeps_all: bool = False) -> None:
        self.messages: list[Message] = []
        self.task = 0  # The place of the message that began the latest run.
        self.turns = 0
        self.marks: list[int] = []  # For each message, the number of the turn that said it, or 0.
        self.keeps_all = keeps_all
        self.measured = 0, 0  # So many messages came to so many tokens.

    def begin(self, task: UserMessage) -> None:
        self.task, self.turns = len(self.messages), self.turns + 1
        self.add([task], self.turns)

    def add(self, messages: Sequence[Message], mark: int = 0) -> None:
        self.messages += messages
        self.marks += [mark] * len(messages)

    def keep(self, count: int) -> None:
        self._become(self.messages[:count], self.marks[:count])

    def drop_unanswered(self, mark: int) -> None:
        """Take out what one turn has last said to the model, with no reply."""
        count = len(self.messages)
        while count and self.marks[count - 1] == mark and isinstance(self.messages[count - 1], UserMessage):
            count -= 1
        if count < len(self.messages):
            self.keep(count)

    def withdraw(self, mark: int) -> None:
        """Take out what one turn has said, and any appended reply that would then come first."""
        others = (place for place, each in enumerate(self.marks) if each != mark)
        kept = list(dropwhile(lambda place: self.messages[place].role != "user", others))
        self._become([self.messages[place] for place in kept], [self.marks[place] for place in kept])

    def _become(self, messages: list[Message], marks: list[int]) -> None:
        self.messages, self.marks, self.measured = messages, marks, (0, 0)

    def tokens(self, framing: int) -> int:
        """No message is estimated twice, even if the model reports no usage."""
        count, known = self.measured
        total = (known if count else framing) + sum(map(tokens.in_message, self.messages[count:]))
        self.measured = len(self.messages), total
        return total

    def boundary(self, until: int) -> int:
        """The nearest place to cut at. Earlier runs go whole, and the last call of this one stays."""
        messages, latest = self.messages, len(self.messages) - 1
        while latest > self.task and is_request(messages[latest]):  # What steers the run is no step of it.
            latest -= 1
        until = max(min(until, latest), 0)
        while 0 < until < self.task and not isinstance(messages[until], UserMessage):
            until += 1
        while until > self.task and isinstance(messages[until], ToolMessage):
            until -= 1
        return self.task if until == self.task + 1 else until

    def is_changed_by(self, until: int, clip: int | None) -> bool:
        results = (each for each in self.messages[until:] if isinstance(each, ToolMessage))
        return until > 0 or (clip is not None and any(clipped(each.text, clip) != each.text for each in results))

    def cut(self, until: int, summary: str | None, clip: int | None) -> None:
        if self.keeps_all:
            return
        first: list[Message] = [UserMessage(_SUMMARY + summary, is_feedback=True)] if summary else []
        rest = self.messages[until:]
        if clip is not None:
            rest = [replace(m, text=clipped(m.text, clip)) if isinstance(m, ToolMessage) else m for m in rest]
        task = [*filter(is_request, self.messages[self.task : until])]
        marks = [0] * len(first) + [self.turns] * len(task) + self.marks[until:]
        self.task = len(first) + max(self.task - until, 0)
        self._become([*first, *task, *rest], marks)


def fitted(messages: Iterable[Message], each_may: int | None) -> list[Message]:
    """With each batch of results shortened to the room that it has."""
    kept: list[Message] = []
    for role, batch in groupby(messages, lambda each: each.role):
        together = list(batch)
        kept += _shared(together, each_may) if role == "tool" and each_may else together
    return kept


def _shared(answers: list[Message], each_may: int) -> list[Message]:
    """The short ones stay whole, and the long ones share what room is left."""
    room, limit = _RESULTS_IN_A_BATCH * each_may, each_may
    for done, size in enumerate(sorted(len(each.text) for each in answers)):
        if size > (limit := min(each_may, room // (len(answers) - done))):
            return [replace(each, text=clipped(each.text, limit)) for each in answers]
        room -= size
    return answers


def clipped(text: str, limit: int) -> str:
    if len(text) <= limit or (len(text) <= limit + 80 and text.endswith(" characters.]")):
        return text
    return f"{text[:limit]}\n[Cut: these are the first {limit:,} of {len(text):,} characters.]"
