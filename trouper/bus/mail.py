"""What actors receive and send."""

from typing import Any, NamedTuple

from trouper.bus.address import Address
from trouper.bus.lanes import TIMER

WAKE = "wake"


class Mail(NamedTuple):
    """A message. A sender that tries again uses the same `id`, so that the receiver can drop the repeat."""

    kind: str
    id: str
    body: dict[str, Any]
    reply_to: str | None = None


class Letter(NamedTuple):
    """Mail on its way to an actor."""

    to: Address
    lane: str
    mail: Mail

    def at(self, time: float) -> "Letter":
        """A timer, which becomes this letter at that time."""
        return Letter(self.to, TIMER, Mail(TIMER, self.mail.id, Delayed(time, self.lane, self.mail)._asdict()))


class Delayed(NamedTuple):
    at: float
    lane: str
    mail: Mail


class Reply(NamedTuple):
    """JSON for whoever listens on a plain subject."""

    subject: str
    body: dict[str, Any]


class Note(NamedTuple):
    """The latest value on a topic, for whoever looks."""

    topic: str
    value: Any


class Outbox(NamedTuple):
    letters: list[Letter]
    replies: list[Reply]
    notes: list[Note]


class Position(NamedTuple):
    """Names one message in an actor's mailbox."""

    lane: str
    seq: int
