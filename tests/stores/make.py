"""Write the fixture of the current format: `python -m tests.stores.make NATS_SERVER`, on the oldest server."""

import asyncio
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import trouper
from tests.stores import app
from tests.support.broker import LocalBroker
from tests.support.waiting import first, reaches, take, until
from trouper import Budget, RateLimit
from trouper.bus.access import Access
from trouper.bus.backup import backup
from trouper.bus.envelope import VERSION


async def fill(client):
    async def finish(*arguments, **options):
        await (await client.submit(*arguments, **options)).result()

    async with trouper.Worker(*app.HOSTED):
        await finish("shop", "charge", session="pruned", id="1")
        await until(lambda: has_pruned(client))
    async with trouper.Worker(app.audit):
        pass
    async with trouper.Worker(*app.HOSTED, drain_timeout=0):  # So its calls in flight are lost.
        await finish("shop", "charge", session="Zoë / 1", id="1", user="ada", labels={"k": "v"}, context={"n": 2**70})
        await finish("shop", "x" * 300_000, id="large")
        await finish("shop", " ", id="refused")
        await client.ask(app.Basket, "b", app.Add(item="tea"))
        await client.tell(app.Basket, "b", app.Add(item="far off"), at="2190-01-01T00:00Z")
        await client.schedule("yearly", "0 9 1 1 *", "unhosted", "Go", timezone="Europe/Paris")
        for n in range(150):  # Enough for a snapshot.
            await finish("scarce", "nothing", id=f"early{n}")
        for name, id in (("shop", "lost"), ("front", "lost"), ("boss", "lost"), ("scarce", "holder")):
            holds = app.done.count("hold") + (2 if name == "boss" else 1)
            await client.submit(name, "hold" if name == "scarce" else "charge hold", id=id)
            await until(lambda holds=holds: app.done.count("hold") == holds)
        await first((await client.submit("scarce", "hold", id="waiter")).stream(), "permit.before")
        await reaches(await client.submit("shop", "charge refund", id="asking"), "waiting")
        paused = await client.submit("shop", "refund", id="paused")
        asked = await first(paused.stream(), "approval.before")
        await paused.pause()
        await client.approve(asked.data["request_id"])
        await first(paused.stream(), "approval.after")
        await first((await client.submit("shop", "charge", id="far", at="2190-01-01T00:00Z")).stream(), "agent.run")
        budgets = [Budget(tokens=10**6, per="user", every="month"), RateLimit(requests=1000, every="1000w")]
        for n in range(40):  # Enough for snapshots.
            await finish("shop", "nothing", id=f"counted{n}", user="ada", budgets=budgets)
        short = Budget(requests=1, on_spent="park")
        await reaches(await client.submit("shop", "charge", id="parked", budgets=short), "parked")
        for n in range(60):  # Enough for summaries and a snapshot.
            await finish("diary", f"Day {n} with ada@example.com", session="ada", id=str(n))
        session = client.session("diary", "ada")
        await session.append("A postscript.")
        await session.instruct("Be brief.")
        await session.fork("copy")
        await reaches(await client.submit("planner", "Refund it", id="planned", user="ada"), "waiting")
        errand = await client.submit("errand", "charge", id="listening")
        await errand.signal("early", "unread")
        await until(lambda: is_listening(errand))
        await take((await client.map("shop", ["nothing"], id="group")).results(), 1)
    await client.map("shop", ["nothing", "nothing"], id="group")
    await client.submit("shop", "nothing", session="Zoë / 1", id="2", user="ada", priority="high")
    await client.tell(app.Basket, "b", app.Add(item="jam"))


async def is_listening(run):
    return (await run.info()).waits


async def has_pruned(client):
    return (await client.prune(0)).runs


async def main(binary):
    target = Path(__file__).with_name(f"format-{VERSION}.tar").resolve()
    if target.exists():
        sys.exit(f"{target.name} exists. A fixture that has been released is never written again.")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        broker = LocalBroker(binary, Path(folder))
        try:
            os.environ["NATS_URL"] = broker.url
            async with trouper.connect() as client:
                await fill(client)
            await backup(Access(broker.url), "trouper", target)
        finally:
            broker.stop()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve()))
