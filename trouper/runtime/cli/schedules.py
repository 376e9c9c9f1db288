"""`trouper schedules`."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated
from zoneinfo import ZoneInfo

from typer import Argument, Option, Typer

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, with_client
from trouper.runtime.cli.tasks import Context, Labels, Priority, User, details

if TYPE_CHECKING:
    from trouper.runtime.client import Client
    from trouper.runtime.scheduling import ScheduleInfo

app = Typer(help="Submit tasks on a cron schedule.", no_args_is_help=True)
Name = Annotated[str, Argument(help="The schedule's name.")]


@app.command()
@with_client
async def add(
    client: "Client",
    name: Name,
    cron: Annotated[str, Argument(help="Such as '0 9 * * MON-FRI', in quotes.")],
    agent: Annotated[str, Argument(help="The agent.")],
    text: Annotated[str, Argument(help="Its input.")],
    timezone: Annotated[str, Option(help="Such as Europe/Paris.")] = "UTC",
    session: Annotated[str | None, Option(help="Make the runs one conversation, so that they never overlap.")] = None,
    user: User = None,
    label: Labels = None,
    context: Context = None,
    priority: Priority = None,
    as_json: Json = False,
) -> None:
    """Set a schedule, or replace the one of that name."""
    options = details(user, label, context, priority)
    _print([await client.schedule(name, cron, agent, text, timezone=timezone, session=session, **options)], as_json)
    if why := await client.why_unhosted(agent):
        output.note(f"trouper: {why}")


@app.command("list")
@with_client
async def list_schedules(client: "Client", as_json: Json = False) -> None:
    """List the schedules, and when each is next due."""
    _print(await client.schedules(), as_json)


@app.command()
@with_client
async def remove(client: "Client", name: Name) -> None:
    """Remove a schedule. Runs that it has started go on."""
    await client.unschedule(name)


def _print(schedules: list["ScheduleInfo"], as_json: bool) -> None:
    if as_json:
        for schedule in schedules:
            output.say_json(schedule)
        return
    rows = ((e.name, e.cron, e.timezone, _next(e), e.agent, output.brief(e.input, 50)) for e in schedules)
    output.table(("SCHEDULE", "CRON", "ZONE", "NEXT", "AGENT", "INPUT"), rows, if_empty="No schedules.")


def _next(each: "ScheduleInfo") -> str:
    return f"{datetime.fromtimestamp(each.next, ZoneInfo(each.timezone)):%Y-%m-%d %H:%M:%S}" if each.next else "never"
