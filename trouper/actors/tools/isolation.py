"""Running a call in a process of its own, which can really be stopped. Idle processes are kept for the next call."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import cloudpickle
import msgpack
from pydantic_core import from_json

from trouper.actors.tools.progress import Progress
from trouper.environment import without_secrets
from trouper.errors import UsageError, explain, how_it_ended
from trouper.loops import PerLoop, cancel

_MOST_PROCESSES = max(16, 4 * (os.cpu_count() or 1))
_FAR_END = str(Path(__file__).with_name("isolate.py"))
_MOST_IDLE = os.cpu_count() or 1


class Died(Exception):
    """The process ended in the middle of a call."""


class Raised(Exception):
    """The tool raised. The text is its error's."""


class Isolate:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        lifeline: int,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._lifeline = lifeline
        self._is_in_call = False
        self._reaper = asyncio.create_task(self._reap())

    @classmethod
    async def start(cls) -> Self:
        ours, theirs = socket.socketpair()
        watched, lifeline = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", _FAR_END, str(theirs.fileno()), str(watched), *sys.path),
                env=without_secrets(),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), watched),
                start_new_session=True,
            )
            return cls(process, *await asyncio.open_unix_connection(sock=ours), lifeline)
        except BaseException:
            ours.close()
            os.close(lifeline)
            raise
        finally:
            theirs.close()
            os.close(watched)

    @property
    def is_reusable(self) -> bool:
        return not self._is_in_call and self._process.returncode is None

    async def call(self, function: Callable[[], Any], on_progress: Callable[[Progress], None] | None = None) -> Any:
        """What `function` returns there, as plain JSON. If this is cancelled, the process is of no further use."""
        try:
            sent = msgpack.packb(cloudpickle.dumps(function))
        except UsageError:
            raise
        except Exception as error:  # noqa: BLE001 - Pickling runs the user's code.
            raise UsageError(
                f"it cannot be sent to another process ({explain(error)}). Define it at the top level of a module."
            ) from None
        self._is_in_call, replies = True, msgpack.Unpacker(max_buffer_size=0)
        with suppress(ConnectionError):
            self._writer.write(sent)
            while data := await self._reader.read(2**20):
                replies.feed(data)
                for kind, value in replies:
                    if kind != "progress":
                        self._is_in_call = False
                        if kind == "result":
                            return from_json(value)
                        raise Raised(value) if kind == "raised" else UsageError(value)
                    if on_progress:
                        on_progress(Progress(*value))
        raise Died(how_it_ended(await self._process.wait()))

    async def _reap(self) -> None:
        """What it has forked holds the socket open, and would keep the call from ending."""
        await self._process.wait()
        self._kill_group()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def kill(self) -> None:
        """With whatever it has started."""
        if not self._reaper.done() or self._reaper.cancelled():
            self._kill_group()
        os.close(self._lifeline)
        self._writer.transport.abort()
        await self._process.wait()
        await cancel([self._reaper])


class Pool:
    def __init__(self) -> None:
        self._room = asyncio.Semaphore(_MOST_PROCESSES)
        self._idle: list[Isolate] = []

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[Isolate]:
        async with self._room:
            while self._idle and not self._idle[-1].is_reusable:
                await self._idle.pop().kill()
            isolate = self._idle.pop() if self._idle else await Isolate.start()
            try:
                yield isolate
            finally:
                if isolate.is_reusable and len(self._idle) < _MOST_IDLE:
                    self._idle.append(isolate)
                else:
                    await isolate.kill()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().kill()


@asynccontextmanager
async def _open_pool(_: None) -> AsyncIterator[Pool]:
    if os.name != "posix":
        raise UsageError('isolation="process" needs Linux or macOS.')
    pool = Pool()
    try:
        yield pool
    finally:
        await pool.close()


pools = PerLoop(_open_pool)
