"""Fresh servers for each measurement, on loopback. Each yields what a driver needs to reach it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import trouper
from trouper.runtime import background
from trouper.runtime.broker.binary import find_server
from trouper.runtime.broker.embedded import Endpoint


class Store(NamedTuple):
    pids: list[int]
    variables: dict[str, str]
    stored_bytes: Callable[[], int]


@contextmanager
def process(command, stop=signal.SIGKILL, **options):
    with subprocess.Popen(command, text=True, **options) as child:
        try:
            yield child
        finally:
            child.send_signal(stop)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, what):
    give_up_at = time.monotonic() + 60
    while not condition():
        if time.monotonic() > give_up_at:
            sys.exit(f"{what} did not start.")
        time.sleep(0.05)


@contextmanager
def model():
    command = [sys.executable, Path(__file__).with_name("model.py")]
    with process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


@contextmanager
def nothing(folder):
    yield Store([], {}, lambda: 0)


@contextmanager
def nats(folder, sync="always"):
    """The embedded broker's own configuration, but for when it syncs."""
    endpoint = Endpoint(host="127.0.0.1", port=free_port(), token="bench")
    (folder / "nats.conf").write_text(endpoint.config().replace("always", sync))

    def stored_bytes():
        with trouper.connect(endpoint.url) as client:
            return background.wait(client.inner._bus.streams.api("INFO"))["storage"]

    with process([find_server(), "-c", "nats.conf"], cwd=folder, stderr=subprocess.DEVNULL) as server:
        wait_until(endpoint.answers, "nats-server")
        yield Store([server.pid], {"NATS_URL": endpoint.url}, stored_bytes)


@contextmanager
def postgres(folder):
    """With its stock settings, which sync each commit."""
    if not shutil.which("pg_config"):
        sys.exit("The benchmark needs PostgreSQL's server, with pg_config on the PATH.")
    programs = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
    port = str(free_port())
    url = f"postgresql://bench@127.0.0.1:{port}/postgres"
    folder.chmod(0o777)
    options = {"cwd": folder, "user": "nobody" if os.geteuid() == 0 else None, "stdout": subprocess.DEVNULL}
    subprocess.run(
        [programs / "initdb", "-D", "data", "-U", "bench", "-A", "trust", "-E", "UTF8"], check=True, **options
    )

    def stored_bytes():
        query = "select coalesce(sum(pg_total_relation_size(relid)), 0) from pg_stat_user_tables"
        return int(subprocess.check_output([programs / "psql", "-XAt", "-c", query, url]))

    command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
    with process(command, signal.SIGQUIT, stderr=subprocess.DEVNULL, **options) as server:
        wait_until(lambda: subprocess.call([programs / "pg_isready", "-q", "-d", url]) == 0, "PostgreSQL")
        yield Store([server.pid], {"BENCH_POSTGRES": url}, stored_bytes)
