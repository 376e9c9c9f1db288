"""What actors receive and send."""

from typing import Any, NamedTuple

from trouper.bus.address import Address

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


class Reply(NamedTuple):
    """JSON for whoever listens on a plain subject."""

    subject: str
    body: dict[str, Any]


class DeadLetter(NamedTuple):
    """Mail that could not be handled, and why."""

    id: str
    to: Address
    cause: str
    time: float
    original: bytes


class Outbox(NamedTuple):
    letters: list[Letter]
    replies: list[Reply]
    dead: list[DeadLetter]


class Position(NamedTuple):
    """Names one message in an actor's mailbox."""

    lane: str
    seq: int
