"""`trouper approvals`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, with_client

if TYPE_CHECKING:
    from trouper.runtime.client import Client

app = Typer(help="Decide on tool calls that wait for a person.", no_args_is_help=True)
RequestId = Annotated[str, Argument(metavar="REQUEST", help="As `approvals list` shows it.")]


@app.command("list")
@with_client
async def list_approvals(client: "Client", as_json: Json = False) -> None:
    """List the calls that wait."""
    requests = await client.approvals()
    if as_json:
        for request in requests:
            output.say_json(request)
        return
    rows = ((r.id, r.tool, "in doubt" if r.in_doubt else "approval", output.whole(r.arguments)) for r in requests)
    output.table(("REQUEST", "TOOL", "WHY", "ARGUMENTS"), rows, if_empty="Nothing waits for a decision.")


@app.command()
@with_client
async def approve(client: "Client", id: RequestId) -> None:
    """Let a call run, or run again if it is in doubt."""
    await client.approve(id)


@app.command()
@with_client
async def deny(
    client: "Client", id: RequestId, reason: Annotated[str | None, Option(help="The model is told this.")] = None
) -> None:
    """Refuse a call."""
    await client.deny(id, reason)
