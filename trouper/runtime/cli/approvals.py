"""`trouper approvals`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, json_option, with_client
from trouper.runtime.cli.tasks import Labels, labels_in

if TYPE_CHECKING:
    from trouper.runtime.client import Client
    from trouper.runtime.summary import Approval

app = Typer(help="Decide on tool calls, and answer questions, that wait for a person.", no_args_is_help=True)
RequestId = Annotated[str, Argument(metavar="REQUEST", help="As `approvals list` shows it.")]
By = Annotated[str | None, Option(help="Who decides, for the record. By default your login.")]


@app.command("list")
@with_client
async def list_approvals(
    client: "Client",
    user: Annotated[str | None, Option(help="Only of this user's runs.")] = None,
    label: Labels = None,
    as_json: Json = False,
) -> None:
    """List what waits, oldest first."""
    requests = await client.approvals(user=user, labels=labels_in(label))
    if as_json:
        for request in requests:
            output.say_json(request)
        return
    rows = ((r.id, r.user or "", r.tool, _why(r), r.question or output.whole(r.arguments)) for r in requests)
    output.table(("REQUEST", "USER", "TOOL", "WHY", "ARGUMENTS"), rows, if_empty="Nothing waits for a decision.")


def _why(request: "Approval") -> str:
    why = "in doubt" if request.in_doubt else "question" if request.question else output.brief(request.reason)
    return (why or "approval") + (f", until {output.clock(request.expires)}" if request.expires else "")


@app.command()
@with_client
async def approve(
    client: "Client",
    id: RequestId,
    arguments: Annotated[str | None, Option(metavar="JSON", help="In place of all the model's arguments.")] = None,
    by: By = None,
) -> None:
    """Let a call run, or run again if it is in doubt."""
    edited: Any = json_option(arguments, "--arguments")
    await client.approve(id, arguments=edited, by=by)


@app.command()
@with_client
async def deny(
    client: "Client",
    id: RequestId,
    reason: Annotated[str | None, Option(help="The model is told this.")] = None,
    by: By = None,
) -> None:
    """Refuse a call."""
    await client.deny(id, reason, by=by)


@app.command()
@with_client
async def answer(
    client: "Client",
    id: RequestId,
    text: Annotated[str, Argument(help="The model gets this.")],
    as_result: Annotated[
        bool, Option("--as-result", help="Of a call that is no question, and is then not made.")
    ] = False,
    by: By = None,
) -> None:
    """Answer a question, or give a call's result in place of making it."""
    await client.answer(id, text, as_result=as_result, by=by)
