"""`trouper groups`, and following a group to its end."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, fail, with_client

if TYPE_CHECKING:
    from trouper.runtime.client import Client
    from trouper.runtime.groups import Group, GroupInfo

app = Typer(help="Follow, cancel and retry batches of tasks.", no_args_is_help=True)
GroupId = Annotated[str, Argument(metavar="GROUP", help="As `submit --from` printed it.")]


@app.command("list")
@with_client
async def list_groups(client: "Client", as_json: Json = False) -> None:
    """List groups, newest first."""
    _print(await client.groups(), as_json)


@app.command()
@with_client
async def show(client: "Client", id: GroupId, as_json: Json = False) -> None:
    """Show how far a group has got."""
    _print([await client.group(id).progress()], as_json)


def _print(groups: list["GroupInfo"], as_json: bool) -> None:
    if as_json:
        for group in groups:
            output.say_json({**asdict(group), "pending": group.pending})
        return
    rows = (
        (
            g.id,
            g.agent,
            output.clock(g.created),
            f"{g.total}{'' if g.is_whole else '+'}",
            g.pending,
            g.completed,
            g.failed,
            g.cancelled,
            output.cost(g.usage.cost),
        )
        for g in groups
    )
    headings = ("GROUP", "AGENT", "CREATED", "TOTAL", "PENDING", "COMPLETED", "FAILED", "CANCELLED", "COST")
    output.table(headings, rows, if_empty="No groups.")
    if not all(each.is_whole for each in groups):
        output.note("A + marks a group that is still being submitted, or was cut short.")


@app.command()
@with_client
async def results(client: "Client", id: GroupId, as_json: Json = False) -> None:
    """Print each result as it comes, until all have."""
    await follow(client, client.group(id), as_json)


async def follow(client: "Client", group: "Group", as_json: bool) -> None:
    info, ended = await group.progress(), Counter[str]()
    if info.pending and (why := await client.why_unhosted(info.agent)):
        output.note(f"trouper: {why}")
    with output.progress_bar(group.id, info.total) as advance:
        async for number, result in group.results():
            ended[result.status] += 1
            text = output.whole(result.output if result.status == "completed" else result.error or "")
            line = f"{number}\t{result.status}\t" + text.replace("\n", "\n\t\t")
            output.say(output.to_json({"number": number, **result.model_dump()}) if as_json else line)
            advance(f"{ended['failed']} failed" if ended["failed"] else "")
    if ended["failed"] or ended["cancelled"]:
        advice = f" `trouper groups retry {group.id}` tries the failed again." * bool(ended["failed"])
        fail(f"Of {ended.total()} runs, {ended['failed']} failed and {ended['cancelled']} were cancelled.{advice}")


@app.command()
@with_client
async def cancel(client: "Client", id: GroupId, as_json: Json = False) -> None:
    """Cancel every run that has not ended."""
    count = await client.group(id).cancel()
    output.say(output.to_json({"id": id, "cancelling": count}) if as_json else f"Cancelling {count:,} runs.")


@app.command()
@with_client
async def retry(
    client: "Client",
    id: GroupId,
    cancelled: Annotated[bool, Option("--cancelled", help="Those that were cancelled too.")] = False,
    as_json: Json = False,
) -> None:
    """Make the next attempt at every run that has failed."""
    count = await client.group(id).retry(cancelled=cancelled)
    output.say(output.to_json({"id": id, "retrying": count}) if as_json else f"Retrying {count:,} runs.")
