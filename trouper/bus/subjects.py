"""Every subject and stream name, in one place."""

import re
from typing import Any

from trouper.bus.address import Address, check_name
from trouper.bus.lanes import TASK, TASK_LANES, family

MAX_QUEUED_TASKS = 1_000_000
_MAX_CONSUMERS = 100_000  # Newer servers allow only 1,000 unless told.
_TOKEN = r"[^ .*>\x00-\x1f\x7f\ufffd]+"  # U+FFFD is what bytes that are not UTF-8 have become.
_LITERAL = re.compile(rf"{_TOKEN}(\.{_TOKEN})*")
_OURS = (*TASK_LANES, "mail", "bell", "journal", "note", "blob", "event", "worker")


def is_literal(subject: str) -> bool:
    """Whether reading by this subject gives its messages and no others."""
    return _LITERAL.fullmatch(subject) is not None


class Subjects:
    def __init__(self, namespace: str) -> None:
        self.namespace = check_name(namespace, "namespace")
        self.task_stream = f"{namespace}_tasks"
        self.mail_stream = f"{namespace}_mail"
        self.journal_stream = f"{namespace}_journal"
        self.note_stream = f"{namespace}_notes"
        self.blob_stream = f"{namespace}_blobs"
        self.restore_mark = f"{namespace}_restoring"  # An empty stream, which outlives a restore that is killed.

    def streams(self) -> list[dict[str, Any]]:
        ns = self.namespace
        bell = {"src": f"{ns}.mail.>", "dest": f"{ns}.bell.>", "headers_only": True}
        queue = {"retention": "workqueue", "max_consumers": _MAX_CONSUMERS}
        tasks = [f"{ns}.{lane}.>" if lane == TASK else f"{ns}.{lane}.*.>" for lane in TASK_LANES]
        streams: list[dict[str, Any]] = [
            {"name": self.task_stream, "subjects": tasks, **queue, "max_msgs": MAX_QUEUED_TASKS},
            {"name": self.mail_stream, "subjects": [f"{ns}.mail.>"], **queue, "republish": bell},
            {"name": self.note_stream, "subjects": [f"{ns}.note.>"], "max_msgs_per_subject": 1},
            {"name": self.journal_stream, "subjects": [f"{ns}.journal.>"]},
            {"name": self.blob_stream, "subjects": [f"{ns}.blob.>"]},
        ]
        # The broker's default, when full, is to delete the oldest messages without a word.
        return [{"storage": "file", "discard": "new", **stream} for stream in streams]

    def stream_of(self, lane: str) -> str:
        return self.task_stream if family(lane) == TASK else self.mail_stream

    def stream_holding(self, subject: str) -> str:
        kind = subject.split(".", 2)[1]
        return {"journal": self.journal_stream, "note": self.note_stream}.get(kind) or self.stream_of(kind)

    def open_tasks(self, name: str) -> str:
        """Where other programs publish tasks that have no session."""
        return f"{self.namespace}.task.{name}"

    def lane(self, lane: str, to: Address) -> str:
        lane, _, spelling = lane.partition(" ")
        return f"{self.namespace}.{'' if lane in TASK_LANES else 'mail.'}{lane}.{to.name}.{spelling or to.key}"

    def parts(self, subject: str) -> tuple[str, str, str]:
        """The lane, the name and the key in a subject of mail, or of a journal. A task may have no key."""
        lane, name, *key = subject.partition(".")[2].removeprefix("mail.").split(".", 2)
        return lane, name, "".join(key)

    def bells(self, of: Address) -> str:
        """The broker rings these once it has stored mail."""
        return f"{self.namespace}.bell.*.{of.name}.{of.key}"

    def journal(self, of: Address) -> str:
        return f"{self.namespace}.journal.{of.name}.{of.key}"

    def event(self, of: Address, type: str) -> str:
        return f"{self.namespace}.event.{of.name}.{of.key}.{type}"

    def note(self, topic: str) -> str:
        return f"{self.namespace}.note.{topic}"

    def blob(self, name: str) -> str:
        return f"{self.namespace}.blob.{name}"

    def offers(self, worker: str) -> str:
        return f"{self.namespace}.worker.offer.{worker}"

    def roll_call(self, name: str | None = None) -> str:
        return f"{self.namespace}.worker.hosting.{name}" if name else f"{self.namespace}.worker.all"

    def may_reply_to(self, subject: object) -> bool:
        """A sender must not be able to aim a worker at the broker's API or at a journal."""
        if not isinstance(subject, str) or len(subject) > 500 or not is_literal(subject):
            return False
        return not subject.startswith(("$", *(f"{self.namespace}.{ours}." for ours in _OURS)))
