"""How long a process that has never seen a session takes over its next turn, after 100 turns and after 10,000.

Each figure is the mean of 60 turns in a row, so that it covers every distance from the last snapshot.
"""

import asyncio
import os
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

import servers

from trouper import Agent, Worker, connect
from trouper.history import Summary, Window
from trouper.runtime import script
from trouper.testing import ScriptedModel

LENGTHS, TRIALS = (100, int(sys.argv[1]) if sys.argv[1:] else 10_000), 60
STRATEGIES = [("Summary(), the default", Summary()), ("Window(40)", Window(40))]


def words(count=12):
    """Text that compresses no better than prose."""
    return " ".join(secrets.token_hex(3) for _ in range(count))


async def on_a_worker(agent, session, id):
    async with Worker(agent), connect() as client:
        await (await client.submit(agent, "Warm up.")).result()
        began = time.perf_counter()
        await (await client.submit(agent, words(), session=session, id=id)).result()
        return time.perf_counter() - began


async def in_a_script(agent, session, id):
    host, submitter, _ = await script._host()
    host._shelf.clear()  # All that a process remembers of a session. Starting Python would only hide the difference.
    submitter._readings.clear()
    began = time.perf_counter()
    await agent.arun(words(), session=session, id=id)
    return time.perf_counter() - began


async def grow(agent, session, turns):
    """Returns the bytes stored for each turn."""
    async with connect() as client:
        bus = client._bus
        before = (await bus.streams.state(bus.subjects.journal_stream))["bytes"]
        before += (await bus.streams.state(bus.subjects.blob_stream))["bytes"]
        for _ in range(turns):
            await agent.arun(words(), session=session)
        after = [await bus.streams.state(each) for each in (bus.subjects.journal_stream, bus.subjects.blob_stream)]
    return (sum(each["bytes"] for each in after) - before) / turns


async def measure(label, strategy):
    agent = Agent(f"a{secrets.token_hex(4)}", model=ScriptedModel(lambda _: words()), history=strategy)
    ways = [(way, has_id) for way in (on_a_worker, in_a_script) for has_id in (False, True)]
    short, long = LENGTHS
    sizes = [await grow(agent, f"short{n}", short) for n in range(len(ways))]
    size = await grow(agent, "long", long)
    print(f"\n{label}: {statistics.mean(sizes):,.0f} bytes a turn over {short:,} turns, {size:,.0f} over {long:,}")
    for n, (way, has_id) in enumerate(ways):
        times = {f"short{n}": [], "long": []}
        for _ in range(TRIALS):
            for session, taken in times.items():
                taken.append(await way(agent, session, secrets.token_hex(8) if has_id else None))
        few, many = (1000 * statistics.mean(each) for each in times.values())
        name = way.__name__.replace("_", " ") + (", with an id" if has_id else "")
        print(f"  {name:<24} {few:6.1f} ms, {many:6.1f} ms: {many / few:.2f} times")


async def main():
    for label, strategy in STRATEGIES:
        await measure(label, strategy)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, servers.nats(Path(folder)) as store:
        os.chdir(folder)
        os.environ |= store.variables
        asyncio.run(main())
