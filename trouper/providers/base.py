"""What an agent needs of a model: one attempt at a reply, and when to make another."""

import asyncio
import itertools
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from trouper.errors import ModelError, UsageError
from trouper.providers.messages import Message, Reply, Request, ToolSchema, UserMessage

_LONGEST_PAUSE = 120


@runtime_checkable
class _Tool(Protocol):
    @property
    def spec(self) -> ToolSchema: ...


class LanguageModel(ABC):
    name: str
    retries: int = 0

    @abstractmethod
    async def attempt(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        """Ask once, passing text to `on_text` as it comes. Raises `ModelError`."""

    def check(self) -> None:  # noqa: B027
        """Raise `UsageError` if no call could succeed, for want of a key, say."""

    def pause_after(self, error: ModelError, failures: int) -> float | None:
        """How long to wait after so many failures in a row, or None to give up."""
        if not error.transient or failures > self.retries:
            return None
        if error.retry_after is not None:
            return max(error.retry_after, 0) if error.retry_after <= _LONGEST_PAUSE else None
        return min(0.25 * (1 << failures), 8) * random.uniform(0.75, 1)

    async def complete(
        self, messages: str | Sequence[Message], *, tools: Sequence[ToolSchema | _Tool] = (), instructions: str = ""
    ) -> Reply:
        """One reply, with retries. Nothing is stored and no broker is involved."""
        if not all(isinstance(each, ToolSchema | _Tool) for each in tools):
            raise UsageError("`complete` takes tools made by @tool. Write tools=[tool(function)].")
        schemas = [each if isinstance(each, ToolSchema) else each.spec for each in tools]
        request = Request([UserMessage(messages)] if isinstance(messages, str) else messages, schemas, instructions)
        failures = itertools.count(1)
        while True:
            try:
                return await self.attempt(request)
            except ModelError as error:
                if (pause := self.pause_after(error, next(failures))) is None:
                    raise
            await asyncio.sleep(pause)
