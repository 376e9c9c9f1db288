"""The same agent on Trouper and on its peers, side by side. docs/performance.md has the method."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import servers

HERE = Path(__file__).resolve().parent
VENVS = HERE.parent / ".cache"


class Subject(NamedTuple):
    python: Path
    driver: list[str]
    store: Callable


class Workload(NamedTuple):
    steps: int
    warm_up: list[tuple[int, int]]
    runs: int
    at_once: int


class Cost(NamedTuple):
    cpu_ms: float
    store_cpu_ms: float
    seconds: float
    stored_bytes: float


LANGGRAPH, AGNO = "LangGraph + Postgres", "Agno, storing nothing"
OURS, ON_A_TIMER = Path(sys.executable), partial(servers.nats, sync="2m")
SUBJECTS = {
    "Trouper, script": Subject(OURS, ["with_trouper.py", "script"], servers.nats),
    "Trouper, client and worker": Subject(OURS, ["with_trouper.py", "fleet"], servers.nats),
    "Trouper, script, syncing on a timer": Subject(OURS, ["with_trouper.py", "script"], ON_A_TIMER),
    LANGGRAPH: Subject(VENVS / "langgraph/bin/python", ["with_langgraph.py"], servers.postgres),
    AGNO: Subject(VENVS / "agno/bin/python", ["with_agno.py"], servers.nothing),
}
W1, W2 = Workload(5, [(1, 1), (50, 50)], 300, 50), Workload(200, [], 1, 1)
QUIET = {"AGNO_TELEMETRY": "false", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}


def cpu_seconds(pids):
    """Of these processes and all their descendants, dead ones included."""
    family = [member for pid in pids for member in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True))]
    return sum(sum(member.cpu_times()[:4]) for member in family)


def measure(subject, workload):
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.model() as model,
        subject.store(Path(folder)) as store,
    ):
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "BENCH_STEPS": str(workload.steps)}
        variables |= {"OPENAI_BASE_URL": f"{model}/v1", "OPENAI_API_KEY": "none", **QUIET, **store.variables}
        command = [subject.python, HERE / "drivers" / subject.driver[0], *subject.driver[1:]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, env=variables, cwd=folder, **pipes) as driver:

            def load(runs, at_once):
                print(runs, at_once, file=driver.stdin, flush=True)
                if driver.stdout.readline() != "done\n":
                    sys.exit(f"{subject.driver[0]} failed.")

            driver.stdout.readline()
            for each in workload.warm_up:
                load(*each)
            stored = store.stored_bytes()
            own, served, began = cpu_seconds([driver.pid]), cpu_seconds(store.pids), time.perf_counter()
            load(workload.runs, workload.at_once)
            seconds = time.perf_counter() - began
            own, served = cpu_seconds([driver.pid]) - own, cpu_seconds(store.pids) - served
            stored = store.stored_bytes() - stored
        with urllib.request.urlopen(f"{model}/counts") as response:
            counts = json.load(response)
    runs = workload.runs + sum(runs for runs, _ in workload.warm_up)
    if counts != {"requests": runs * (workload.steps + 1), "wrong": 0}:
        sys.exit(f"{subject.driver[0]} did not do the work: {counts}")
    return Cost(1000 * (own + served) / workload.runs, 1000 * served / workload.runs, seconds, stored / workload.runs)


def medians(names, workload, repeats):
    """The subjects take turns, so that a noisy minute falls on all alike."""
    rounds = [{name: measure(SUBJECTS[name], workload) for name in names} for _ in range(repeats)]
    return {name: Cost(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True))) for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="Only the subjects whose names hold this.")
    options = parser.parse_args()
    names = [name for name in SUBJECTS if options.only in name]
    many, long = medians(names, W1, options.repeats), medians(names, W2, options.repeats)

    def share(name, peer):
        return f"{many[name].cpu_ms / many[peer].cpu_ms:.2f}" if peer in many else ""

    print("| | W1 CPU-ms a run | in the store | of LangGraph's | of Agno's | W1 runs/s | W2 seconds | W2 MB stored |")
    print("|---|---|---|---|---|---|---|---|")
    for name in names:
        one, two = many[name], long[name]
        print(
            f"| {name} | {one.cpu_ms:.2f} | {one.store_cpu_ms:.2f} | {share(name, LANGGRAPH)} | {share(name, AGNO)} "
            f"| {W1.runs / one.seconds:.0f} | {two.seconds:.2f} | {two.stored_bytes / 1e6:.2f} |"
        )


if __name__ == "__main__":
    main()
