"""The package as users get it. A git install sees only what is committed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


def pip(python, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "--quiet", *arguments], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_trouper_runs_the_demo_in_an_empty_folder(tmp_path, tmp_path_factory, source):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    if source == "wheel":
        pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    pip(tmp_path / "venv/bin/python", "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert list((tmp_path / "venv").rglob("trouper/py.typed"))

    empty = tmp_path_factory.mktemp("empty")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NATS_", "TROUPER_"))}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")  # So that it must find or fetch its own nats-server.
    demo = [tmp_path / "venv/bin/trouper", "demo", "--json"]
    counts = json.loads(subprocess.run(demo, cwd=empty, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert (counts["completed"], counts["orders_refunded"], counts["refunds_repeated"]) == (60, 60, 0)
    assert list(empty.iterdir()) == []
