"""Dead letters: mail that could not be handled, kept with its cause until someone retries or drops it."""

from collections.abc import Iterator

from pydantic import BaseModel
from pydantic_core import to_json

from trouper.actors.kernel.behavior import Decision, Fact, Refuse
from trouper.bus import envelope
from trouper.bus.address import Address
from trouper.bus.mail import Note, Reply
from trouper.bus.streams import Stored
from trouper.values import digest


class DeadLetter(BaseModel, frozen=True, ser_json_bytes="base64"):
    id: str
    to: Address
    kind: str
    """What the mail was: a `task`, a `message`, or one of Trouper's own."""
    mail_id: str
    run_id: str | None
    """The run that failed with it, if there is one."""
    cause: str
    traceback: str | None
    attempts: int
    time: float
    original: bytes
    """As it was published, or as JSON if it came from Trouper."""


class MailRefused(Fact, frozen=True):
    type = "mail.error"
    id: str
    dead_letter: str
    error: str


def topic(id: str) -> str:
    return f"dead.{id}"


def letter_id(of_run: str) -> str:
    return digest(of_run)


def bury(refusal: Refuse, to: Address, now: float, source: Stored | None) -> Iterator[Decision]:
    mail, error, attempts, traceback, run_id = refusal
    id = letter_id(run_id) if run_id else digest(f"{to} {mail.id} {source and source.seq}")
    is_ours = source is None or (mail.body and source.data.startswith(envelope.MARK))
    letter = DeadLetter(
        id=id,
        to=to,
        kind=mail.kind,
        mail_id=mail.id,
        run_id=run_id,
        cause=str(error),
        traceback=traceback,
        attempts=attempts,
        time=now,
        original=source.data if source and not is_ours else to_json(mail.body),
    )
    yield Note(topic(id), letter.model_dump())
    yield MailRefused(run_id=run_id, id=mail.id, dead_letter=id, error=letter.cause)
    if mail.reply_to:
        yield Reply(mail.reply_to, {"id": mail.id, "status": "failed", "output": None, "error": letter.cause})
