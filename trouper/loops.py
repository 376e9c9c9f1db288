"""Event loops, and resources that live as long as one does."""

import asyncio
import concurrent.futures
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from contextvars import Context, copy_context
from typing import Any, Generic, TypeVar

from trouper.errors import explain

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def new_loop() -> asyncio.AbstractEventLoop:
    """A loop of Trouper's own: uvloop, on the platforms that have it."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel tasks and wait until they have ended."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def is_being_cancelled() -> bool:
    """False in a task whose own code raised `CancelledError`, as by awaiting something cancelled."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def streamed(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


async def each_of(
    items: Iterable[T] | AsyncIterable[T], work: Callable[[T], Awaitable[object]], at_once: int = 64
) -> None:
    """Work through a stream of any length, never more than so many items ahead of the oldest. An error ends it."""
    running: deque[asyncio.Future[object]] = deque()
    try:
        async for item in streamed(items):
            if len(running) >= at_once:
                await running.popleft()
            running.append(asyncio.ensure_future(work(item)))
        while running:
            await running.popleft()
    finally:
        await cancel(running)


async def within(seconds: float | None, waiting: Awaitable[object]) -> bool:
    """Wait at most so long, and say whether that was enough."""
    try:
        async with asyncio.timeout(seconds):
            await waiting
    except TimeoutError:
        return False
    return True


class PerLoop(Generic[K, T]):
    """One resource for each loop and key, opened on first use.

    A task holds it open until it is cancelled, which `asyncio.run` does as it ends.
    """

    def __init__(self, open_resource: Callable[[K], AbstractAsyncContextManager[T]]) -> None:
        self._open_resource = open_resource
        self._held: dict[tuple[object, K], tuple[asyncio.Future[T], asyncio.Task[None]]] = {}

    async def get(self, key: K) -> T:
        loop = asyncio.get_running_loop()
        if (loop, key) not in self._held:
            opening: asyncio.Future[T] = loop.create_future()
            self._held[loop, key] = opening, loop.create_task(self._hold(key, opening), context=Context())
        opened, _ = self._held[loop, key]
        return opened.result() if opened.done() else await asyncio.shield(opened)

    async def _hold(self, key: K, opened: asyncio.Future[T]) -> None:
        try:
            async with self._open_resource(key) as resource:
                opened.set_result(resource)
                await asyncio.Future()
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)
        finally:
            opened.cancel()
            del self._held[opened.get_loop(), key]


def in_thread(invoke: Callable[[], Any]) -> asyncio.Future[Any]:
    """A thread of its own: a pool would make tools queue behind one that hangs, and hold up the exit."""
    done: concurrent.futures.Future[Any] = concurrent.futures.Future()
    done.set_running_or_notify_cancel()

    def work() -> None:
        try:
            done.set_result(invoke())
        except BaseException as error:  # noqa: BLE001 - Raised again on the loop.
            done.set_exception(RuntimeError(explain(error)) if isinstance(error, StopIteration) else error)

    threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
    return asyncio.wrap_future(done)
