"""The far end of `isolation`: a process that makes one call at a time.

Its arguments are a socket to the worker, a pipe that closes when the worker dies, and the worker's import path.
"""

import asyncio
import inspect
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Awaitable
from typing import Any

import msgpack

UNGUARDED = (
    "An isolated tool's module starts work when it is imported, and the tool's process has to import it. "
    'Put that under `if __name__ == "__main__":`.'
)
importing = threading.Event()
_sending = threading.Lock()
_worker: list[socket.socket] = []


def send_progress(progress: object) -> None:
    _send("progress", progress)


def _send(kind: str, value: object) -> None:
    with _sending:
        _worker[0].sendall(msgpack.packb((kind, value)))


def _die_with_the_worker(channel: int, lifeline: int) -> None:
    """A process does the watching, since a thread would not run while a call holds the interpreter."""
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _load(sent: bytes) -> Any:
    importing.set()
    try:
        return pickle.loads(sent)
    finally:
        importing.clear()


def _call(sent: bytes, loop: asyncio.Runner) -> tuple[str, object]:
    from pydantic_core import to_json

    from trouper.errors import UsageError, explain
    from trouper.values import plain

    try:
        result = _load(sent)()
        result = loop.run(_awaited(result)) if inspect.isawaitable(result) else result
    except BaseException as error:  # noqa: BLE001 - The model is told.
        return "raised", explain(error)
    try:
        return "result", to_json(plain(result, "its result"))
    except UsageError as error:
        return "refused", f"it ran, but {error}"


def serve(channel: int) -> None:
    os.set_inheritable(channel, False)
    _worker.append(socket.socket(fileno=channel))
    with asyncio.Runner() as loop:
        for sent in msgpack.Unpacker(_worker[0].makefile("rb", buffering=0), read_size=2**20, max_buffer_size=0):
            outcome = _call(sent, loop)
            sys.stdout.flush()
            _send(*outcome)


if __name__ == "__main__":
    _die_with_the_worker(int(sys.argv[1]), int(sys.argv[2]))
    sys.path[:] = sys.argv[3:]
    from trouper.actors.tools import isolate  # Calls refer to `send_progress` by that name.

    isolate.serve(int(sys.argv[1]))
