"""`trouper runs`."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, fail, json_option, with_client
from trouper.runtime.cli.sessions import Cursor, Step, print_export
from trouper.runtime.cli.tasks import print_result

if TYPE_CHECKING:
    from trouper.runtime.client import Client
    from trouper.runtime.run import Run

app = Typer(help="List, inspect, pause, cancel, retry, fork and export runs.", no_args_is_help=True)
RunId = Annotated[str, Argument(metavar="RUN", help="As `runs list` shows it, or the id it was submitted with.")]
Status = Literal["queued", "scheduled", "running", "waiting", "paused", "parked", "completed", "failed", "cancelled"]
_CANCEL_WAIT = 10


@app.command("list")
@with_client
async def list_runs(
    client: "Client",
    name: Annotated[str | None, Option(help="Only this agent's.")] = None,
    session: Annotated[str | None, Option(help="Only this session's.")] = None,
    status: Annotated[Status | None, Option(help="Only those in this state.")] = None,
    limit: Annotated[int, Option(min=0, help="How many. 0 lists all.")] = 50,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    runs = await client.runs(name=name, session=session, status=status, limit=limit or None)
    if as_json:
        for run in runs:
            output.say_json(run)
    else:
        rows = (
            (
                r.id,
                r.status,
                output.clock(r.created),
                r.usage.total_tokens,
                output.cost(r.usage.cost),
                output.brief(r.input, 50),
            )
            for r in runs
        )
        output.table(("RUN", "STATUS", "CREATED", "TOKENS", "COST", "INPUT"), rows, if_empty="No runs.")
    if len(runs) == limit > 0:
        output.note(f"These are the newest {limit}. `--limit 0` lists all.")


@app.command()
@with_client
async def show(client: "Client", id: RunId, as_json: Json = False) -> None:
    """Show a run and its events."""
    run = await _find(client, id)
    info, events = await run.info(), await run.events()
    if as_json:
        from dataclasses import asdict

        output.say_json({**asdict(info), "events": events})
        return
    waits_for = [f"a decision on {each.id}" for each in info.approvals.values()]
    waits_for += [f"the toolset {each}" for each in set(info.toolsets.values())]
    waits_for += [*info.children.values(), *info.waits, *([f"the budget {info.budget}"] if info.budget else [])]
    output.fields({"run": info.id, "status": info.status, "reason": info.reason, "waits for": ", ".join(waits_for)})
    times = {"starts": info.not_before, "deadline": info.deadline}
    output.fields({label: output.clock(time) for label, time in times.items() if time} | {"retry of": info.retry_of})
    output.fields({"user": info.user, "input": info.input, "output": info.output, "error": info.error})
    usage = info.usage
    output.fields({"usage": f"{usage.requests} requests, {usage.input_tokens} tokens in, {usage.output_tokens} out"})
    output.fields({"cost": f"{output.cost(usage.cost)}\n"})
    for event in events:
        output.say(output.event_line(event, with_run=False))


@app.command()
@with_client
async def cancel(client: "Client", id: RunId, as_json: Json = False) -> None:
    """Cancel a run, and wait a moment for it to stop."""
    from trouper.loops import within

    run = await _find(client, id)
    info = await run.info()
    if info.status in ("completed", "failed"):
        fail(f"The run {run.id} has already {info.status}.")
    await run.cancel()
    # A run that is under way may be in a script, which no roll call finds.
    if info.status == "running" or not await client.why_unhosted(info.name):
        await within(_CANCEL_WAIT, run.result())
    status = (await run.info()).status
    if as_json:
        output.say_json({"id": run.id, "status": status})
    elif status in ("cancelled", "completed", "failed"):
        output.say(f"{run.id} {status}")
    else:
        output.say(f"{run.id} will be cancelled as soon as a worker hosts {info.name!r}.")


@app.command()
@with_client
async def pause(client: "Client", id: RunId) -> None:
    """Have a run start nothing more. Its calls in flight finish."""
    await (await _unfinished(client, id)).pause()


@app.command()
@with_client
async def signal(
    client: "Client",
    id: RunId,
    name: str,
    value: Annotated[str | None, Argument(help="Text, unless --json-value is given.")] = None,
    json_value: Annotated[bool, Option("--json-value", help="Read the value as JSON.")] = False,
) -> None:
    """Send a signal to a workflow's run."""
    await (await _unfinished(client, id)).signal(name, json_option(value, "The value") if json_value else value)


@app.command()
@with_client
async def resume(client: "Client", id: RunId) -> None:
    """Let a paused run go on, or try a parked one now."""
    await (await _unfinished(client, id)).resume()


@app.command()
@with_client
async def retry(
    client: "Client",
    id: RunId,
    input: Annotated[str | None, Option(help="A corrected input.")] = None,
    wait: Annotated[bool, Option("--wait", help="Print the answer instead of the attempt's id.")] = False,
    as_json: Json = False,
) -> None:
    """Make the next attempt at a failed or cancelled run. It repeats no call that had finished."""
    await _print_new(await (await _find(client, id)).retry(input), wait, as_json)


@app.command()
@with_client
async def fork(
    client: "Client",
    id: RunId,
    new_id: Annotated[str | None, Option("--id", help="Of the new run, or of its session if it has one.")] = None,
    step: Step = None,
    cursor: Cursor = None,
    wait: Annotated[bool, Option("--wait", help="Print the answer instead of the new run's id.")] = False,
    as_json: Json = False,
) -> None:
    """Start a new run that carries on from a point in this one. It repeats no call that had finished by then."""
    await _print_new(await (await _find(client, id)).fork(new_id, step=step, cursor=cursor), wait, as_json)


@app.command()
@with_client
async def export(client: "Client", id: RunId, as_json: Json = False) -> None:
    """Print the conversation up to a run's end, as JSON that `sessions import` reads."""
    print_export(await (await _find(client, id)).export(), as_json)


async def _print_new(run: "Run", wait: bool, as_json: bool) -> None:
    if wait:
        await print_result(run, as_json)
    else:
        output.say(output.to_json({"id": run.id}) if as_json else run.id)


async def _unfinished(client: "Client", id: str) -> "Run":
    run = await _find(client, id)
    if (status := (await run.info()).status) in ("completed", "failed", "cancelled"):
        fail(f"The run {run.id} has ended: it is {status}.")
    return run


async def _find(client: "Client", id: str) -> "Run":
    from trouper.bus.address import given_id

    if ":" in id:
        return client.run(id)
    matches = [run.id for run in await client.runs(limit=None) if given_id(run.id) == id]
    if not matches:
        fail(f"There is no run {id}. `trouper runs list` shows the ids.")
    if len(matches) > 1:
        fail(f"Several runs have that id. Choose one of: {', '.join(matches[:10])}.")
    return client.run(matches[0])
