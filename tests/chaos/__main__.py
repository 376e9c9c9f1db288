"""`make chaos`: runs through three NATS servers and three workers, under faults. The model is scripted.

The seed fixes the work, the order of the faults and the progress at which each strikes. It cannot fix the timing.
"""

import argparse
import asyncio
import logging
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos.checker import EFFECT_REPEATED, ENDED_TWICE, grouped
from tests.chaos.trial import Trial
from trouper.loops import new_loop
from trouper.runtime.broker.binary import find_server

FAULTS = [
    "worker_kill",
    "worker_freeze",
    "worker_cut_off",
    "stream_leader_kill",
    "consumer_leader_kill",
    "broker_restart",
    "stream_leader_freeze",
    "leader_and_worker_kill",
    "rolling_restart",
]
RUNS_A_FAULT = 250


def show(report):
    print(f"\n{'Fault':26}{'Times':>6}{'Takeovers':>11}")
    for fault in sorted(report.faults, key=FAULTS.index):
        print(f"{fault:26}{report.faults[fault]:6}{report.takeovers[fault]:11,}")
    print()
    for name, count in report.counts.items():
        print(f"{name:35}{count:8,}")
    for event in report.poisoned:
        print(f"Failed as poison: {event.run or event.actor}")
    print(f"{'findings':35}{len(report.findings):8,}")
    for kind, findings in grouped(report.findings, lambda finding: finding.kind).items():
        print(f"  {kind}: {len(findings)}", *(f"    {each.detail:.200}" for each in findings[:3]), sep="\n")


def verdict(report, *, fenced):
    """What is wrong, if anything."""
    if not fenced:
        is_caught = {ENDED_TWICE, EFFECT_REPEATED} & {finding.kind for finding in report.findings}
        return None if is_caught else "The checker did not notice that the fence was off."
    if report.findings:
        return "A guarantee was broken."
    if idle := [fault for fault in report.faults if fault.startswith("worker") and not report.takeovers[fault]]:
        return f"No takeover followed {idle[0]}, so it proved nothing. Give each fault more runs."
    return None


async def attempt(options, folder):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    binary, kinds = options.nats_server or find_server(), options.only or FAULTS
    count = options.faults or max(options.runs // RUNS_A_FAULT, len(kinds))
    faults = [kinds[number % len(kinds)] for number in range(count)]
    control = {"fenced": False, "patience": 5} if options.no_fence else {}
    return await Trial(binary, folder, seed=options.seed, runs=options.runs, faults=faults, **control).run()


def main():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument(
        "--faults", type=int, help=f"By default one in {RUNS_A_FAULT} runs, and at least one of a kind."
    )
    parser.add_argument("--only", action="append", choices=FAULTS, help="Use only this fault. Repeat it for more.")
    parser.add_argument("--no-fence", action="store_true", help="Remove the fence. Passes only if the checker objects.")
    parser.add_argument("--nats-server", type=Path)
    options = parser.parse_args()

    folder = Path(tempfile.mkdtemp(prefix="trouper-chaos-"))
    (folder / "trouper.toml").touch()
    logging.basicConfig(filename=folder / "driver.log", format="%(asctime)s %(message)s")
    print(f"Seed {options.seed}, {options.runs:,} runs, fence {'OFF' if options.no_fence else 'on'}, in {folder}")
    with asyncio.Runner(loop_factory=new_loop) as runner:
        report = runner.run(attempt(options, folder))
    show(report)
    if problem := verdict(report, fenced=not options.no_fence):
        sys.exit(f"\nFAILED. {problem} The logs and the stores are in {folder}.")
    shutil.rmtree(folder)
    print("\nPassed: the checker objects when the fence is off." if options.no_fence else "\nPassed.")


main()
