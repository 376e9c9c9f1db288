"""The bus under faults: lost acknowledgements, stale reads, races, full stores and long outages."""

import asyncio
import os

import pytest

import trouper
from tests.support.broker import free_port
from tests.support.waiting import first, logged, types, until
from trouper import Agent, BrokerError, StoreFull, Toolset, Unreadable
from trouper.bus import connection, provisioning
from trouper.bus.address import Address
from trouper.bus.connection import Connection, Unavailable
from trouper.bus.journal import Entry, Fenced, Journal, Record
from trouper.testing import ScriptedModel, call

HERE = Address("a", "k")


def entry(writer, text=""):
    return Entry(writer, 0.0, True, None, {}, [Record("note", None, {"text": text})], None)


@pytest.fixture
def payer():
    def pay() -> str:
        agent.paid += 1
        return "paid"

    agent = Agent("payer", model=ScriptedModel(call("pay"), lambda request: request.messages[-1].text), tools=[pay])
    agent.paid = 0
    return agent


async def test_of_racing_writers_exactly_one_wins(bus):
    seq = 0
    for _ in range(20):
        outcomes = await asyncio.gather(
            *(bus.journal.append(HERE, entry(w), seq) for w in "abcd"), return_exceptions=True
        )
        (won,) = (each for each in outcomes if not isinstance(each, Fenced))
        assert (await bus.journal.head(HERE))[:3] == won[:3]
        seq = won.seq
    assert len([each async for each in bus.journal.read(HERE)]) == 20


@pytest.mark.parametrize("lost", ["write", "acknowledgement"])
async def test_a_tool_result_whose_write_or_acknowledgement_is_lost_is_stored_once(client, payer, monkeypatch, lost):
    request, faults = Connection.request, [lost]

    async def unreliable(self, subject, payload=b"", *rest, **options):
        if not (faults and b"tool.call.after" in payload):
            return await request(self, subject, payload, *rest, **options)
        if faults.pop() == "acknowledgement":
            await request(self, subject, payload, *rest, **options)
        raise Unavailable

    monkeypatch.setattr(Connection, "request", unreliable)
    assert (await payer.arun("Pay")).output == "paid"
    assert (payer.paid, faults) == (1, [])
    assert len([each async for each in client.tap("tool.call.after", follow=False)]) == 1


async def test_a_worker_that_is_served_a_stale_read_is_fenced_and_reloads(client, bus, payer, serve, monkeypatch):
    await payer.arun("Pay", session="s")
    entries = [each async for each in bus.journal.read(Address.of("payer", "s"))]
    run = await client.submit("payer", "Pay", session="s")
    head, stale = Journal.head, [entries[1]]  # In which the first payment is in flight.

    async def stale_head(self, address):
        return stale.pop() if stale else await head(self, address)

    monkeypatch.setattr(Journal, "head", stale_head)
    await serve(payer)
    assert ((await run.result()).output, payer.paid, stale) == ("paid", 2, [])
    assert [each async for each in client.tap("actor.takeover", follow=False)] == []


@pytest.mark.parametrize("limit", [2**20, 64 * 1024])
async def test_entries_of_every_size_around_the_brokers_limit_are_stored(start_broker, namespace, limit):
    url = start_broker(f"max_payload: {limit}\njetstream {{}}").url
    async with trouper.bus.bus.Bus(url, namespace=namespace) as bus:
        seq, threshold = 0, min(256 * 1024, limit - 8192)
        for size in (*range(limit - 60, limit + 1, 5), *range(threshold - 40, threshold, 4), 20 * limit):
            seq = (await bus.journal.append(HERE, entry("w", "x" * size), seq)).seq
            assert len((await bus.journal.head(HERE)).entry.records[0].data["text"]) == size
        assert bus.connection.reconnects == 0


async def test_a_missing_blob_is_an_error_and_not_a_hang(bus, plain, namespace):
    await bus.journal.append(HERE, entry("w", "x" * 1_000_000), 0)
    await plain.jetstream().purge_stream(f"{namespace}_blobs")
    with pytest.raises(Unreadable, match="holds 0 of a blob"):
        await bus.journal.head(HERE)


async def test_a_journal_from_a_newer_release_is_a_loud_error_and_stays_untouched(
    client, bus, plain, payer, serve, caplog
):
    await plain.request(bus.subjects.journal(Address.of("payer", "s")), b"\xc1\x02\x00\x90")
    with pytest.raises(Unreadable, match=r"format 2.*Upgrade Trouper"):
        await payer.arun("Pay", session="s")
    await serve(payer)
    await plain.request(f"{bus.subjects.namespace}.task.payer.s", b"Pay")
    await logged(caplog, "payer:s is parked")
    assert (await bus.journal.end(), await client.backlog()) == (1, {"payer": 1})
    assert (await (await client.submit("payer", "Pay")).result()).output == "paid"


