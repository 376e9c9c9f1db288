"""The commands that own a process: `trouper broker` and `demo`."""

from typing import Annotated

from typer import Option

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, fail, stoppable, until_signalled


@stoppable
async def broker(
    listen: Annotated[str | None, Option(metavar="HOST:PORT", help="By default a free port on loopback.")] = None,
    as_json: Json = False,
) -> None:
    """Run the project's broker in the foreground, and say how to connect to it."""
    import asyncio
    import socket

    from trouper.runtime.broker.embedded import Embedded, parse_address
    from trouper.runtime.settings import Settings

    settings, wanted = Settings.load(), parse_address(listen) if listen else None
    embedded = Embedded(settings.home, settings.nats_server)
    endpoint = await asyncio.to_thread(embedded.join, wanted)
    if wanted and wanted not in ((endpoint.host, endpoint.port), (endpoint.host, 0)):
        fail(f"This project's broker already runs at {endpoint.host}:{endpoint.port}. Stop what uses it, and retry.")
    url = endpoint.url_at(socket.gethostname()) if endpoint.local_host != endpoint.host else endpoint.url
    if as_json:
        output.say_json({"url": url, "store": settings.home})
    else:
        output.say(f"The broker is ready, with its data in {settings.home}.")
        output.say(f"Commands in this project find it by themselves. Anywhere else:\n\n  export NATS_URL={url}\n")
    while not await until_signalled(1):
        if embedded.keeper and embedded.keeper.poll() is not None:
            fail(f"The broker has stopped. See {settings.home / 'broker.log'}.")
    if embedded.keeper:
        embedded.keeper.terminate()
        await asyncio.to_thread(embedded.keeper.wait)
    embedded.leave()


@stoppable
async def demo(
    model: Annotated[str | None, Option(help="A real model, such as openai:gpt-4o-mini, for the scripted one.")] = None,
    runs: Annotated[int | None, Option(min=1, max=10_000, help="By default 60, or 12 with a real model.")] = None,
    as_json: Json = False,
) -> None:
    """Start workers, submit a batch, kill a worker, and count what happened. It needs no key."""
    from trouper.runtime.demo.show import show

    await show(model, runs or (12 if model else 60), as_json=as_json)
