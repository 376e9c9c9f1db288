"""The embedded broker, and where its binary comes from."""

import asyncio
import functools
import hashlib
import http.server
import io
import json
import os
import signal
import stat
import tarfile
import threading
from pathlib import Path

import pytest

import trouper
from tests.support.broker import free_port
from tests.support.effects import effects, release
from tests.support.processes import APPS
from tests.support.waiting import until
from trouper import BrokerError
from trouper.runtime.broker import binary as binaries
from trouper.runtime.broker.embedded import Endpoint

pytestmark = pytest.mark.usefixtures("embedded")


def endpoint():
    return Endpoint.model_validate_json(Path(".trouper/broker.json").read_text())


async def test_two_scripts_run_at_once_and_a_tap_in_a_third_terminal_sees_both(processes, project):
    (project / "deep/down").mkdir(parents=True)
    tap = await processes.start("tap", "agent.run.after", "--json", "--since", "1m", cwd=project / "deep/down")
    scripts = [await processes.python(APPS / "script.py", f"hold {name}", name) for name in "ab"]
    await until(lambda: len(effects()) == 2)
    release()
    assert [await each.finished() for each in scripts] == [(0, "held a\n", ""), (0, "held b\n", "")]
    assert {json.loads(await tap.line())["session"] for _ in "ab"} == {"a", "b"}
    assert list(project.rglob(".trouper")) == [project / ".trouper"]


async def test_it_outlives_its_starter_stops_with_its_last_user_and_keeps_its_data(processes):
    starter = await processes.worker("shop.py")
    async with trouper.connect() as client:
        await starter.kill()
        run = await client.submit("shop", "Hi")
    await until(lambda: not endpoint().answers())
    assert (await processes.trouper("runs", "list", "--json")).lines[0]["id"] == run.id


async def test_it_is_private_and_syncs_each_write(client):
    home = Path(".trouper")
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert {stat.S_IMODE((home / name).stat().st_mode) for name in ("broker.conf", "broker.json")} == {0o600}
    assert ((home / ".gitignore").read_text(), endpoint().host) == ("*\n", "127.0.0.1")
    assert "sync_interval: always" in (home / "broker.conf").read_text()
    with pytest.raises(BrokerError, match="refused the token"):
        await trouper.connect(f"127.0.0.1:{endpoint().port}").__aenter__()


async def test_it_is_started_again_if_it_dies(client):
    await client.submit("shop", "One")
    os.kill(int(Path(".trouper/broker.pid").read_text()), signal.SIGKILL)
    await client.submit("shop", "Two")
    assert await client.backlog() == {"shop": 2}


async def test_trouper_broker_says_how_to_connect_and_comes_back_at_the_same_address(processes, tmp_path_factory):
    address, elsewhere = f"127.0.0.1:{free_port()}", tmp_path_factory.mktemp("elsewhere")
    broker = await processes.start("broker", "--listen", address)
    url = (await broker.line("export NATS_URL=")).partition("=")[2]
    assert url.endswith(f"@{address}")
    worker = await processes.worker("shop.py", NATS_URL=url)
    assert "already runs at" in (await processes.trouper("broker", "--listen", str(free_port()))).err
    assert "Cannot listen on" in (await processes.trouper("broker", "--listen", address, cwd=elsewhere)).err
    broker.signal(signal.SIGINT)
    assert ((await broker.finished()).code, endpoint().answers()) == (0, False)
    assert json.loads(await (await processes.start("broker", "--json")).line())["url"] == url
    await worker.line("Reconnected", err=True)
    assert (
        await processes.trouper("submit", "shop", "Hi", "--wait", NATS_URL=url, cwd=elsewhere)
    ).out == "Hi after 0 turns\n"


async def test_a_server_that_is_too_old_or_will_not_start_is_named(monkeypatch, project):
    for version, message in (("2.9.10", "not nats-server 2.10 or later"), ("2.10.0", "did not start: no room")):
        (stub := project / "stub").write_text(f'#!/bin/sh\n[ "$1" = -c ] && echo no room && exit 1\necho v{version}\n')
        stub.chmod(0o755)
        monkeypatch.setenv("TROUPER_NATS_SERVER", str(stub))
        with pytest.raises(BrokerError, match=message):
            await trouper.connect().__aenter__()


@pytest.mark.parametrize("is_intact", [True, False])
async def test_a_release_is_used_only_if_it_matches_its_published_checksum(project, monkeypatch, is_intact):
    monkeypatch.setattr(binaries.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(binaries.platform, "machine", lambda: "x86_64")
    name, folder = f"nats-server-{binaries.RELEASE}-darwin-amd64", project / binaries.RELEASE
    folder.mkdir()
    with tarfile.open(folder / f"{name}.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo(f"{name}/nats-server")
        member.size = 6
        archive.addfile(member, io.BytesIO(b"server"))
    checksum = hashlib.sha256((folder / f"{name}.tar.gz").read_bytes() if is_intact else b"").hexdigest()
    (folder / "SHA256SUMS").write_text(f"{checksum}  {name}.tar.gz\n")

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=project)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        fetching = asyncio.to_thread(binaries.from_release, project, f"http://127.0.0.1:{server.server_port}")
        (outcome,) = await asyncio.gather(fetching, return_exceptions=True)
        server.shutdown()
    assert outcome.read_bytes() == b"server" if is_intact else "does not match" in str(outcome)
    assert (project / "nats-server").exists() == is_intact
