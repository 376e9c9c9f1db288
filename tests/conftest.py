import logging
import os
import re
import secrets
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import nats
import pytest

import trouper
from tests.support.broker import ContainerBroker, LocalBroker
from tests.support.cluster import Cluster
from tests.support.processes import Processes
from tests.support.provider import Provider
from trouper.bus.bus import Bus
from trouper.providers.config import built_in
from trouper.runtime.broker.binary import find_server

SETTING = re.compile(r"(TROUPER|NATS|OPENAI|AZURE_OPENAI|AWS|VAULT)_.*|TIER\d_MODELS|.*_PROXY")
PROVIDER_VARIABLES = {name for each in built_in().values() for name in (*each.key_variables, *each.url_variables)}


def pytest_addoption(parser):
    parser.addoption("--model-url", help="A Chat Completions server, for the tests marked real_model.")
    parser.addoption("--model-name", help="The model to ask it for.")
    parser.addoption("--nats-server", type=Path, help="Run against this binary, such as an older release.")
    parser.addoption(
        "--nats-container",
        nargs="?",
        const="nats:2.10.27",
        metavar="IMAGE",
        help="Run against NATS in a container. Tests that kill their broker still start a local one.",
    )


@pytest.fixture(scope="session")
def binary(request):
    return request.config.getoption("--nats-server") or find_server()


@pytest.fixture(scope="session")
def shared_broker(request, binary, tmp_path_factory):
    image = request.config.getoption("--nats-container")
    broker = ContainerBroker(image) if image else LocalBroker(binary, tmp_path_factory.mktemp("broker"))
    yield broker
    logging.getLogger("trouper").disabled = True  # Blocking scripts stay connected until the process ends.
    broker.stop()


@pytest.fixture(autouse=True)
def project(shared_broker, tmp_path, monkeypatch):
    """Each test has a folder and a namespace of its own, and none of the developer's settings or keys."""
    for name in list(os.environ):
        if name in PROVIDER_VARIABLES or SETTING.fullmatch(name.upper()):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("NATS_URL", shared_broker.url)
    monkeypatch.setenv("TROUPER_NAMESPACE", f"t{secrets.token_hex(6)}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trouper.toml").touch()
    return tmp_path


@pytest.fixture
def namespace():
    return os.environ["TROUPER_NAMESPACE"]


@pytest.fixture
def start_broker(binary, tmp_path_factory, monkeypatch):
    """Gives the test a broker to itself. Ask for it before any fixture that connects."""
    started = []

    def start(config="jetstream {}"):
        started.append(LocalBroker(binary, tmp_path_factory.mktemp("broker"), config))
        monkeypatch.setenv("NATS_URL", started[-1].url)
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def broker(start_broker):
    return start_broker()


@pytest.fixture(scope="session")
def can_replicate(binary):
    said = subprocess.run([binary, "--version"], capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.findall(r"\d+", said)[:3])) >= (2, 10, 27)


@pytest.fixture
def unstarted(binary, can_replicate, tmp_path_factory, monkeypatch):
    if not can_replicate:
        pytest.skip("Replicated streams need NATS 2.10.27.")
    cluster = Cluster(binary, tmp_path_factory.mktemp("cluster"))
    monkeypatch.setenv("NATS_URL", cluster.url)
    yield cluster
    cluster.kill()


@pytest.fixture
async def cluster(unstarted):
    """Ask for it before any fixture that connects."""
    await unstarted.start()
    return unstarted


@pytest.fixture
def embedded(monkeypatch):
    monkeypatch.delenv("NATS_URL")


@pytest.fixture
def hasty(monkeypatch):
    """Workers give each other up sooner than by default. A wrong guess is safe, so only time is at stake."""
    monkeypatch.setenv("TROUPER_LEASE", "0.5")
    monkeypatch.setenv("TROUPER_GRACE", "2")


@pytest.fixture
async def client():
    async with trouper.connect() as client:
        yield client


@pytest.fixture
async def bus(namespace):
    async with Bus(os.environ["NATS_URL"], namespace=namespace) as bus:
        yield bus


@pytest.fixture
async def plain():
    """A NATS client that knows nothing of Trouper."""
    connection = await nats.connect(os.environ["NATS_URL"])
    yield connection
    await connection.close()


@pytest.fixture
async def serve():
    """Starts a worker in the test's own process."""
    async with AsyncExitStack() as stack:

        async def serve(*hosted, **options):
            return await stack.enter_async_context(trouper.Worker(*hosted, **{"drain_timeout": 0.1, **options}))

        yield serve


@pytest.fixture
async def processes():
    processes = Processes()
    yield processes
    await processes.close()


@pytest.fixture
async def provider():
    provider = await Provider().start()
    yield provider
    await provider.close()
