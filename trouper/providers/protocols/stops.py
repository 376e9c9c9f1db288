"""Stop sequences, applied here too, since many models cannot be given any."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from trouper.providers.messages import Reply


class Stopper:
    def __init__(self, stops: Sequence[str], on_text: Callable[[str], None] | None) -> None:
        self._stops = re.compile("|".join(re.escape(each) for each in stops if each))
        self._reach = max(map(len, stops)) - 1
        self._on_text = on_text
        self._held = ""  # A stop may have begun in it.
        self._told = 0
        self._has_stopped = False

    def hear(self, text: str) -> None:
        if not self._has_stopped:
            text = self._held + text
            found = self._stops.search(text)
            end = found.start() if found else max(len(text) - self._reach, 0)
            self._held, self._has_stopped = text[end:], bool(found)
            self._tell(text[:end])

    def cut(self, reply: Reply) -> Reply:
        if self._has_stopped:
            return replace(reply, text=reply.text[: self._told], tool_calls=(), finish="stop", echo=None)
        self._tell(self._held)
        return reply

    def _tell(self, text: str) -> None:
        self._told += len(text)
        if text and self._on_text:
            self._on_text(text)
