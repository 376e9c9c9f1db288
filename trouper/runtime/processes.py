"""Several worker processes under one supervisor, which restarts them by the same policy as a `Supervisor` does runs.

Each has a socket to the supervisor. It says every second whether it is ready, and drains if the socket closes.
"""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from trouper.actors.supervisor.restarts import Policy
from trouper.errors import TrouperError, how_it_ended
from trouper.loops import cancel, within

log = logging.getLogger("trouper")
_READY, _NOT_READY = b"1", b"0"


class Processes:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], policy: Policy, *, silence: float, drain: float
    ) -> None:
        """`command` is given the socket's descriptor as a last argument."""
        self._command = command
        self._environment = environment
        self._policy = policy
        self._silence = silence
        self._drain = drain
        self._ready: set[int] = set()
        self._has_started = self._is_stopping = False

    def is_ready(self) -> bool:
        return bool(self._ready) and not self._is_stopping

    async def supervise(self, count: int, dead_letters: Callable[[], Awaitable[int]]) -> None:
        """Until it is cancelled, which drains them all. Raises once the budget of restarts is spent.

        A new dead letter refills the budget: work that kills its worker is being singled out, which takes restarts.
        """
        buried = await dead_letters()
        children = {asyncio.create_task(self._live(0)) for _ in range(count)}
        restarts: deque[float] = deque(maxlen=self._policy.restarts)
        try:
            while True:
                ended = (await asyncio.wait(children, return_when=asyncio.FIRST_COMPLETED))[0].pop()
                children.remove(ended)
                if not self._has_started:
                    raise TrouperError(f"{ended.result()} before any was ready.")
                with suppress(TimeoutError):
                    if buried != (buried := await asyncio.wait_for(dead_letters(), 1)):
                        restarts.clear()
                if (pause := self._policy.pause(restarts, time.monotonic())) is None:
                    raise TrouperError(f"{ended.result()}, and the budget of {self._policy} is spent.")
                restarts.append(time.monotonic())
                everyone = self._policy.strategy == "one_for_all"
                log.warning("%s. Restarting %s in %.1f s.", ended.result(), "them all" if everyone else "it", pause)
                if everyone:
                    await cancel(children)
                    children.clear()
                children |= {asyncio.create_task(self._live(pause)) for _ in range(count - len(children))}
        finally:
            self._is_stopping = True
            await cancel(children)

    async def _live(self, pause: float) -> str:
        """One process, from its start to a few words on how it ended."""
        await asyncio.sleep(pause)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *self._command,
                    str(theirs.fileno()),
                    env=self._environment,
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C must reach it once, through the supervisor.
                )
            ours.setblocking(False)
            listening = asyncio.create_task(self._listen(ours, process))
            try:
                code = await process.wait()
            finally:
                await self._stop(process)
                await cancel([listening])
                self._ready.discard(process.pid)
        return f"Process {process.pid} {how_it_ended(code)}"

    async def _listen(self, channel: socket.socket, process: asyncio.subprocess.Process) -> None:
        loop, patience = asyncio.get_running_loop(), None  # An app may take any time to import.
        try:
            while said := await asyncio.wait_for(loop.sock_recv(channel, 1024), patience):
                self._has_started, patience = True, self._silence
                (self._ready.add if said.endswith(_READY) else self._ready.discard)(process.pid)
        except TimeoutError:
            log.warning("Process %d has not answered for %g s.", process.pid, self._silence)
            process.kill()

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        with suppress(ProcessLookupError):
            if process.returncode is None:
                process.terminate()
                if not await within(self._drain, process.wait()):
                    process.kill()
        await process.wait()


def stop_with_supervisor(descriptor: int) -> socket.socket:
    """The supervisor's end counts as a signal: the first drains this process, and a second ends it."""
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)

    def wait() -> None:
        with suppress(OSError):
            channel.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()
    return channel


async def report_to_supervisor(channel: socket.socket, is_ready: Callable[[], bool]) -> None:
    while True:
        with suppress(OSError):  # It is gone, or frozen.
            channel.send(_READY if is_ready() else _NOT_READY, socket.MSG_DONTWAIT)
        await asyncio.sleep(1)
