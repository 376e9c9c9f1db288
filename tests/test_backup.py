"""`trouper backup` and `trouper restore`."""

import asyncio
import io
import json
import os
import random
import stat
import tarfile
from pathlib import Path

import nats
import pytest

import trouper
from tests.apps import shop
from tests.support.broker import LocalBroker
from tests.support.effects import effects, release
from tests.support.waiting import first, until
from trouper import BrokerError, Conflict, NotFound, StoreFull, UsageError
from trouper.bus import backup as backups
from trouper.bus.access import Access
from trouper.bus.backup import backup, restore
from trouper.runtime.broker.binary import find_server

FILE = Path("saved.tar")
NOISE = random.Random(1).randbytes(1_000_000).hex()
CAREFUL = """
from tests.apps.shop import charge, model, shop
from trouper import Agent, tool

@tool(approval=True)
def refund(item: str) -> str:
    with open("effects", "a") as log:
        log.write(f"refund {item}\\n")
    return f"refunded {item}"

careful = Agent("careful", model=model, tools=[charge, refund])
"""


def here():
    return Access(os.environ["NATS_URL"]), os.environ["TROUPER_NAMESPACE"]


async def streams():
    """All that the broker has, by name."""
    async with await nats.connect(os.environ["NATS_URL"].split(",")) as plain:
        return {each.config.name: each for each in await plain.jetstream().streams_info()}


async def backlog():
    async with trouper.connect() as client:
        return await client.backlog()


@pytest.fixture
async def saved(broker, start_broker):
    """A backup of one finished run and two queued ones, and a new broker to restore it on."""
    async with trouper.connect() as client:
        async with trouper.Worker(shop.shop):
            await (await client.submit("shop", "One", session="s")).result()
        await client.submit("shop", "Two", session="s")
        await client.submit("shop", NOISE, session="large")
    await backup(*here(), FILE)
    return start_broker()


@pytest.fixture
def newest(tmp_path_factory):
    """With `--nats-server` naming an older release, a move to this broker is an upgrade."""
    broker = LocalBroker(find_server(), tmp_path_factory.mktemp("newest"))
    yield broker
    broker.stop()


@pytest.mark.parametrize("target", ["the same release", "the newest release"])
async def test_unfinished_runs_finish_on_a_new_broker(
    hasty, broker, start_broker, newest, processes, project, monkeypatch, target
):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    (app := project / "careful.py").write_text(CAREFUL)
    worker = await processes.worker(app)
    async with trouper.connect() as client:
        await (await client.submit("shop", "charge done", session="s")).result()
        runs = [
            await client.submit("shop", "charge a; hold b; charge c"),
            await client.submit("shop", "charge d; hold_again e"),
            await client.submit("careful", "charge f; refund g"),
        ]
        await first(runs[-1].stream(), "approval.before")
        await until(lambda: sum(line.startswith("hold") for line in effects()) == 2)
        await worker.kill()
        runs += [await client.submit("shop", "charge h"), await client.submit("shop", f"charge i;{NOISE}")]
    said = await processes.trouper("backup", FILE)
    assert (said.code, said.err, stat.S_IMODE(FILE.stat().st_mode)) == (0, "", 0o600)
    broker.stop()

    monkeypatch.setenv("NATS_URL", (start_broker() if target == "the same release" else newest).url)
    assert await backlog() == {}  # Which makes empty streams.
    restored = await processes.trouper("restore", FILE, "--json")
    assert (restored.code, restored.err) == (0, "")
    assert {name: each.state.messages for name, each in (await streams()).items()} == restored.lines[0]["messages"]
    release()
    await processes.worker(app)
    async with trouper.connect() as client:
        (request,) = await client.approvals()
        await client.approve(request.id)
        outputs = [(await client.run(each.id).result()).output for each in runs]
        assert (await (await client.submit("shop", "Hi", session="s")).result()).output == "Hi after 2 turns"
    assert ("its outcome is unknown" in outputs[0], outputs[0].endswith("charged c")) == (True, True)
    assert outputs[1:] == ["charged d; held e", "charged f; refunded g", "charged h", "charged i"]
    assert sorted(line.split()[1] for line in effects()) == sorted(["done", *"abcdeefghi"])
    await until(is_idle)


