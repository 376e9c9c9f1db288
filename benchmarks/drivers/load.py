"""What every driver shares. For each line `RUNS AT_ONCE` on standard input it does that much, and says so."""

import asyncio
import os
import sys

import uvloop

MODEL = f"steps-{os.environ['BENCH_STEPS']}"
PROMPT = "Add numbers until you are done."
MAX_STEPS = 1000


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def drive(subject):
    """`subject` is an async context manager that yields a function which makes one run and returns its output."""

    async def lane(run, remaining):
        for _ in remaining:
            if (output := await run()) != "done":
                raise AssertionError(f"a run answered {output!r}")

    async def main():
        async with subject as run:
            print("ready", flush=True)
            while line := await asyncio.to_thread(sys.stdin.readline):
                runs, at_once = map(int, line.split())
                remaining = iter(range(runs))
                await asyncio.gather(*(lane(run, remaining) for _ in range(at_once)))
                print("done", flush=True)

    uvloop.run(main())
