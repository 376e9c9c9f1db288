"""Event loops, and resources that live as long as one does."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop of Trouper's own: uvloop, on the platforms that have it."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


async def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel tasks and wait until they have ended."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def is_being_cancelled() -> bool:
    """False in a task whose own code raised `CancelledError`, as by awaiting something cancelled."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def within(seconds: float | None, waiting: Awaitable[object]) -> bool:
    """Wait at most so long, and say whether that was enough."""
    try:
        async with asyncio.timeout(seconds):
            await waiting
    except TimeoutError:
        return False
    return True


class PerLoop(Generic[K, T]):
    """One resource for each loop and key, opened on first use and closed when the loop shuts down."""

    def __init__(self, open_resource: Callable[[K], AbstractAsyncContextManager[T]]) -> None:
        self._open_resource = open_resource
        self._locks: dict[tuple[object, K], asyncio.Lock] = {}
        self._held: dict[tuple[object, K], tuple[T, AsyncGenerator[T]]] = {}

    async def get(self, key: K) -> T:
        place = (asyncio.get_running_loop(), key)
        if place not in self._held:
            async with self._locks.setdefault(place, asyncio.Lock()):
                if place not in self._held:
                    holder = self._hold(place)
                    self._held[place] = (await anext(holder), holder)
        return self._held[place][0]

    async def _hold(self, place: tuple[object, K]) -> AsyncGenerator[T]:
        # A loop closes its suspended generators as it shuts down, which is the only hook it offers.
        async with self._open_resource(place[1]) as resource:
            try:
                yield resource
            finally:
                del self._held[place], self._locks[place]