async def is_idle():
    return not await backlog()


@pytest.mark.parametrize("left", [0, 1])
async def test_a_restored_queue_survives_a_kill_of_the_broker(broker, newest, monkeypatch, namespace, left):
    """If an empty one counted from 1 again, the session's cursor would pass over new tasks."""

    async def is_queued(count):
        state = (await streams())[f"{namespace}_tasks"].state
        return (state.messages, state.last_seq) == (count, count + 3)

    async with trouper.connect() as client, trouper.Worker(shop.shop):
        for _ in range(left):
            await client.submit("nobody", "Hi")
        for _ in range(3):
            await (await client.submit("shop", "Hi", session="s")).result()
        await until(lambda: is_queued(left))
        await backup(*here(), FILE)
    monkeypatch.setenv("NATS_URL", newest.url)
    await restore(*here(), FILE)
    newest.restart()
    assert await is_queued(left)
    async with trouper.connect() as client, trouper.Worker(shop.shop):
        assert (await (await client.submit("shop", "Hi", session="s")).result()).output == "Hi after 3 turns"


async def test_the_file_is_a_tar_with_a_manifest_and_consumers_come_back(saved, namespace):
    with tarfile.open(FILE) as tar:
        manifest, members = json.load(tar.extractfile("manifest.json")), tar.getnames()
    names = [each["name"] for each in manifest["streams"]]
    assert (manifest["namespace"], names[-1]) == (namespace, f"{namespace}_blobs")
    assert members == [*(f"{name}.tar.s2" for name in names), "manifest.json"]
    await restore(*here(), FILE)
    found = await streams()
    assert (set(found), found[f"{namespace}_tasks"].state.consumer_count > 0) == (set(names), True)


@pytest.mark.parametrize("busy_for", [1, backups.ATTEMPTS])
async def test_a_backup_is_tried_again_if_an_actor_writes_meanwhile(client, serve, monkeypatch, project, busy_for):
    await serve(shop.shop)
    await (await client.submit("shop", "Hi")).result()
    await backup(*here(), FILE)
    save, before, runs = backups._save, FILE.read_bytes(), []

    async def save_while_busy(connection, stream, writer):
        snapshot = await save(connection, stream, writer)
        if stream.endswith("_journal") and len(runs) < busy_for:
            runs.append(await (await client.submit("shop", "Hi")).result())
        return snapshot

    monkeypatch.setattr(backups, "_save", save_while_busy)
    monkeypatch.setattr(backups, "RETRY_PAUSE", 0)
    if busy_for < backups.ATTEMPTS:
        counts = {each.name: each.state["messages"] for each in (await backup(*here(), FILE)).streams}
        journal = f"{here()[1]}_journal"
        assert counts[journal] == (await client._bus.streams.state(journal))["messages"]
    else:
        with pytest.raises(Conflict, match="Stop the workers"):
            await backup(*here(), FILE)
        assert FILE.read_bytes() == before
    assert not list(project.glob(".trouper-backup-*"))


async def test_a_backup_that_loses_its_broker_leaves_no_file(broker, client, monkeypatch, project):
    await client.submit("shop", NOISE * 10)
    write, written = backups.Writer.write, []

    def write_and_kill(self, data):
        written.append(len(data))
        if sum(written) > 1_000_000:
            broker.stop()
        write(self, data)

    monkeypatch.setattr(backups.Writer, "write", write_and_kill)
    with pytest.raises(BrokerError, match=r"broke off|did not answer"):
        await backup(*here(), FILE)
    assert [each.name for each in project.iterdir()] == ["trouper.toml"]


