"""Trouper with its default settings: as a script, or as a client of a worker in another process."""

import asyncio
import sys
from contextlib import asynccontextmanager

from load import MAX_STEPS, MODEL, PROMPT, add, drive

from trouper import Agent, Limits, connect

adder = Agent("adder", model=f"openai:{MODEL}", tools=[add], limits=Limits(steps=MAX_STEPS))


@asynccontextmanager
async def script():
    async def run():
        return (await adder.arun(PROMPT)).output

    yield run


@asynccontextmanager
async def fleet():
    async def run():
        return (await (await client.submit("adder", PROMPT)).result()).output

    command = (sys.executable, "-m", "trouper", "worker", __file__)
    worker = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        await worker.stdout.readline()
        async with connect() as client:
            yield run
    finally:
        worker.kill()
        await worker.wait()


if __name__ == "__main__":
    drive({"script": script, "fleet": fleet}[sys.argv[1]]())
