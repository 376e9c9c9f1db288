"""How a workflow's time grows with its steps and children. The worker is in this process; the model is scripted."""

import asyncio
import os
import tempfile
import time
from pathlib import Path

import servers

from trouper import Agent, Worker, connect, workflow
from trouper.testing import ScriptedModel

echo = Agent("echo", model=ScriptedModel(lambda asked: asked.messages[0].text))


async def add_one(total: int) -> int:
    return total + 1


@workflow
async def steps(ctx, count: int) -> int:
    total = 0
    for _ in range(count):
        total = await ctx.step(add_one, total)
    return total


@workflow
async def steps_with_sleeps(ctx, count: int) -> int:
    total = 0
    for _ in range(count):
        total = await ctx.step(add_one, total)
        await ctx.sleep(0.001)
    return total


@workflow
async def children_at_once(ctx, count: int) -> int:
    return len(set(await ctx.gather(*(ctx.run(echo, str(n)) for n in range(count)))))


async def main():
    flows = steps, steps_with_sleeps, children_at_once
    async with Worker(*flows, echo, concurrency=1), connect() as client:
        for flow in flows:
            taken = []
            for count in (10, 1000, 10_000):  # The first warms up.
                began = time.perf_counter()
                assert (await (await client.submit(flow, count)).result()).output == count
                taken.append(time.perf_counter() - began)
            print(f"| {flow.name.replace('_', ' ').capitalize()} | {taken[1]:.2f} | {taken[2]:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, servers.nats(Path(folder)) as store:
        os.chdir(folder)
        os.environ |= store.variables
        asyncio.run(main())
