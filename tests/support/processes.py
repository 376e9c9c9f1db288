"""Real `trouper` processes, which a test can kill and freeze."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

APPS = Path(__file__).parents[1] / "apps"


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


class Process:
    def __init__(self, process):
        self.process = process
        self.pid = process.pid

    async def line(self, containing="", *, err=False):
        stream = self.process.stderr if err else self.process.stdout
        while line := (await stream.readline()).decode():
            if containing in line:
                return line.rstrip("\n")
        raise AssertionError(f"The process ended without saying {containing!r}: {await self.finished()}")

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    async def kill(self):
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
        return await self.finished()

    async def finished(self, stdin=None):
        out, err = await self.process.communicate(stdin)
        return Finished(self.process.returncode, out.decode(), err.decode())


class Processes:
    def __init__(self):
        self.started = []

    async def python(self, *arguments, cwd=None, **variables):
        environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
        process = await asyncio.create_subprocess_exec(
            sys.executable, *map(str, arguments), env=environment, cwd=cwd, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
        self.started.append(Process(process))
        return self.started[-1]

    async def start(self, *arguments, **options):
        return await self.python("-m", "trouper", *arguments, **options)

    async def trouper(self, *arguments, stdin=None, **options):
        return await (await self.start(*arguments, **options)).finished(stdin)

    async def worker(self, app, *arguments, **variables):
        worker = await self.start("worker", APPS / app, *arguments, **variables)
        worker.id = (await worker.line("ready")).split()[1]
        return worker

    async def close(self):
        for each in self.started:
            if err := (await each.kill()).err:
                print(f"Process {each.pid} said:\n{err}")
