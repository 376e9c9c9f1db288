"""A second host joins with the command that `trouper broker` prints."""

import json
import signal
from contextlib import asynccontextmanager

import psutil
import pytest

from tests.support.hosts import two_hosts
from tests.support.waiting import until

AGENT = """
from trouper import Agent, remote
from trouper.testing import ScriptedModel, call

reader = Agent("reader", model=ScriptedModel(call("read", name="report.txt"), "Read."), tools=[remote("files")])
"""
TOOLSET = """
from pathlib import Path
from trouper import Toolset, tool

@tool
def read(name: str) -> str:
    return Path(name).read_text()

files = Toolset("files", [read])
"""


@pytest.fixture
async def hosts(processes):
    one, two = await two_hosts(processes)
    for host in (one, two):
        await until(lambda host=host: has_carrier(host))
    return one, two


async def has_carrier(host):
    return "state UP" in await host.run("ip link show lan")


@asynccontextmanager
async def running(host, command, folder):
    """The shell may be the command's parent, and killing that alone would leave the command behind."""
    shell = await host.start(command, folder)
    try:
        yield shell
    finally:
        if shell.process.returncode is None:
            process = psutil.Process(shell.pid)
            (process.children() if process.name() == "sh" else [process])[0].send_signal(signal.SIGTERM)
            await shell.finished()


async def test_an_agent_uses_a_toolset_on_a_host_that_shares_only_a_network(hosts, project, tmp_path_factory):
    (one, two), far = hosts, tmp_path_factory.mktemp("far")
    (project / "trouper.toml").write_text('namespace = "shop"\nlease = 3')
    (project / "app.py").write_text(AGENT)
    (far / "app.py").write_text(TOOLSET)
    (far / "report.txt").write_text(report := "".join(f"Line {n}\n" for n in range(200_000)))
    await one.run(f"mount -t tmpfs none {far}")
    await two.run(f"mount -t tmpfs none {project}")

    async with running(one, "trouper broker --listen 0.0.0.0:4222", project) as broker:
        command = (await broker.line("trouper worker")).strip()
        assert command.endswith("@10.77.0.1:4222 TROUPER_NAMESPACE=shop TROUPER_LEASE=3.0 trouper worker app.py")
        assert (await two.run(f"ls -A {project}"), await one.run(f"ls -A {far}")) == ("", "")
        async with running(two, command, far) as toolset, running(one, "trouper worker app.py", project) as agent:
            assert "It hosts files" in await toolset.line("ready")
            await agent.line("ready")
            assert await one.run("trouper submit reader Go --wait", project) == "Read.\n"
            events = await one.run("trouper tap tool.call.after --name reader --since 1h --no-follow --json", project)
    assert (json.loads(events)["data"]["result"] == report, len(report) > 2**21) == (True, True)
    assert not (far / ".trouper").exists()


async def test_the_address_on_the_default_route_is_printed_first(hosts, project):
    one, _ = hosts

    async def addresses(listen):
        async with running(one, f"trouper broker --json --listen '{listen}'", project) as broker:
            return json.loads(await broker.line())["addresses"]

    await one.run("ip link add wan type veth peer name uplink && ip link add dead type veth peer name unplugged")
    await one.run("ip address add 10.78.0.1/24 dev wan && ip address add 10.79.0.1/24 dev dead")
    await one.run("ip link set wan up && ip link set uplink up && ip route add default dev wan")

    async def is_up():
        return "state UP" in await one.run("ip link show wan")

    await until(is_up)
    assert await addresses("0.0.0.0:4222") == ["10.78.0.1", "10.77.0.1"]
    assert await addresses("10.77.0.1:4222") == ["10.77.0.1"]


async def test_a_worker_notices_a_cut_link_and_comes_back(hosts, project, tmp_path_factory):
    (one, two), far = hosts, tmp_path_factory.mktemp("far")
    (far / "app.py").write_text(TOOLSET)
    async with running(one, "trouper broker --listen 0.0.0.0:4222", project) as broker:
        command = (await broker.line("trouper worker")).strip()
        assert "TROUPER_" not in command
        async with running(two, command, far) as worker:
            await worker.line("ready")
            await one.run("ip link set lan down")
            await worker.line("Lost the broker", err=True)
            await one.run("ip link set lan up")
            await worker.line("Reconnected", err=True)
            assert "files" in await one.run("trouper ps", project)
