"""The faults. Each strikes, lasts until the rest of the system has had to cope, and is then repaired."""

import asyncio
from collections import Counter
from contextlib import aclosing

from tests.chaos.fleet import GRACE, NAMESPACE
from tests.support.waiting import until
from trouper.loops import within

STREAMS = [f"{NAMESPACE}_{name}" for name in ("journal", "tasks", "mail")]
CONSUMERS = ["task_clerk", "task_front", "work_front", "work_till", "task_tally"]
TAKEOVER_WAIT = GRACE + 20  # A worker that was caught with nothing in hand is never taken over.


class Faults:
    def __init__(self, cluster, fleet, proxy, chance):
        self.takeovers = Counter()  # By the worker that lost the actor.
        self._cluster = cluster
        self._fleet = fleet
        self._proxy = proxy
        self._chance = chance
        self._turns = Counter()

    async def watch(self, client):
        async with aclosing(client.tap("actor.takeover", since="1h")) as events:
            async for event in events:
                self.takeovers[event.data["previous"]] += 1

    async def worker_kill(self):
        worker = await self._busy(self._chance.choice(self._fleet.workers))
        await self._replace(worker)
        return worker.name

    async def worker_freeze(self):
        worker = await self._busy(self._chance.choice(self._fleet.workers))
        worker.freeze()
        await self._given_up(worker)
        worker.thaw()
        return worker.name

    async def worker_cut_off(self):
        worker = await self._busy(self._fleet.proxied)
        self._proxy.cut()
        await self._given_up(worker)
        assert worker.ports_reached() <= set(self._proxy.ports), "The worker has found a way round the proxy."
        self._proxy.mend()
        return worker.name

    async def stream_leader_kill(self):
        return await self._kill_leader(self._next("kill", STREAMS))

    async def consumer_leader_kill(self):
        return await self._kill_leader(self._next("consumer", CONSUMERS))

    async def stream_leader_freeze(self):
        """It wakes up believing that it still leads."""
        node = await self._cluster.leader(name := self._next("freeze", STREAMS))
        node.freeze()
        await self._cluster.leader(name, besides=node)
        node.thaw()
        await self._cluster.start()
        return f"{node.name}, which led {name}"

    async def broker_restart(self):
        self._cluster.kill()
        await self._cluster.start()
        return "all three servers"

    async def rolling_restart(self):
        """As in an upgrade. A server that stops politely has errors of its own to give."""
        for node in self._cluster.nodes:
            await node.stop()
            await self._cluster.start()
        return "each server in turn"

    async def leader_and_worker_kill(self):
        """The worker has to start during the election."""
        worker = await self._busy(self._chance.choice(self._fleet.workers))
        node = await self._cluster.leader(STREAMS[0])
        node.kill()
        await self._replace(worker)
        await self._cluster.start()
        return f"{worker.name} and {node.name}"

    async def _kill_leader(self, name):
        node = await self._cluster.leader(name)
        node.kill()
        await self._cluster.leader(name)
        await self._cluster.start()
        return f"{node.name}, which led {name}"

    def _next(self, purpose, names):
        self._turns[purpose] += 1
        return names[(self._turns[purpose] - 1) % len(names)]

    async def _busy(self, worker):
        await within(2, until(lambda: self._fleet.is_in_a_call(worker)))
        return worker

    async def _replace(self, worker):
        await worker.kill()
        await asyncio.gather(self._taken_over(worker.id, self.takeovers[worker.id]), worker.start())

    async def _given_up(self, worker):
        await asyncio.gather(self._taken_over(worker.id, self.takeovers[worker.id]), asyncio.sleep(GRACE))

    async def _taken_over(self, id, before):
        await within(TAKEOVER_WAIT, until(lambda: self.takeovers[id] > before))
        await asyncio.sleep(self._chance.uniform(0.5, 2))  # What comes next meets the other takeovers, or follows them.
