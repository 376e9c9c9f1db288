"""Two hosts on one machine: network namespaces, joined by a veth pair and to nothing else. It needs no root."""

import asyncio
import os
import shlex
import shutil
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest

from tests.support.processes import Process

_STAY = ("sh", "-c", "echo up && exec cat")  # Holds the namespaces for as long as its input is open.


class Host:
    def __init__(self, processes, holder):
        self._processes = processes
        self.pid = holder.pid
        self.enter = ("nsenter", "-t", str(holder.pid), "--user", "--net", "--mount", "--preserve-credentials")

    async def start(self, command, folder="/"):
        """As if typed into a shell there, which has none of this test's settings."""
        return await _spawn(self._processes, *self.enter, "sh", "-c", f"cd {shlex.quote(str(folder))} && {command}")

    async def run(self, command, folder="/"):
        code, out, err = await (await self.start(command, folder)).finished()
        assert code == 0, err
        return out


async def two_hosts(processes):
    """At 10.77.0.1 and 10.77.0.2."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "mount") if not shutil.which(tool, path=_path())]:
        pytest.skip(f"Network namespaces need {', '.join(missing)}.")
    one = await _host(processes, "unshare", "--user", "--map-root-user")
    two = await _host(processes, *one.enter, "unshare")
    linking = await one.start(f"ip link add lan type veth peer name lan netns {two.pid}")
    if (linked := await linking.finished()).code:
        pytest.skip(f"A veth pair cannot be made here: {linked.err.strip()}")
    for number, host in enumerate((one, two), 1):
        await host.run(f"ip link set lo up && ip address add 10.77.0.{number}/24 dev lan && ip link set lan up")
    return one, two


async def _host(processes, *unshare):
    holder = await _spawn(processes, *unshare, "--net", "--mount", *_STAY)
    if not await holder.process.stdout.readline():
        pytest.skip(f"Namespaces cannot be made here: {(await holder.finished()).err.strip()}")
    return Host(processes, holder)


async def _spawn(processes, *command):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("NATS_", "TROUPER_"))}
    process = await asyncio.create_subprocess_exec(
        *command, env={**variables, "PATH": _path()}, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    processes.started.append(Process(process))
    return processes.started[-1]


def _path():
    return os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"))