async def test_a_full_store_refuses_new_tasks_and_loses_no_result(client, plain, namespace, payer, serve, caplog):
    jetstream = plain.jetstream()

    async def limit(stream, count):
        config = (await jetstream.stream_info(f"{namespace}_{stream}")).config
        await jetstream.update_stream(config.evolve(max_msgs=count))

    await limit("tasks", 1), await limit("journal", 2)
    run = await client.submit("payer", "Pay")
    with pytest.raises(StoreFull, match="store is full"):
        await client.submit("payer", "Pay")
    await serve(payer)
    await logged(caplog, "waits for room")
    with pytest.raises(StoreFull):
        await payer.arun("Pay")
    await limit("journal", -1)
    assert ((await run.result()).output, payer.paid) == ("paid", 1)


async def test_idle_and_busy_workers_come_back_after_any_number_of_failed_reconnects(
    broker, client, serve, monkeypatch
):
    attempts, free = [], asyncio.Event()
    refusal = Connection._refusal
    monkeypatch.setattr(connection, "RECONNECT_PAUSE", 0.001)
    monkeypatch.setattr(Connection, "_refusal", lambda self, *why: attempts.append(self) or refusal(self, *why))

    async def slow(_):
        await free.wait()
        return "Slow."

    await serve(Agent("idle", model=ScriptedModel("Idle.")))
    await serve(Agent("busy", model=ScriptedModel(slow)))
    run = await client.submit("busy", "Hi")
    await first(run.stream(), "llm.call.before")
    broker.stop()
    free.set()
    await until(lambda: len(set(attempts)) == 3 and min(map(attempts.count, set(attempts))) > 70)
    broker.start()
    assert [(await each.result()).output for each in (run, await client.submit("idle", "Hi"))] == ["Slow.", "Idle."]


async def test_a_full_mail_stream_loses_no_result(client, plain, namespace, payer, serve, caplog):
    jetstream, box = plain.jetstream(), Toolset("box", [trouper.tool(lambda: 1, name="one")])
    config = (await jetstream.stream_info(f"{namespace}_mail")).config
    await jetstream.update_stream(config.evolve(max_bytes=1))
    await serve(payer.replace(model=ScriptedModel([call("pay"), call("one")], "Done."), tools=[*payer.tools, box]), box)
    run = await client.submit("payer", "Pay")
    await logged(caplog, "waits for room")
    await jetstream.update_stream(config)
    assert (await run.result()).output == "Done."
    assert (payer.paid, "tool.call.lost" in await types(run)) == (1, False)


@pytest.mark.parametrize("deleted", [("journal", "tasks", "mail"), ("tasks",)])
async def test_a_worker_goes_on_when_streams_are_deleted(client, bus, plain, namespace, payer, serve, deleted):
    await serve(payer)
    await (await client.submit("payer", "Pay", session="s")).result()
    for stream in deleted:
        await plain.jetstream().delete_stream(f"{namespace}_{stream}")
    if deleted == ("tasks",) and bus.connection.server_version < (2, 10):
        with pytest.raises(BrokerError, match="was deleted"):
            await client.submit("payer", "Pay", session="s")
    else:
        assert (await (await client.submit("payer", "Pay", session="s")).result()).output == "paid"


async def refusal(*url, **options):
    with pytest.raises(BrokerError) as raised:
        async with trouper.connect(*url, **options):
            pass
    return str(raised.value)


async def test_a_broker_that_cannot_be_used_is_named_with_the_fix(start_broker, monkeypatch):
    assert "Cannot reach a broker at nats://127.0.0.1" in await refusal(f"nats://127.0.0.1:{free_port()}")
    assert "has no JetStream" in await refusal(start_broker("").url)

    url = start_broker('authorization { token: "right" }\njetstream {}').url
    for message in (await refusal(url), await refusal(url.replace("//", "//hunter2@")), await refusal(token="hunter2")):
        assert ("refused the token" in message, "hunter2" in message) == (True, False)
    async with trouper.connect(token="right"), trouper.connect(os.environ["NATS_URL"].replace("//", "//right@")):
        pass
    monkeypatch.setattr(provisioning, "_OLDEST_SERVER", (99, 0, 0))
    assert "Upgrade it" in await refusal(token="right")
