"""`trouper submit` and `trouper tap`."""

import shutil
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from trouper.bus.address import new_id
from trouper.runtime.cli import groups, output
from trouper.runtime.cli.command import Json, fail, json_option, with_client

if TYPE_CHECKING:
    from trouper.runtime.client import Client
    from trouper.runtime.groups import Group
    from trouper.runtime.run import Run


User = Annotated[str | None, Option(help="Whom the run is for.")]
Labels = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Repeat it for more.")]
Context = Annotated[str | None, Option(metavar="JSON", help="For tools and instructions.")]
Priority = Annotated[Literal["high", "normal", "low"] | None, Option(help="By default normal, and low for a batch.")]


def labels_in(label: list[str] | None) -> dict[str, str]:
    if bad := [each for each in label or () if "=" not in each]:
        fail(f"Write the label {bad[0]!r} as KEY=VALUE.")
    return dict(each.split("=", 1) for each in label or ())


def details(user: str | None, label: list[str] | None, context: str | None, priority: str | None) -> dict[str, Any]:
    given = {"user": user, "labels": labels_in(label), "context": json_option(context, "--context")}
    return given | ({"priority": priority} if priority else {})


@with_client
async def submit(
    client: "Client",
    name: Annotated[str, Argument(help="The agent.")],
    text: Annotated[
        str | None, Argument(help="Its input: text, JSON for a typed agent, or - for standard input.")
    ] = None,
    file: Annotated[
        str | None,
        Option("--from", metavar="FILE", help="A batch: a task for each line of text or JSON, or row of CSV."),
    ] = None,
    session: Annotated[str | None, Option(help="Continue this conversation.")] = None,
    id: Annotated[str | None, Option(help="Submitting the same id again gives the same run, or group.")] = None,
    user: User = None,
    label: Labels = None,
    context: Context = None,
    attach: Annotated[list[str] | None, Option(metavar="FILE", help="Repeat it for more.")] = None,
    priority: Priority = None,
    deadline: Annotated[
        str | None, Option(help="Fail unless done by then: a span such as 10m, or an ISO date.")
    ] = None,
    delay: Annotated[str | None, Option(metavar="SPAN", help="Start only after so long.")] = None,
    at: Annotated[str | None, Option(metavar="DATE", help="Start only then.")] = None,
    model: Annotated[str | None, Option(help="In place of the agent's, such as openai:gpt-4o or tier2.")] = None,
    budget: Annotated[
        float | None, Option(metavar="USD", help="The most that the run, or the batch, may cost.")
    ] = None,
    output_schema: Annotated[str | None, Option(metavar="JSON", help="A JSON Schema for the answer.")] = None,
    skill: Annotated[list[str] | None, Option(metavar="NAME", help="Load this skill. Repeat it for more.")] = None,
    if_busy: Annotated[
        Literal["queue", "reject", "interrupt", "steer"] | None, Option(help="If its session has a run in progress.")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Print the answer instead of the id.")] = False,
    as_json: Json = False,
) -> None:
    """Queue a task for the workers, or a batch of them."""
    from trouper.actors.budgets.budget import Budget

    options = details(user, label, context, priority)
    options.update(model=model, budgets=None if budget is None else Budget(usd=budget))
    options.update(output=json_option(output_schema, "--output-schema"))
    options.update({"skills": skill or []}, **{"if_busy": if_busy} if if_busy else {})
    options.update(id=id, attachments=attach or (), deadline=deadline, delay=delay, at=at)
    if (text is None) == (file is None) or (file and session):
        fail("Give the input, or else --from FILE, which takes no --session.")
    if file is not None:
        options["id"] = id = id or new_id()
        output.hint(f"The group is {id}. If this is cut short, the same command with `--id {id}` carries on.")
        group = await _submit_file(client, name, file, options)
        if not wait:
            return await _print_id(client, name, group.id, as_json)
        return await groups.follow(client, group, as_json)
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if text == "-" else text
    except UnicodeError as error:
        fail(f"The input is not UTF-8: {error}.")
    run = await client.submit(name, text, session=session, **options)
    return await (print_result(run, as_json) if wait else _print_id(client, name, run.id, as_json))


async def _submit_file(client: "Client", name: str, file: str, options: dict[str, Any]) -> "Group":
    """The file is read twice, so that a mistake near its end does not leave half a batch running."""
    from trouper.runtime import batch_file

    with NamedTemporaryFile() as copy:
        path, shown_as = Path(file), "Standard input" if file == "-" else file
        if file == "-" or path.is_fifo():  # noqa: ASYNC240
            with sys.stdin.buffer if file == "-" else path.open("rb") as pipe:  # noqa: ASYNC230
                shutil.copyfileobj(pipe, copy)
            copy.flush()
            path = Path(copy.name)
        if not sum(1 for _ in batch_file.read(path, shown_as)):
            fail(f"{shown_as} holds no tasks.")
        return await client.map(name, batch_file.read(path, shown_as), **options)


async def _print_id(client: "Client", name: str, id: str, as_json: bool) -> None:
    if why := await client.why_unhosted(name):
        output.note(f"trouper: {why}")
    output.say(output.to_json({"id": id}) if as_json else id)


async def print_result(run: "Run", as_json: bool) -> None:
    output.hint(f"Waiting for {run.id}, which goes on if you leave.")
    result = await run.result()
    if as_json:
        output.say_json({"id": run.id, **result.model_dump()})
    elif result.status == "completed":
        output.say(output.whole(result.output))
    if result.status != "completed":
        from trouper.actors.runs.result import RunFailed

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
