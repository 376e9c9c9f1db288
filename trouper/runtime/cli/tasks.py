"""`trouper submit` and `trouper tap`."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, fail, with_client

if TYPE_CHECKING:
    from trouper.runtime.client import Client


@with_client
async def submit(
    client: "Client",
    name: Annotated[str, Argument(help="The agent.")],
    text: Annotated[str, Argument(help="Its input: text, JSON for a typed agent, or - for standard input.")],
    session: Annotated[str | None, Option(help="Continue this conversation.")] = None,
    id: Annotated[str | None, Option(help="Submitting the same id again gives the same run.")] = None,
    user: Annotated[str | None, Option(help="Whom the run is for.")] = None,
    label: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Repeat it for more.")] = None,
    context: Annotated[str | None, Option(metavar="JSON", help="For tools and instructions.")] = None,
    attach: Annotated[list[str] | None, Option(metavar="FILE", help="Repeat it for more.")] = None,
    wait: Annotated[bool, Option("--wait", help="Print the answer instead of the run's id.")] = False,
    as_json: Json = False,
) -> None:
    """Queue a task for the workers."""
    from pydantic_core import from_json

    if bad := [each for each in label or () if "=" not in each]:
        fail(f"Write the label {bad[0]!r} as KEY=VALUE.")
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if text == "-" else text
        parsed = None if context is None else from_json(context)
    except ValueError as error:
        fail(f"{'The input is not UTF-8' if isinstance(error, UnicodeError) else '--context is not JSON'}: {error}.")
    labels = dict(each.split("=", 1) for each in label or ())
    run = await client.submit(
        name, text, session=session, id=id, user=user, labels=labels, context=parsed, attachments=attach or ()
    )
    if not wait:
        if why := await client.why_unhosted(name):
            output.note(f"trouper: {why}")
        output.say(output.to_json({"id": run.id}) if as_json else run.id)
        return
    result = await run.result()
    if as_json:
        output.say_json({"id": run.id, **result.model_dump()})
    elif result.status == "completed":
        output.say(output.whole(result.output))
    if result.status != "completed":
        from trouper.actors.runs import RunFailed

        raise RunFailed(result)


@with_client
async def tap(
    client: "Client",
    glob: Annotated[str, Argument(help="Event types, such as 'tool.call.*' or '*.error'.")] = "*",
    since: Annotated[str | None, Option(help="Replay first: a span such as 10m, or an ISO date.")] = None,
    after: Annotated[str | None, Option(metavar="CURSOR", help="Carry on after this event.")] = None,
    follow: Annotated[bool, Option(help="Keep waiting for new events.")] = True,
    name: Annotated[str | None, Option(help="Only this agent, toolset or actor.")] = None,
    session: Annotated[str | None, Option(help="Only this session.")] = None,
    run: Annotated[str | None, Option(help="Only this run.")] = None,
    as_json: Json = False,
) -> None:
    """Print events as they happen, with no gap or repeat."""
    async for event in client.tap(glob, since=since, after=after, follow=follow, name=name, session=session, run=run):
        output.say(output.to_json(event) if as_json else output.event_line(event))
