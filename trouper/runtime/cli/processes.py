"""The commands that own a process: `trouper worker` and `demo`."""

import gc
import os
import threading
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, Namespace, Url, fail, stoppable, until_signalled

if TYPE_CHECKING:
    from trouper.runtime.worker import Worker

_EXIT_WAIT = 5


def worker(
    app: Annotated[str, Argument(help="A Python file, or a module's name.")],
    only: Annotated[list[str] | None, Option(metavar="NAME", help="Host only this. Repeat it for more.")] = None,
    concurrency: Annotated[int | None, Option(help="How many runs and calls at once. By default 100.")] = None,
    drain_timeout: Annotated[
        float | None, Option(help="Seconds for calls to finish on SIGTERM. By default 30.")
    ] = None,
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Host the agents, toolsets and actors at the top level of a file."""
    from trouper.errors import TrouperError
    from trouper.runtime.app import load
    from trouper.runtime.worker import Worker

    try:  # Before there is a loop, as the app may start one of its own while it is imported.
        hosted, lifespan = load(app, [name for each in only or () for name in each.split(",")])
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
    _work(worker=made)


@stoppable
async def _work(worker: "Worker") -> None:
    async with worker:
        output.say(f"Worker {worker.id} is ready. It hosts {', '.join(worker.kinds)}.")
        await until_signalled()
        output.note("Draining. Signal again to stop at once.")
    # A tool that ignores cancellation would keep the loop from closing.
    last_resort = threading.Timer(_EXIT_WAIT, os._exit, [0])
    last_resort.daemon = True
    last_resort.start()


@stoppable
async def demo(
    model: Annotated[str | None, Option(help="A real model, such as openai:gpt-4o-mini, for the scripted one.")] = None,
    runs: Annotated[int | None, Option(min=1, max=10_000, help="By default 60, or 12 with a real model.")] = None,
    as_json: Json = False,
) -> None:
    """Start workers, submit a batch, kill a worker, and count what happened. It needs no key."""
    from trouper.runtime.demo.show import show

    await show(model, runs or (12 if model else 60), as_json=as_json)
