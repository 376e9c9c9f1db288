"""Tasks as other programs publish them: plain text, or a JSON object."""

from typing import NamedTuple

from pydantic_core import from_json

from trouper.bus.address import encode
from trouper.bus.lanes import TASK
from trouper.bus.mail import Mail
from trouper.bus.streams import Stored
from trouper.bus.subjects import Subjects
from trouper.errors import UsageError

INTERNAL_FIELDS = frozenset({"parent", "depth", "group", "batch", "retry_of"})  # They name other people's runs.


class Opened(NamedTuple):
    """Mail, or as much of it as could be made out, with what is wrong."""

    mail: Mail
    fault: str | None = None


def unnamed(stored: Stored) -> Mail:
    """An id that every worker derives alike, and that a recreated stream does not repeat."""
    return Mail(TASK, f"{int(stored.time)}-{stored.seq}", {})


def parse_task(stored: Stored, subjects: Subjects) -> Opened:
    mail = unnamed(stored)
    try:
        text = stored.data.decode("utf-8-sig")
    except UnicodeError:
        return Opened(mail, "The task is not UTF-8. Publish text, or a JSON object with an `input`.")
    if not text.lstrip().startswith("{"):
        return Opened(mail._replace(body={"input": text}))
    try:
        body = from_json(text)
    except ValueError as error:
        return Opened(mail, f'The task begins with "{{" but is not valid JSON: {error}.')

    reply_to, id = body.pop("reply_to", None), body.pop("id", None)
    if reply_to is not None and not subjects.may_reply_to(reply_to):
        fault = f"`reply_to` must be a plain subject of your own, without wildcards, not {reply_to!r:.80}."
        return Opened(mail, fault)
    mail = mail._replace(body=body, reply_to=reply_to)
    if internal := body.keys() & INTERNAL_FIELDS:
        return Opened(mail, f"Only Trouper may set `{min(internal)}` in a task.")
    if id is None:
        return Opened(mail)
    id = str(id) if type(id) is int else id
    try:
        encode(id, "id")
    except UsageError as error:
        return Opened(mail, str(error))
    return Opened(mail._replace(id=id))
