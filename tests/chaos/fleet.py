"""Three worker processes. The first reaches the broker only through a proxy."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import psutil

from tests.support.cluster import url_of

APP = Path(__file__).with_name("app.py")
NAMESPACE, GRACE = "chaos", 5
TROUBLE = ("is parked", "Cannot take mail", "waits for room", "connection reports", "Traceback")


class Worker:
    def __init__(self, name, url, folder, variables):
        self.name = name
        self.id = self.process = None
        self._folder = folder
        own = {name: value for name, value in os.environ.items() if not name.startswith(("NATS_", "TROUPER_"))}
        settings = {"NATS_URL": url, "TROUPER_NAMESPACE": NAMESPACE, "TROUPER_GRACE": str(GRACE)}
        self._environment = own | settings | variables

    async def start(self):
        with (self._folder / f"{self.name}.log").open("a") as log:
            command = (sys.executable, "-m", "trouper", "worker", APP)
            self.process = await asyncio.create_subprocess_exec(
                *command, cwd=self._folder, env=self._environment, stdout=PIPE, stderr=log
            )
        if b"ready" not in (said := await self.process.stdout.readline()):
            raise RuntimeError(f"{self.name} did not start. See its log in {self._folder}.")
        self.id = said.split()[1].decode()

    async def kill(self):
        if self.process and self.process.returncode is None:
            self.process.kill()
            await self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def ports_reached(self):
        return {each.raddr.port for each in psutil.Process(self.process.pid).net_connections("tcp") if each.raddr}


class Fleet:
    def __init__(self, cluster, proxy, folder, variables):
        urls = (url_of(proxy.ports), cluster.url, cluster.url)
        self.workers = [Worker(f"worker-{n}", url, folder, variables) for n, url in enumerate(urls, 1)]
        self.proxied = self.workers[0]
        self._folder = folder

    async def start(self):
        await asyncio.gather(*(worker.start() for worker in self.workers))

    async def kill(self):
        for worker in self.workers:
            await worker.kill()

    def is_in_a_call(self, worker):
        """Whether the latest effect of all is this worker's."""
        with (self._folder / "effects").open("rb") as effects:
            effects.seek(max(effects.seek(0, os.SEEK_END) - 1000, 0))
            return json.loads(effects.read().split(b"\n")[-2])["pid"] == worker.process.pid

    def trouble(self):
        """What the workers have logged or done that no fault should cause."""
        for worker in self.workers:
            if worker.process.returncode is not None:
                yield f"{worker.name} ended by itself, with status {worker.process.returncode}"
            for line in (self._folder / f"{worker.name}.log").read_text().splitlines():
                if any(sign in line for sign in TROUBLE):
                    yield f"{worker.name}: {line}"
