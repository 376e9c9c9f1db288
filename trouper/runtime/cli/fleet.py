"""`trouper ps` and `trouper dlq`."""

from typing import TYPE_CHECKING

from typer import Typer

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, with_client

if TYPE_CHECKING:
    from trouper.runtime.client import Client

dlq = Typer(help="Mail that could not be handled.", no_args_is_help=True)


@with_client
async def ps(client: "Client", as_json: Json = False) -> None:
    """List the workers and what they host."""
    workers, backlog = await client.workers(), await client.backlog()
    if as_json:
        for worker in workers:
            output.say_json({**worker.model_dump(), "backlog": {name: backlog.get(name, 0) for name in worker.hosts}})
        return
    rows = (
        (w.id, w.host, w.pid, "draining" if w.draining else "ready", f"{w.active}/{w.concurrency}", ", ".join(w.hosts))
        for w in workers
    )
    if_empty = "No workers. Start one with `trouper worker APP`."
    output.table(("WORKER", "HOST", "PID", "STATE", "BUSY", "HOSTS"), rows, if_empty=if_empty)
    hosted = {name for worker in workers for name in worker.hosts}
    for name, count in sorted(backlog.items()):
        output.say(f"{name}: {count} queued or running{'' if name in hosted else ', and no worker hosts it'}")


@dlq.command("list")
@with_client
async def list_dead_letters(client: "Client", as_json: Json = False) -> None:
    """List dead letters, each with its cause."""
    letters = await client.dead_letters()
    if as_json:
        for letter in letters:
            output.say_json({**letter._asdict(), "to": str(letter.to)})
        return
    rows = ((each.id, output.clock(each.time), each.to, output.brief(each.cause, 300)) for each in letters)
    output.table(("LETTER", "TIME", "TO", "CAUSE"), rows, if_empty="No dead letters.")
