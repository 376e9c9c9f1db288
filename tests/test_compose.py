"""compose.yaml as Docker Compose reads it. No container is started."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import CONFIG, Cluster
from trouper.runtime.broker.binary import find_server
from trouper.runtime.settings import Settings

ROOT = Path(__file__).parents[1]
SECRETS = {"NATS_PASSWORD": '9 lives#"\\,}', "NATS_ROUTE_PASSWORD": "1e5"}


@pytest.fixture(scope="session")
def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        said = shutil.which(command[0]) and subprocess.run([*command, "version", "--short"], capture_output=True).stdout
        if said and not said.startswith(b"1."):
            return [*command, "--env-file", os.devnull, "--file", ROOT / "compose.yaml", "config", "--format", "json"]
    pytest.skip("Docker Compose 2 or later is not installed.")


@pytest.fixture
def services(compose):
    done = subprocess.run(compose, env=os.environ | SECRETS, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(compose, missing):
    done = subprocess.run(compose, env=os.environ | SECRETS | {missing: ""}, capture_output=True, text=True)
    assert (done.returncode != 0, f"{missing} is missing a value" in done.stderr) == (True, True)


def test_each_node_has_its_own_volume_a_loopback_port_and_the_variables_that_the_tests_set(services, binary, project):
    for tested in Cluster(binary, project).nodes:
        node = services[tested.name]
        assert node["environment"].keys() == tested.environment.keys()
        assert node["environment"]["NATS_NODE"] == tested.name
        assert [each["source"] for each in node["volumes"]] == [tested.name, str(CONFIG)]
        assert [each["host_ip"] for each in node["ports"]] == ["127.0.0.1"]


def test_nats_accepts_the_variables_even_with_awkward_passwords(services):
    environment = services["nats-1"]["environment"]
    subprocess.run([find_server(), "-t", "--config", CONFIG], env=environment, check=True)


def test_a_worker_can_be_scaled_knows_every_node_and_has_time_to_drain(services):
    worker = services["worker"]
    assert not worker.keys() & {"ports", "container_name"}
    assert worker["environment"]["NATS_URL"].split(",") == [f"nats://nats-{n}:4222" for n in (1, 2, 3)]
    assert worker["environment"]["NATS_PASSWORD"] == SECRETS["NATS_PASSWORD"]
    assert int(worker["stop_grace_period"].removesuffix("s")) > Settings.load().drain_timeout
    assert (ROOT / worker["command"][0]).is_file()
