"""What all commands share: options, the event loop, and one message instead of a traceback."""

import inspect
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


def asynchronous(command: AsyncCommand) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        import asyncio

        from trouper.loops import new_loop

        output.show_logs()
        try:
            with asyncio.Runner(loop_factory=new_loop) as runner:
                runner.run(command(**arguments))
        except TrouperError as error:
            fail(str(error))

    return run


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