async def test_a_backup_replaces_only_a_backup_and_never_with_nothing(client, project):
    with pytest.raises(NotFound, match="holds nothing"):
        await backup(*here(), FILE)
    await client.submit("shop", "Hi")
    Path("app.py").write_text("precious = 1")
    for path, message in (("app.py", "is not a backup"), (".", "is not a backup"), ("no/such", "Cannot write no/such")):
        with pytest.raises(UsageError, match=message):
            await backup(*here(), Path(path))
    assert {each.name for each in project.iterdir()} == {"trouper.toml", "app.py"}
    assert Path("app.py").read_text() == "precious = 1"


async def test_a_bad_file_is_refused_before_anything_is_changed(saved, namespace, processes):
    def tar_of(name, data):
        with tarfile.open(fileobj=(made := io.BytesIO()), mode="w") as tar:
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
        return made.getvalue()

    whole, bad = FILE.read_bytes(), Path("bad.tar")
    middle = len(whole) // 2
    for content, message in (
        *((whole[:length], "cut short") for length in (0, 100, 512, middle, whole.rindex(b"sha256"))),
        (b"Some text.\n" * 1000, "not a Trouper backup"),
        (tar_of("notes.txt", b"Hi"), "not a Trouper backup"),
        (tar_of("manifest.json", b"[1]"), "not a Trouper backup"),
        (tar_of("manifest.json", b'{"format": "trouper-backup/2"}'), "with the Trouper that made it"),
        (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], "fails its checksum"),
    ):
        bad.write_bytes(content)
        with pytest.raises(UsageError, match=message):
            await restore(*here(), bad)
    for arguments, message in (
        (["gone"], "Cannot read gone"),
        ([FILE, "--namespace", "x"], f"--namespace {namespace}"),
    ):
        code, _, err = await processes.trouper("restore", *arguments)
        assert (code, err.count("\n"), message in err) == (1, 1, True)
    assert await streams() == {}


async def test_a_namespace_that_is_in_use_is_not_restored_over(saved):
    async with trouper.Worker(shop.shop):
        with pytest.raises(Conflict, match="A worker is using"):
            await restore(*here(), FILE)
    async with trouper.connect() as client:
        await client.submit("other", "Hi")
    with pytest.raises(Conflict, match="already holds data"):
        await restore(*here(), FILE)
    assert await backlog() == {"other": 1}


@pytest.mark.parametrize("loaded", range(1, 6))
async def test_a_restore_that_is_stopped_leaves_a_namespace_that_only_a_restore_can_use(saved, monkeypatch, loaded):
    load, done, stuck = backups._load, [], asyncio.Event()

    async def load_and_stick(*arguments):
        done.append(await load(*arguments))
        if len(done) == loaded:
            stuck.set()
            await asyncio.Future()

    monkeypatch.setattr(backups, "_load", load_and_stick)
    restoring = asyncio.create_task(restore(*here(), FILE))
    await stuck.wait()
    with pytest.raises(Conflict, match="Another restore"):
        await restore(*here(), FILE)
    await trouper.loops.cancel([restoring])
    saved.restart()
    with pytest.raises(BrokerError, match=r"has not finished.*`trouper restore` again"):
        await backlog()
    await restore(*here(), FILE)
    assert await backlog() == {"shop": 2}


async def test_a_restore_that_does_not_fit_leaves_nothing(saved, start_broker):
    start_broker("jetstream { max_file_store: 500KB }")
    with pytest.raises(StoreFull):
        await restore(*here(), FILE)
    assert await streams() == {}


async def test_a_restore_keeps_as_many_replicas_as_the_target_has(saved, cluster, start_broker):
    await restore(*here(), FILE)
    assert {each.config.num_replicas for each in (await streams()).values()} == {3}
    async with trouper.connect() as client, trouper.Worker(shop.shop):
        assert (await (await client.submit("shop", "Three", session="s")).result()).output == "Three after 2 turns"
        await until(is_idle)
        await backup(*here(), FILE)
    start_broker()
    await restore(*here(), FILE)
    assert {each.config.num_replicas for each in (await streams()).values()} == {1}
