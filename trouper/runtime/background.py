"""A loop on a thread of its own, for callers that are not async. It works where a loop already runs."""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from trouper.errors import UsageError
from trouper.loops import cancel, new_loop

T = TypeVar("T")
_THREAD = "trouper-loop"
_iterating: set[AsyncGenerator[Any]] = set()
_waited_for: set[asyncio.Task[Any]] = set()
_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process, since a fork takes no threads along.


def _loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = _start()
        return _loops[os.getpid()]


def _start() -> asyncio.AbstractEventLoop:
    loop, stopping, pid = new_loop(), asyncio.Event(), os.getpid()

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stopping.wait())

    def stop() -> None:
        if os.getpid() == pid:
            # While the broker can still hear that their runs are cancelled.
            asyncio.run_coroutine_threadsafe(
                cancel(each for each in _waited_for if each.get_loop() is loop), loop
            ).result()
            while _iterating:
                _close(next(iter(_iterating)))
            loop.call_soon_threadsafe(stopping.set)
            thread.join(5)

    thread = threading.Thread(target=serve, name=_THREAD, daemon=True)
    thread.start()
    atexit.register(stop)
    return loop


def wait(work: Coroutine[Any, Any, T], meanwhile: Callable[[Future[Any]], None] = lambda _: None) -> T:
    """Run `work` to its end. Ctrl-C cancels it and waits for it to tidy up; a second does not wait."""
    loop = _loop()
    if threading.current_thread().name == _THREAD:
        work.close()
        raise UsageError("A blocking call inside an async tool would wait for itself. Await `arun` instead.")
    ended: Future[asyncio.Task[T]] = Future()
    tasks: list[asyncio.Task[T]] = []

    def begin() -> None:
        tasks.append(loop.create_task(work))
        _waited_for.add(tasks[0])
        tasks[0].add_done_callback(_waited_for.discard)
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(begin)
    try:
        meanwhile(ended)
        task = ended.result()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        ended.result()
        raise
    if task.cancelled() and not threading.main_thread().is_alive():
        raise SystemExit  # A daemon thread's quiet end, as the process exits.
    return task.result()


def feed(work: Callable[[AsyncGenerator[Any]], Coroutine[Any, Any, T]], items: Iterator[Any]) -> T:
    """`wait`, with `items` read in the caller's thread, to which a database's cursor may be bound."""
    wanted: SimpleQueue[Future[list[Any]] | None] = SimpleQueue()

    async def fed() -> AsyncGenerator[Any]:
        while True:
            wanted.put(future := Future[list[Any]]())
            if not (taken := await asyncio.wrap_future(future)):
                return
            yield taken[0]

    def serve(ended: Future[Any]) -> None:
        ended.add_done_callback(lambda _: wanted.put(None))
        for future in filter(Future.set_running_or_notify_cancel, iter(wanted.get, None)):
            try:
                future.set_result(list(islice(items, 1)))
            except Exception as error:  # noqa: BLE001 - `work` raises it.
                future.set_exception(error)

    return wait(work(fed()), serve)


def iterate(items: AsyncGenerator[T]) -> Generator[T]:
    async def take() -> list[T]:
        async for item in items:
            return [item]
        return []

    _iterating.add(items)
    try:
        while taken := wait(take()):
            yield taken[0]
    finally:
        _close(items)


def _close(items: AsyncGenerator[Any]) -> None:
    if items in _iterating:
        _iterating.remove(items)
        # The collector may come upon an abandoned stream in any thread, and another may still be reading it.
        if threading.current_thread().name != _THREAD and not items.ag_running:  # type: ignore[attr-defined]
            wait(items.aclose())
