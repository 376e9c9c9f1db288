"""Runs the demo, with a broker of its own in a temporary folder."""

import asyncio
import os
import sys
import tempfile
from asyncio.subprocess import PIPE
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from trouper.actors.runs.facts import ENDINGS
from trouper.errors import TrouperError
from trouper.providers.model import Model
from trouper.runtime.broker.embedded import Embedded
from trouper.runtime.cli import output
from trouper.runtime.client import Client
from trouper.runtime.connecting import Connecting
from trouper.runtime.settings import EMBEDDED, Settings

_NAMESPACE = "demo"
_SLOTS = 6


async def show(model: str | None, runs: int, *, as_json: bool) -> None:
    if model:
        Model(model).check()
    console = Console(stderr=as_json, highlight=False, markup=False, soft_wrap=True)
    source = f"The model is {model}." if model else "The model is scripted; --model uses a real one."
    console.print(f"{runs} customers want a refund. Each must get exactly one, though a worker will be killed.")
    console.print(f"The broker, the workers and the tools are real. {source}\n", style="dim")
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trouper-demo-")))
        (ledger := folder / "refunds").touch()
        await stack.enter_async_context(_broker(home := folder / "broker"))
        # Not by its URL, to which the user's own credentials and TLS settings would apply.
        client = await stack.enter_async_context(Connecting(Settings(home=home, namespace=_NAMESPACE)))
        environment = {**os.environ, "NATS_URL": EMBEDDED, "TROUPER_HOME": str(home), "TROUPER_NAMESPACE": _NAMESPACE}
        environment |= {"TROUPER_DEMO_FOLDER": str(folder), "TROUPER_DEMO_MODEL": model or ""}
        names = ("support", "support", "billing")
        workers = [await stack.enter_async_context(_worker(name, environment)) for name in names]
        for name, worker in zip(names, workers, strict=True):
            if not worker.stdout or b"ready" not in await worker.stdout.readline():
                raise TrouperError("A worker did not start. Its message is above.")
            console.print(f"Started worker {worker.pid} for the {'toolset' if name == 'billing' else 'agent'} {name}.")
        for order in range(1, runs + 1):
            await client.submit("support", f"Please refund order {order}.", id=f"order-{order}")
        console.print(f"Submitted {runs} tasks to {_NAMESPACE}.task.support.")
        await _watch(client, console, runs, workers[0])
        counts = await _count(client, Counter(ledger.read_text().split()))
        for run in await client.runs(status="failed", limit=1):
            console.print(output.as_text(f"{run.id} failed. {run.error}"), style="red")
    _report(console, counts, runs, as_json=as_json, is_scripted=not model)


@asynccontextmanager
async def _broker(home: Path) -> AsyncIterator[None]:
    embedded = Embedded(home, Settings.load().nats_server)
    try:
        await asyncio.to_thread(embedded.join)
        yield
    finally:
        embedded.leave()
        if embedded.keeper:
            await asyncio.to_thread(embedded.keeper.wait)


@asynccontextmanager
async def _worker(name: str, environment: dict[str, str]) -> AsyncIterator[asyncio.subprocess.Process]:
    command = ("-m", "trouper", "worker", "trouper.runtime.demo.shop", "--only", name, "--concurrency", str(_SLOTS))
    worker = await asyncio.create_subprocess_exec(
        sys.executable, *command, env=environment, stdin=PIPE, stdout=PIPE, start_new_session=True
    )
    try:
        yield worker
    finally:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.communicate()


async def _watch(client: Client, console: Console, runs: int, victim: asyncio.subprocess.Process) -> None:
    ended, asked, lines_due = 0, 0, max(runs // 4, 1)
    columns = ("Runs ended", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=runs)
        async with aclosing(client.tap(after="")) as events:
            async for event in events:
                if event.type in ENDINGS:
                    progress.update(bar, completed=(ended := ended + 1))
                    if not console.is_terminal and ended % lines_due == 0:
                        console.print(f"{ended} of {runs} runs have ended.")
                if event.type == "actor.takeover":
                    console.print(f"  The other worker has taken over {event.data['actor']}.", style="yellow")
                if event.type == "llm.call.before" and (asked := asked + 1) == runs:  # Each run asks at least once.
                    victim.kill()
                    console.print(
                        f"Killed worker {victim.pid} with SIGKILL, in the middle of the batch.", style="bold red"
                    )
                if ended == runs:
                    return


async def _count(client: Client, refunds: Counter[str]) -> dict[str, int]:
    events = Counter([event.type async for event in client.tap(follow=False)])
    runs = await client.runs(limit=None)
    return {
        "completed": sum(run.status == "completed" for run in runs),
        "failed": sum(run.status != "completed" for run in runs),
        "taken_over": events["actor.takeover"],
        "model_replies": events["llm.call.after"],
        "model_calls_cut_short": events["llm.call.error"],
        "refunds_journaled": events["toolset.call.before"],
        "orders_refunded": len(refunds),
        "refunds_repeated": refunds.total() - len(refunds),
    }


def _report(console: Console, counts: dict[str, int], runs: int, *, as_json: bool, is_scripted: bool) -> None:
    if as_json:
        output.say_json({"runs": runs, "scripted": is_scripted, **counts})
    else:
        console.print("\nRead back from the journal", style="bold")
        console.print(f"  {counts['completed']} of {runs} runs completed, {counts['failed']} failed")
        console.print(f"  {counts['taken_over']} taken over from the killed worker")
        console.print(
            f"  {counts['model_replies']} model replies recorded, {counts['model_calls_cut_short']} calls cut short"
        )
        console.print(f"  {counts['refunds_journaled']} refund calls begun")
        console.print("Read back from the refund tool's own file", style="bold")
        console.print(f"  {counts['orders_refunded']} orders refunded, {counts['refunds_repeated']} refunded twice")
    # What a real model chooses to call is its own affair.
    if counts["completed"] < runs or (
        is_scripted and (counts["orders_refunded"], counts["refunds_repeated"]) != (runs, 0)
    ):
        raise TrouperError("The demo did not end as it should have. The counts above say how.")
