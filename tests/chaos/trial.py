"""One trial: a cluster, a fleet, the workload in rounds with a fault in each, and the checker's verdict."""

import asyncio
import random
import time
from collections import Counter
from contextlib import AsyncExitStack
from typing import NamedTuple

import nats

import trouper
from tests.chaos import evidence
from tests.chaos.checker import Checker, Finding
from tests.chaos.faults import Faults
from tests.chaos.fleet import NAMESPACE, Fleet
from tests.chaos.proxy import Proxy
from tests.chaos.workload import Users, plan
from tests.support.cluster import Cluster
from tests.support.waiting import until
from trouper.loops import cancel, within

FAULT_LIMIT = 180


class Report(NamedTuple):
    faults: Counter
    takeovers: Counter  # Between a fault and the next, by the kind of fault.
    counts: dict
    poisoned: list
    findings: list


class Trial:
    """`patience` is how long the work may stand still, once a fault is repaired, before it is given up as lost."""

    def __init__(self, binary, folder, *, seed, runs, faults, fenced=True, patience=150):
        self._chance = random.Random(seed)
        self._jobs = plan(self._chance, runs)
        self._schedule = self._chance.sample(faults, len(faults))
        self._cluster = Cluster(binary, folder)
        self._folder = folder
        self._variables = {} if fenced else {"CHAOS_UNFENCED": "1"}
        self._patience = patience
        self._struck = []  # Each fault, and how many takeovers had come before it.
        self._tasks = []
        self._began = time.monotonic()

    async def run(self):
        cluster = self._cluster
        async with AsyncExitStack() as stack:
            stack.callback(cluster.kill)
            async with asyncio.timeout(FAULT_LIMIT):
                await cluster.start()
                proxy = await stack.enter_async_context(Proxy([node.port for node in cluster.nodes]))
                fleet = Fleet(cluster, proxy, self._folder, self._variables)
                stack.push_async_callback(fleet.kill)
                await fleet.start()
            client = await stack.enter_async_context(trouper.connect(cluster.url, namespace=NAMESPACE))
            stack.push_async_callback(cancel, self._tasks)
            users, faults = Users(client, self._folder), Faults(cluster, fleet, proxy, self._chance)
            self._tasks.append(asyncio.create_task(faults.watch(client)))
            has_finished = await self._work(users, faults)
            await self._drain()
            trouble = [*users.complaints, *fleet.trouble(), *([] if has_finished else ["the work came to a stand"])]
            await fleet.kill()
            checker = Checker(await evidence.gather(cluster.url, NAMESPACE, self._folder))
            takeovers = checker.counts()["takeovers"]
            if not await within(30, until(lambda: faults.takeovers.total() == takeovers)):
                trouble.append(f"a tap saw {faults.takeovers.total()} of the journal's {takeovers} takeovers")
        return self._report(checker, users, trouble)

    async def _work(self, users, faults):
        """Only a round's work is sent before its fault is repaired, so every fault finds work in flight."""
        sent, rounds = 0, len(self._schedule)
        for number, fault in enumerate(self._schedule):
            jobs = self._jobs[number::rounds]
            runs = sum(len(job.turns) for job in jobs)
            self._tasks += [asyncio.create_task(users.visit(job)) for job in jobs]
            if not await self._progress(users, sent + runs * self._chance.uniform(0.05, 0.3)):
                return False
            sent += runs
            ended, takeovers = users.ended, faults.takeovers.total()
            async with asyncio.timeout(FAULT_LIMIT):
                victim = await getattr(faults, fault)()
            self._struck.append((fault, takeovers))
            print(f"{time.monotonic() - self._began:4.0f} s  after {ended:,} runs, {fault}: {victim}", flush=True)
        return await self._progress(users, sent)

    async def _progress(self, users, goal):
        while (ended := users.ended) < goal:
            if not await within(self._patience, until(lambda: users.ended > ended)):
                return False
        return True

    async def _drain(self):
        connection = await nats.connect(self._cluster.url.split(","))

        async def is_drained():
            return not any((await evidence.queued(connection.jetstream(timeout=30), NAMESPACE)).values())

        await within(self._patience, until(is_drained))
        await connection.close()

    def _report(self, checker, users, trouble):
        counts, takeovers = checker.counts(), Counter()
        ends = [*(before for _, before in self._struck[1:]), counts["takeovers"]]
        for (fault, before), end in zip(self._struck, ends, strict=False):
            takeovers[fault] += end - before
        findings = checker.findings() + [Finding("trouble", each) for each in trouble]
        counts |= {"calls repeated after a timeout": users.timeouts, "seconds": round(time.monotonic() - self._began)}
        return Report(Counter(fault for fault, _ in self._struck), takeovers, counts, checker.poisoned, findings)
