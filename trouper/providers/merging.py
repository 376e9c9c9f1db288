"""Giving identical requests one reply."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from cachetools import TTLCache
from pydantic_core import to_json

from trouper.errors import ModelError
from trouper.providers.messages import Reply, Request, Usage
from trouper.values import digest

_REMEMBERED = 1024
# Each run has its own.
_CALL_IDS: Any = {"messages": {"__all__": {"call_id": True, "tool_calls": {"__all__": {"id"}}}}}


class Merger:
    def __init__(self, seconds: float) -> None:
        self._replies: TTLCache[str, Reply] = TTLCache(_REMEMBERED, seconds)
        self._in_flight: dict[tuple[object, str], asyncio.Future[Reply | ModelError | None]] = {}

    async def share(self, place: int, request: Request, ask: Callable[[], Awaitable[Reply]]) -> Reply:
        """Only the one that asks pays. If it is cancelled, one of those that waited asks instead."""
        key, loop = f"{place} {digest(to_json(request, exclude=_CALL_IDS).decode())}", asyncio.get_running_loop()
        outcome: Reply | ModelError | None = self._replies.get(key)
        while outcome is None and (flight := self._in_flight.get((loop, key))):
            outcome = await asyncio.shield(flight)
        if isinstance(outcome, ModelError):
            raise ModelError.of_kind(outcome.kind)(
                str(outcome), transient=outcome.transient, retry_after=outcome.retry_after, unsent=True
            )
        if outcome:
            return replace(outcome, usage=Usage())
        flight = self._in_flight[loop, key] = loop.create_future()
        try:
            outcome = self._replies[key] = await ask()
            return outcome
        except ModelError as error:
            outcome = error
            raise
        finally:
            del self._in_flight[loop, key]
            flight.set_result(outcome)
