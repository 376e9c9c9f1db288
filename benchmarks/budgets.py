"""What budgets add to a batch of one-call runs, on one worker in this process. The model is scripted."""

import asyncio
import os
import tempfile
from pathlib import Path

import servers
from compare import cpu_seconds

import trouper
from trouper import Agent, Budget, Price, RateLimit
from trouper.loops import new_loop
from trouper.testing import ScriptedModel

SIZES = (1000, 10_000)
CASES = {
    "No budget": [],
    "A budget": [Budget(usd=1000)],
    "A budget and a rate limit, both with room": [Budget(usd=1000), RateLimit(requests=10**6)],
    "A spent budget that parks them all, and is then raised": [Budget(requests=0, on_spent="park")],
}


async def measure(budgets, count, broker):
    def spent():
        return sum(os.times()[:2]) + cpu_seconds(broker.pids)

    os.environ.update(broker.variables)
    agent = Agent("agent", model=ScriptedModel("Done.", price=Price(1, 1)), budgets=budgets)
    async with trouper.Worker(agent), trouper.connect() as client:
        began = spent()
        group = await client.map(agent, ["Go"] * count)
        if any(each.on_spent == "park" for each in budgets):
            async for _ in take(client.tap("agent.run.parked", since="1h"), count):
                pass
            await client.raise_budget("agent:agent", requests=count)
        statuses = [result.status async for _, result in group.results()]
        assert statuses == ["completed"] * count
        return 1000 * (spent() - began) / count


async def take(events, count):
    for _ in range(count):
        yield await anext(events)
    await events.aclose()


def main():
    print(f"| CPU-ms a run | {' | '.join(f'{size:,} runs' for size in SIZES)} |\n|---|{'---|' * len(SIZES)}")
    for name, budgets in CASES.items():
        figures = []
        for size in SIZES:
            with (
                tempfile.TemporaryDirectory() as folder,
                servers.nats(Path(folder)) as broker,
                asyncio.Runner(loop_factory=new_loop) as runner,
            ):
                figures.append(f"{runner.run(measure(budgets, size, broker)):.2f}")
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
