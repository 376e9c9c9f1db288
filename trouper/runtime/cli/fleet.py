"""Looking after a fleet: `trouper ps`, `backlog`, `doctor`, `prune` and `unsubscribe`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from trouper.errors import TrouperError
from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, Namespace, Url, asynchronous, fail, with_client

if TYPE_CHECKING:
    from trouper.bus.roster import WorkerInfo
    from trouper.runtime.client import Client
    from trouper.runtime.inspecting import Fleet


@with_client
async def ps(client: "Client", as_json: Json = False) -> None:
    """List the workers, what they host, the backlog, and whatever needs attention."""
    fleet = await client.ps()
    if as_json:
        waiting = fleet.backlog | fleet.subscriptions
        for worker in fleet.workers:
            output.say_json({**worker.model_dump(), "backlog": {name: waiting.get(name, 0) for name in worker.hosts}})
        return
    rows = (
        (w.id, w.host, w.pid, w.version, _state(w), f"{w.active}/{w.concurrency}", ", ".join(w.hosts))
        for w in fleet.workers
    )
    if_empty = "No workers. Start one with `trouper worker APP`."
    output.table(("WORKER", "HOST", "PID", "VERSION", "STATE", "BUSY", "HOSTS"), rows, if_empty=if_empty)
    for line in _remarks(fleet):
        output.say(line)


def _state(worker: "WorkerInfo") -> str:
    return "draining" if worker.draining else "unwell" if worker.problems else "ready"


def _remarks(fleet: "Fleet") -> Iterator[str]:
    for counts, what in ((fleet.backlog, "queued or running"), (fleet.subscriptions, "journal entries to read")):
        for name, count in sorted(counts.items()):
            yield f"{name}: {count} {what}{', and no worker hosts it' * (name in fleet.unhosted)}"
    yield from (f"{w.id}, {part}: {problem}" for w in fleet.workers for part, problem in w.problems.items())
    yield from (f"{actor} is parked: {reason}" for actor, reason in fleet.parked.items())
    if fleet.dead_letters:
        yield f"Dead letters: {fleet.dead_letters}. See `trouper dlq list`."
    if fleet.store:
        yield f"Store: {fleet.store}"


@with_client
async def backlog(
    client: "Client",
    name: Annotated[str | None, Argument(help="An agent, toolset or actor. By default all together.")] = None,
    as_json: Json = False,
) -> None:
    """Print how many tasks and calls wait for a slot or hold one: the figure to scale on."""
    counts = await client.backlog()
    counts = counts if name is None else {name: counts.get(name, 0)}
    total = sum(counts.values())
    output.say(output.to_json({"total": total, "names": counts}) if as_json else str(total))


def doctor(
    app: Annotated[str | None, Argument(help="A file or module, whose agents' keys are checked.")] = None,
    monitor: Annotated[
        list[str] | None, Option(metavar="URL", help="A server's monitoring address. Repeat it.")
    ] = None,
    as_json: Json = False,
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Check versions, sync and replica settings, keys and free space. Exits with 1 if something fails."""
    from trouper.actors.agent.spec import AgentSpec
    from trouper.runtime.app import load
    from trouper.runtime.settings import Settings

    try:
        agents = [each for each in load(app).hosted if isinstance(each, AgentSpec)] if app else []
        _report(
            as_json=as_json, settings=Settings.load(url=url, namespace=namespace), agents=agents, monitors=monitor or ()
        )
    except TrouperError as error:
        fail(str(error))


@asynchronous
async def _report(as_json: bool, **what: Any) -> None:
    from trouper.runtime.doctor import examine

    has_failed = False
    async for finding in examine(**what):
        has_failed |= finding.level == "fail"
        output.say(output.to_json(finding) if as_json else f"{finding.level:<5} {finding.check:<12} {finding.text}")
    if has_failed:
        raise Exit(1)


@with_client
async def prune(
    client: "Client",
    older_than: Annotated[str, Option(metavar="SPAN", help="Such as 30d or 12h. 0 takes all that has ended.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    as_json: Json = False,
) -> None:
    """Delete finished sessions, runs and groups. Unfinished runs, and all that they refer to, are kept."""
    pruned = await client.prune(older_than, dry_run=dry_run)
    if as_json:
        return output.say_json(pruned)
    verb = "Would prune" if dry_run else "Pruned"
    output.say(
        f"{verb} {pruned.runs:,} runs and {pruned.groups:,} groups that ended before "
        f"{output.clock(pruned.before)}: {pruned.bytes / 2**20:,.1f} MiB of journals."
    )
    for name in pruned.held_back_by:
        output.note(f"More is kept until {name} has read it. If that is no longer wanted: trouper unsubscribe {name}")
    return None


@with_client
async def unsubscribe(client: "Client", name: Annotated[str, Argument(help="As `ps` shows it.")]) -> None:
    """Forget a subscription that no worker hosts any more."""
    await client.unsubscribe(name)
