"""Three real NATS servers on loopback. Each reads deploy/nats.conf, as those of compose.yaml do."""

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.support.waiting import until

CONFIG = Path(__file__).parents[2] / "deploy/nats.conf"
USER, PASSWORD, ROUTE_PASSWORD = "trouper", "9lives", "1e5secret"  # NATS misreads both unless they are quoted.


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)  # Its threads run on for a moment.


def url_of(ports):
    return ",".join(f"nats://{USER}:{PASSWORD}@127.0.0.1:{port}" for port in ports)


class Node:
    def __init__(self, name, command, folder, ports, routes):
        self.name = name
        self.port, self._monitor, route_port = ports
        self.process = None
        self._command = command
        self.log = folder / f"{name}.log"
        texts = {
            "NATS_LISTEN": f"127.0.0.1:{self.port}",
            "NATS_MONITOR": f"127.0.0.1:{self._monitor}",
            "NATS_ROUTE_LISTEN": f"127.0.0.1:{route_port}",
            "NATS_STORE": folder / name,
            "NATS_USER": USER,
            "NATS_PASSWORD": PASSWORD,
            "NATS_ROUTE_PASSWORD": ROUTE_PASSWORD,
        }
        self.environment = {variable: f"'{text}'" for variable, text in texts.items()}
        self.environment |= {"NATS_NODE": name, "NATS_ROUTES": str(routes), "GOMAXPROCS": "1"}

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self.environment, stderr=log)

    def kill(self):
        if self.is_running:
            self.process.kill()
            self.process.wait()

    async def stop(self):
        self.process.terminate()
        await until(lambda: not self.is_running)

    def freeze(self):
        freeze(self.process)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    async def monitor(self, page):
        """One of the server's monitoring pages, or None if it cannot give it yet."""
        if not self.is_running:
            raise RuntimeError(f"{self.name} has stopped:\n{self.log.read_text()[-2000:]}")
        try:
            async with httpx.AsyncClient(trust_env=False, verify=False) as http:
                response = await http.get(f"http://127.0.0.1:{self._monitor}/{page}")
        except httpx.TransportError:
            return None
        return response.json() if response.is_success else None

    async def listening(self):
        await until(lambda: self.monitor("healthz?js-enabled-only=true"))

    async def healthy(self):
        while not await self.monitor("healthz"):
            await asyncio.sleep(0.1)

    async def leads(self):
        """The streams and consumers of which this server takes itself for the leader."""
        report = await self.monitor("jsz?accounts=true&consumers=true") or {}
        streams = [each for account in report.get("account_details", []) for each in account.get("stream_detail", [])]
        consumers = [each for stream in streams for each in stream.get("consumer_detail", [])]
        return {each["name"] for each in streams + consumers if each.get("cluster", {}).get("leader") == self.name}


class Cluster:
    def __init__(self, binary, folder, config=CONFIG):
        ports = free_ports(9)
        routes = [f"nats://route:{ROUTE_PASSWORD}@127.0.0.1:{port}" for port in ports[2::3]]
        command = [binary, "--config", config]
        self.nodes = [Node(f"nats-{n + 1}", command, folder, ports[3 * n : 3 * n + 3], routes) for n in range(3)]
        self.url = url_of(node.port for node in self.nodes)

    async def start(self):
        """Start whichever servers are not running, and wait until all three are healthy."""
        for node in self.nodes:
            if not node.is_running:
                node.start()
        for node in self.nodes:
            await node.healthy()

    def kill(self):
        for node in self.nodes:
            node.kill()

    async def leader(self, name, *, besides=None):
        """The server that leads a stream or a consumer, once there is one."""
        while True:
            for node in self.nodes:
                if node is not besides and node.is_running and name in await node.leads():
                    return node
            await asyncio.sleep(0.1)
