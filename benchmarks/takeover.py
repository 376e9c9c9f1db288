"""How long after `kill -9` another worker carries on a run, with default settings."""

import asyncio
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import servers

from trouper import Agent, connect
from trouper.testing import ScriptedModel

TRIALS, RUNS = 8, 50
thinker = Agent("thinker", model=ScriptedModel(lambda _: asyncio.sleep(3600)))


def trial(url, number):
    """The seconds until the last of the killed worker's runs has asked the model again."""
    namespace = f"trial{number}"
    command = [sys.executable, "-m", "trouper", "worker", __file__, "--url", url, "--namespace", namespace]
    with ExitStack() as stack:

        def worker():
            started = stack.enter_context(servers.process(command, stdout=subprocess.PIPE))
            started.stdout.readline()
            return started

        client, victim = stack.enter_context(connect(url, namespace=namespace)), worker()
        for _ in range(RUNS):
            client.submit("thinker", "Think.")
        calls = client.tap("llm.call.before", since="1h")
        for _ in range(RUNS):
            next(calls)
        worker()
        time.sleep(1 + random.random())  # Anywhere between two heartbeats.
        victim.kill()
        killed = time.perf_counter()
        for _ in range(RUNS):
            next(calls)
        calls.close()
        return time.perf_counter() - killed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, servers.nats(Path(folder)) as store:
        os.chdir(folder)
        times = [trial(store.variables["NATS_URL"], number) for number in range(TRIALS)]
    print(f"\nTakeover of {RUNS} runs: median {statistics.median(times):.2f} s, longest {max(times):.2f} s.")
