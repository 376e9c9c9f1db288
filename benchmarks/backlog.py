"""A worker under 100,000 queued tasks, and then under 100,000 sleeping runs. Run as a worker, this file is the app."""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import time
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager, chdir
from pathlib import Path

import psutil

import trouper
from trouper import Agent
from trouper.loops import new_loop
from trouper.testing import ScriptedModel

SLOTS = 20


async def think(request):
    """An input is the name of a file to wait for, or else is answered at once."""
    while request.messages[0].text.startswith("gate") and not Path(request.messages[0].text).exists():
        await asyncio.sleep(0.02)
    return "Done."


agent = Agent("agent", model=ScriptedModel(think))


@asynccontextmanager
async def worker():
    command = ("-m", "trouper", "worker", Path(__file__).absolute(), f"--concurrency={SLOTS}", "--drain-timeout=0")
    process = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=PIPE)
    try:
        await process.stdout.readline()
        yield lambda: psutil.Process(process.pid).memory_info().rss / 2**20
    finally:
        process.kill()
        await process.wait()


async def timed(work):
    began = time.perf_counter()
    return await work, time.perf_counter() - began


async def until_backlog(client, most):
    while sum((await client.backlog()).values()) > most:
        await asyncio.sleep(2)


async def cancel(run):
    await run.cancel()
    assert (await run.result()).status == "cancelled"


async def queued(client, count):
    async with worker() as memory:
        inputs = (f"gate{n}" if n < 2 * SLOTS else "go" for n in range(count))
        group, seconds = await timed(client.map(agent, inputs))
        print(f"Submitted {count:,} tasks in {seconds:.1f} s. The worker has {memory():.0f} MB, with every slot busy.")

        waiting = [client.run(f"agent:{group.id}~{n}") for n in range(count // 2, count // 2 + 10)]
        times = [(await timed(cancel(run)))[1] for run in waiting]
        print(f"Cancelling a queued run: {statistics.median(times) * 1000:.0f} ms, at most {max(times) * 1000:.0f}.")

        urgent = await client.submit(agent, "go", priority="high")
        await asyncio.sleep(0.1)
        _, seconds = await timed(cancel(client.run(f"agent:{group.id}~0")))
        await urgent.result()
        began = [each.run_id async for each in client.tap("agent.run.before", follow=False)]
        print(f"Cancelling a running one took {seconds * 1000:.0f} ms.")
        print(f"The urgent task took free slot number {began.index(urgent.id) + 1 - SLOTS}.")

        flood = await client.map(agent, ["go"] * (count // 20), priority="high")
        for n in range(2 * SLOTS):
            Path(f"gate{n}").touch()
        async for _ in flood.results():
            pass
        print(f"While {count // 20:,} more urgent tasks ran, {(await group.progress()).completed:,} of the batch did.")

        sizes, began = [], time.perf_counter()
        async for number, _ in group.results():
            sizes += [memory()] if number % (count // 10) == 0 else []
        print(
            f"The rest took {time.perf_counter() - began:.0f} s. MB by tenths: {' '.join(f'{s:.0f}' for s in sizes)}."
        )
        info, seconds = await timed(group.progress())
        assert (info.completed, info.cancelled) == (count - 11, 11)
        print(f"Reading its progress took {seconds:.1f} s, and the backlog {(await timed(client.backlog()))[1]:.2f} s.")
    pruned, seconds = await timed(client.prune(0))
    print(f"Pruning {pruned.runs:,} runs took {seconds:.0f} s.")


async def sleeping(client, count):
    async with worker() as memory:
        sizes = [memory()]
        for _ in range(4):
            await client.map(agent, ["go"] * (count // 4), delay="1d")
            await until_backlog(client, 0)
            sizes.append(memory())
        print(f"MB with 0 to {count:,} runs asleep, by quarters: {' '.join(f'{size:.0f}' for size in sizes)}.")
        run = await client.submit(agent, "go", delay=1)
        await run.result()
        info = await run.info()
        print(f"One more woke {(info.started - info.not_before) * 1000:.0f} ms late.")


async def main(count):
    for trial in (queued, sleeping):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ.update(NATS_URL="embedded", TROUPER_HOME=f"{folder}/broker")
            async with trouper.connect() as client:
                await trial(client, count)
            await asyncio.sleep(3)  # For the broker to stop.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main(parser.parse_args().count))
