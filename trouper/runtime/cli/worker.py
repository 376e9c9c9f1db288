"""`trouper worker`: one process, or several under a supervisor."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from trouper.errors import TrouperError
from trouper.runtime.cli import output
from trouper.runtime.cli.command import Namespace, Url, fail, stoppable, until_signalled

if TYPE_CHECKING:
    from socket import socket

    from trouper.actors.supervisor.restarts import Policy
    from trouper.runtime.settings import Settings
    from trouper.runtime.worker import Worker

_EXIT_WAIT = 5
_DRAINING = "Draining. Signal again to stop at once."


def worker(
    app: Annotated[str, Argument(help="A Python file, or a module's name.")],
    only: Annotated[list[str] | None, Option(metavar="NAME", help="Host only this. Repeat it for more.")] = None,
    concurrency: Annotated[int | None, Option(help="Runs and calls at once, in each process. By default 100.")] = None,
    drain_timeout: Annotated[
        float | None, Option(help="Seconds for calls to finish on SIGTERM. By default 30.")
    ] = None,
    processes: Annotated[int | None, Option(min=1, max=1024, help="Run so many, and restart those that die.")] = None,
    strategy: Annotated[Literal["one_for_one", "one_for_all"], Option(help="Which to restart.")] = "one_for_one",
    restarts: Annotated[int, Option(min=0, help="Exit with 1 after so many restarts in five minutes.")] = 60,
    health: Annotated[str | None, Option(metavar="HOST:PORT", help="Serve /healthz and /readyz here.")] = None,
    url: Url = None,
    namespace: Namespace = None,
    supervisor: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Host the agents, workflows, toolsets, supervisors, subscriptions and actors at the top level of a file."""
    from trouper.actors.supervisor.restarts import Policy
    from trouper.runtime.app import load
    from trouper.runtime.processes import stop_with_supervisor
    from trouper.runtime.settings import Settings
    from trouper.runtime.worker import Worker

    names = [name for each in only or () for name in each.split(",")]
    channel = None if supervisor is None else stop_with_supervisor(supervisor)
    try:
        if processes:
            given = {"url": url, "namespace": namespace, "concurrency": concurrency, "drain_timeout": drain_timeout}
            policy = Policy.of(strategy=strategy, restarts=restarts, within=300, backoff=0.1, max_backoff=2)
            arguments = [app, *(f"--only={name}" for name in names)]
            return _supervise(
                arguments=arguments,
                given=given,
                settings=Settings.load(**given),
                count=processes,
                policy=policy,
                health=health,
            )
        hosted, lifespan = load(app, names)  # Before there is a loop, as the app may start one of its own.
        made = Worker(
            *hosted,
            lifespan=lifespan,
            concurrency=concurrency,
            drain_timeout=drain_timeout,
            url=url,
            namespace=namespace,
        )
    except TrouperError as error:
        fail(str(error))
    # With thousands of runs in memory, the collector's default pace takes half of the CPU.
    gc.freeze()
    gc.set_threshold(50_000, 20, 50)
    return _work(worker=made, health=health, channel=channel)


@stoppable
async def _work(worker: "Worker", health: str | None, channel: "socket | None") -> None:
    import asyncio

    from trouper.loops import cancel
    from trouper.runtime.processes import report_to_supervisor

    async with AsyncExitStack() as stack:
        await _serve_probes(stack, health, lambda: worker.is_ready)
        await stack.enter_async_context(worker)
        if channel:
            stack.push_async_callback(
                cancel, [asyncio.create_task(report_to_supervisor(channel, lambda: worker.is_ready))]
            )
        output.say(f"Worker {worker.id} is ready. It hosts {', '.join(worker.kinds)}.")
        await until_signalled()
        output.note(f"Worker {worker.id} is draining." if channel else _DRAINING)
    # A tool that ignores cancellation would keep the loop from closing.
    last_resort = threading.Timer(_EXIT_WAIT, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


@stoppable
async def _supervise(
    arguments: list[str],
    given: dict[str, object],
    settings: "Settings",
    count: int,
    policy: "Policy",
    health: str | None,
) -> None:
    """The app is never imported here, so nothing that it does can take the supervisor down."""
    import asyncio

    from trouper.actors.kernel import dead
    from trouper.loops import cancel
    from trouper.runtime.broker import open_bus
    from trouper.runtime.processes import Processes
    from trouper.runtime.settings import VARIABLES

    # A command line is there for all to see, and the URL may hold a secret.
    environment = os.environ | {VARIABLES[name]: str(value) for name, value in given.items() if value is not None}
    command = [sys.executable, "-m", "trouper", "worker", *arguments, "--supervisor"]
    drain = settings.drain_timeout + 2 * _EXIT_WAIT
    processes = Processes(command, environment, policy, silence=4 * settings.grace, drain=drain)
    async with AsyncExitStack() as stack:
        bus = await stack.enter_async_context(open_bus(settings))  # An embedded broker stays up between restarts.
        await _serve_probes(stack, health, processes.is_ready)
        supervising = asyncio.create_task(processes.supervise(count, partial(bus.notes.count, dead.topic("*"))))
        try:
            await asyncio.shield(supervising)
        except asyncio.CancelledError:
            output.note(_DRAINING)
            await cancel([supervising])


async def _serve_probes(stack: AsyncExitStack, address: str | None, is_ready: Callable[[], bool]) -> None:
    if address:
        from trouper.runtime.broker.embedded import parse_address
        from trouper.runtime.probes import serve_probes

        output.note(
            f"Probes are served at {await stack.enter_async_context(serve_probes(*parse_address(address), is_ready))}."
        )
