"""Every subject and stream name, in one place."""

import re
from typing import Any

from trouper.bus.address import Address, check_name
from trouper.bus.lanes import TASK, family

MAX_QUEUED_TASKS = 1_000_000
_TOKEN = r"[^ .*>\x00-\x1f\x7f\ufffd]+"  # U+FFFD is what bytes that are not UTF-8 have become.
_LITERAL = re.compile(rf"{_TOKEN}(\.{_TOKEN})*")
_OURS = ("task", "mail", "bell", "journal", "dead", "event", "worker")


def is_literal(subject: str) -> bool:
    """Whether reading by this subject gives its messages and no others."""
    return _LITERAL.fullmatch(subject) is not None


class Subjects:
    def __init__(self, namespace: str) -> None:
        self.namespace = check_name(namespace, "namespace")
        self.task_stream = f"{namespace}_tasks"
        self.mail_stream = f"{namespace}_mail"
        self.journal_stream = f"{namespace}_journal"
        self.dead_stream = f"{namespace}_dead"
        self.blob_bucket = f"{namespace}_blobs"

    def streams(self) -> list[dict[str, Any]]:
        ns = self.namespace
        bell = {"src": f"{ns}.mail.>", "dest": f"{ns}.bell.>", "headers_only": True}
        queue = {"retention": "workqueue"}
        streams: list[dict[str, Any]] = [
            {"name": self.task_stream, "subjects": [f"{ns}.task.>"], **queue, "max_msgs": MAX_QUEUED_TASKS},
            {"name": self.mail_stream, "subjects": [f"{ns}.mail.>"], **queue, "republish": bell},
            {"name": self.journal_stream, "subjects": [f"{ns}.journal.>"]},
            {"name": self.dead_stream, "subjects": [f"{ns}.dead.>"], "max_msgs_per_subject": 1},
        ]
        # The broker's default, when full, is to delete the oldest messages without a word.
        return [{"storage": "file", "discard": "new", **stream} for stream in streams]

    def stream_of(self, lane: str) -> str:
        return self.task_stream if family(lane) == TASK else self.mail_stream

    def open_tasks(self, name: str) -> str:
        """Where other programs publish tasks that have no session."""
        return f"{self.namespace}.task.{name}"

    def lane(self, lane: str, to: Address) -> str:
        if lane == TASK:
            return f"{self.namespace}.task.{to.name}.{to.key}"
        return f"{self.namespace}.mail.{lane}.{to.name}.{to.key}"

    def bells(self, of: Address) -> str:
        """The broker rings these once it has stored mail."""
        return f"{self.namespace}.bell.*.{of.name}.{of.key}"

    def journal(self, of: Address) -> str:
        return f"{self.namespace}.journal.{of.name}.{of.key}"

    def event(self, of: Address, type: str) -> str:
        return f"{self.namespace}.event.{of.name}.{of.key}.{type}"

    def dead(self, id: str) -> str:
        return f"{self.namespace}.dead.{id}"

    def offers(self, worker: str) -> str:
        return f"{self.namespace}.worker.offer.{worker}"

    def roll_call(self, name: str | None = None) -> str:
        return f"{self.namespace}.worker.hosting.{name}" if name else f"{self.namespace}.worker.all"

    def may_reply_to(self, subject: object) -> bool:
        """A sender must not be able to aim a worker at the broker's API or at a journal."""
        if not isinstance(subject, str) or len(subject) > 500 or not is_literal(subject):
            return False
        return not subject.startswith(("$", *(f"{self.namespace}.{ours}." for ours in _OURS)))
