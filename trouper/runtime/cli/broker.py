"""`trouper broker`."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Option

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, fail, stoppable, until_signalled

if TYPE_CHECKING:
    from trouper.runtime.broker.embedded import Endpoint
    from trouper.runtime.settings import Settings

_SHARED = {"namespace", "lease", "grace"}  # The settings on which all workers must agree.


@stoppable
async def broker(
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="0.0.0.0:4222 admits other hosts. By default a free port on loopback."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the project's broker in the foreground, and say how to connect to it."""
    import asyncio

    from trouper.runtime.broker.embedded import Embedded, parse_address
    from trouper.runtime.settings import Settings

    settings, wanted = Settings.load(), parse_address(listen) if listen else None
    embedded = Embedded(settings.home, settings.nats_server)
    endpoint = await asyncio.to_thread(embedded.join, wanted)
    if wanted and wanted not in ((endpoint.host, endpoint.port), (endpoint.host, 0)):
        fail(f"This project's broker already runs at {endpoint.host}:{endpoint.port}. Stop what uses it, and retry.")
    _invite(endpoint, settings, as_json=as_json)
    while not await until_signalled(1):
        if embedded.keeper and embedded.keeper.poll() is not None:
            fail(f"The broker has stopped. See {settings.home / 'broker.log'}.")
    if embedded.keeper:
        embedded.keeper.terminate()
        await asyncio.to_thread(embedded.keeper.wait)
    embedded.leave()


def _invite(endpoint: "Endpoint", settings: "Settings", *, as_json: bool) -> None:
    from trouper.runtime.broker.addresses import reachable_at
    from trouper.runtime.settings import VARIABLES

    addresses = reachable_at(endpoint.host)
    url = endpoint.url_at(addresses[0]) if addresses else endpoint.url
    values = {"url": url} | settings.model_dump(include=_SHARED, exclude_defaults=True)
    variables = [f"{VARIABLES[key]}={shlex.quote(str(value))}" for key, value in values.items()]
    command = " ".join([*variables, "trouper worker app.py"])
    if as_json:
        output.say_json({"url": url, "store": settings.home, "command": command, "addresses": addresses})
        return
    output.say(f"The broker is ready, with its data in {settings.home}.")
    found = (
        "NATS_URL names another broker for this project." if settings.access else "Commands in this project find it."
    )
    if not addresses:
        exports = "".join(f"  export {each}\n" for each in variables)
        output.say(f"{found} Elsewhere on this host:\n\n{exports}")
        if endpoint.local_host != endpoint.host:
            output.say("This host has no address at which others could reach it.")
        return
    output.say(f"{found} On another host, with your app's file for app.py:\n\n  {command}\n")
    if others := addresses[1:]:
        output.say(f"If that host cannot reach {addresses[0]}, try {' or '.join(others)}.")
    output.say("The traffic is not encrypted, so keep it to a network that you trust.")
