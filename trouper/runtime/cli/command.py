"""What all commands share: options, the event loop, and one message instead of a traceback."""

import inspect
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Annotated, Any, NoReturn

import typer

from trouper.errors import TrouperError
from trouper.runtime.cli import output

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]
Url = Annotated[str | None, typer.Option(help="The broker. By default NATS_URL, else the project's own.")]
Namespace = Annotated[str | None, typer.Option(help="The first token of every subject. By default 'trouper'.")]
AsyncCommand = Callable[..., Coroutine[Any, Any, None]]


def fail(message: str) -> NoReturn:
    print(f"trouper: {output.as_text(message)}", file=sys.stderr)
    raise typer.Exit(1)


def json_option(text: str | None, option: str) -> object:
    from pydantic_core import from_json

    try:
        return None if text is None else from_json(text)
    except ValueError as error:
        fail(f"{option} is not JSON: {error}.")


def asynchronous(command: AsyncCommand) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        import asyncio

        from trouper.loops import new_loop

        output.show_logs()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Most commands have nothing to tidy up.
        try:
            with asyncio.Runner(loop_factory=new_loop) as runner:
                runner.run(command(**arguments))
        except TrouperError as error:
            fail(str(error))

    return run


def stoppable(command: AsyncCommand) -> Callable[..., None]:
    """SIGINT or SIGTERM cancels the command, and a second signal ends the process at once."""

    @wraps(command)
    async def run(**arguments: Any) -> None:
        import asyncio

        def on_signal(number: int, _: object) -> None:
            if signals:
                os._exit(128 + number)
            signals.append(number)
            task.get_loop().call_soon_threadsafe(task.cancel)

        signals: list[int] = []
        task = asyncio.create_task(command(**arguments))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        try:
            await task
        except asyncio.CancelledError:
            raise typer.Exit(128 + signals[0]) from None

    return asynchronous(run)


async def until_signalled(seconds: float | None = None) -> bool:
    """For commands whose normal end is a signal."""
    import asyncio

    try:
        await asyncio.wait([asyncio.Future()], timeout=seconds)
    except asyncio.CancelledError:
        if task := asyncio.current_task():
            task.uncancel()
        return True
    return False


def with_client(command: AsyncCommand) -> Callable[..., None]:
    """Pass a connected client as the first argument, and add the options that say where to connect."""

    @wraps(command)
    async def connected(url: str | None, namespace: str | None, **arguments: Any) -> None:
        from trouper.runtime.connecting import connect

        async with connect(url, namespace=namespace) as client:
            await command(client, **arguments)

    _, *own = inspect.signature(command).parameters.values()
    where = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in (("url", Url), ("namespace", Namespace))
    ]
    connected.__dict__["__signature__"] = inspect.Signature([*own, *where])
    connected.__annotations__ = {each.name: each.annotation for each in (*own, *where)}
    return asynchronous(connected)
