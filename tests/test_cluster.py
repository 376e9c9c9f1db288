"""Replicated streams, on three real servers that read deploy/nats.conf. `make chaos` goes much further."""

import asyncio
import os
import re

import pytest
from pydantic_core import to_json

from tests.support.cluster import CONFIG, PASSWORD, Cluster, freeze, url_of
from tests.support.waiting import first, logged, until
from trouper import Agent, BrokerError, Worker, subscribe
from trouper.bus import provisioning, replay, streams
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.connection import Connection, Unavailable
from trouper.bus.journal import Entry, Fenced, Record
from trouper.bus.pull import Puller
from trouper.loops import new_loop
from trouper.runtime import patience
from trouper.testing import ScriptedModel, call

HERE = Address("a", "k")


def entry(writer):
    return Entry(writer, 0.0, True, None, {}, [Record("note", None, {})], None)


async def replicas_of(bus):
    names = [each["name"] for each in bus.subjects.streams()]
    return {(await bus.streams.api(f"STREAM.INFO.{name}"))["config"]["num_replicas"] for name in names}


async def refusal(url, **options):
    with pytest.raises(BrokerError) as raised:
        async with Bus(url, **{"namespace": "refused", **options}):
            pass
    return str(raised.value)


async def test_racing_writers_have_one_winner_and_a_run_completes_when_the_leader_is_killed(
    cluster, bus, client, serve, caplog
):
    async def race(seq, meanwhile=lambda: None):
        appends = [asyncio.create_task(bus.journal.append(HERE, entry(writer), seq)) for writer in "abcd"]
        await asyncio.sleep(0)
        meanwhile()
        (won,) = (each for each in await asyncio.gather(*appends, return_exceptions=True) if type(each) is not Fenced)
        return won

    async def pay() -> str:
        payments.append(await killed.wait())
        return "paid"

    payments, killed = [], asyncio.Event()
    await serve(Agent("payer", model=ScriptedModel(call("pay"), lambda asked: asked.messages[-1].text), tools=[pay]))
    run = await client.submit("payer", "Pay")
    await first(run.stream(), "tool.call.before")
    leader, winners = await cluster.leader(bus.subjects.journal_stream), [await race(0)]
    winners.append(await race(winners[-1].seq, lambda: (leader.kill(), killed.set())))
    for _ in range(20):
        winners.append(await race(winners[-1].seq))

    assert [each[:3] async for each in bus.journal.read(HERE)] == [each[:3] for each in winners]
    assert ((await run.result()).output, len(payments), await replicas_of(bus)) == ("paid", 1, {3})
    assert "parked" not in caplog.text


async def test_a_subject_with_an_at_sign_is_delivered_intact_through_any_server(cluster, bus, namespace):
    """Two of the three must have their deliveries passed on, which garbles such a subject."""
    (queue,) = (each for each in bus.tickets.queues("echo", 60) if each.consumer == "task_echo")
    await bus.tickets.create(queue)
    subjects = [f"{namespace}.task.echo.{key}" for key in ("plain", "@solo", "ada@example.org", "a@b@")]
    for node in cluster.nodes:
        async with Bus(url_of([node.port]), namespace=namespace) as through, through.tickets.pull(queue) as puller:
            for subject in subjects:
                await through.streams.store(subject, b"Hi", {"Nats-Msg-Id": node.name + subject})
                (pulled,) = await puller.wait(1)
                await through.connection.request(pulled.ack_subject)
                assert pulled.stored.subject == subject


async def test_a_write_is_not_acknowledged_until_a_quorum_has_it(cluster, namespace, monkeypatch):
    async with Bus(cluster.url, namespace=namespace) as bus:
        leader = await cluster.leader(bus.subjects.task_stream)
    monkeypatch.setattr(streams, "_LONGEST_PAUSE", 60)  # Keep to the first id.
    monkeypatch.setattr(patience, "SECONDS", 0.3)
    followers = [node for node in cluster.nodes if node is not leader]
    write = (f"{namespace}.task.a", b"Hi", {"Nats-Msg-Id": "1"})
    async with Bus(url_of([leader.port]), namespace=namespace) as bus:
        for node in followers:
            node.freeze()
        await bus.connection.publish(*write[:2], headers=write[2])  # From now on the leader calls it a duplicate.
        with pytest.raises(BrokerError, match="has not answered"):
            async with patience.patience(bus):
                await bus.streams.store(*write)
        for node in followers:
            node.thaw()
        assert (await bus.streams.store(*write))["seq"] == 1


async def test_a_cluster_that_is_starting_is_waited_for_and_one_that_is_too_small_is_named(
    unstarted, namespace, monkeypatch, caplog
):
    monkeypatch.setattr(provisioning, "_JOINING_SECONDS", 0)
    *early, late = unstarted.nodes
    for node in early:
        node.start()
    for node in early:
        await node.healthy()
    assert re.search("keep 3 replicas.*too few servers.*TROUPER_REPLICAS", await refusal(url_of([early[0].port])))

    async def start():
        async with Bus(unstarted.url, namespace=namespace) as bus:
            return await replicas_of(bus)

    starting = asyncio.create_task(start())
    await logged(caplog, "waits for 3 servers")
    late.start()
    assert await starting == {3}
    assert re.search("keep 5 replicas.*too few servers", await refusal(unstarted.url, replicas=5))
    async with Bus(unstarted.url, namespace="single", replicas=1) as bus:
        assert await replicas_of(bus) == {1}


async def test_clients_and_servers_need_their_passwords(unstarted):
    node, stranger, _ = unstarted.nodes
    stranger.environment["NATS_ROUTES"] = re.sub(
        "route:[^@]*", f"route:{PASSWORD}", stranger.environment["NATS_ROUTES"]
    )
    stranger.environment["NATS_ROUTE_PASSWORD"] = f"'{PASSWORD}'"
    node.start()
    await node.listening()
    for url in (f"nats://127.0.0.1:{node.port}", url_of([node.port]).replace(PASSWORD, "guess")):
        assert "refused the" in await refusal(url)
    stranger.start()
    await until(lambda: 'authentication error - User "route"' in node.log.read_text())
    assert (await node.monitor("routez"))["routes"] == []


async def test_replicated_streams_are_refused_where_the_fence_fails(binary, can_replicate, project, monkeypatch):
    if can_replicate:
        monkeypatch.setattr(provisioning, "_OLDEST_TO_REPLICATE", (99, 0, 0))
    (config := project / "nats.conf").write_text(re.sub("sync_interval.*", "", CONFIG.read_text()))  # New in 2.10.
    cluster = Cluster(binary, project, config)
    try:
        await cluster.start()
        assert re.search("would get 3 replicas.*two writers.*TROUPER_REPLICAS=1", await refusal(cluster.url))
        async with Bus(cluster.url, namespace="single", replicas=1) as bus:
            made = {"name": "theirs_tasks", "num_replicas": 2}
            await bus.streams.api("STREAM.CREATE.theirs_tasks", made)
        assert "theirs_tasks has 2 replicas" in await refusal(cluster.url, namespace="theirs", replicas=1)
    finally:
        cluster.kill()


async def test_a_server_that_accepts_and_hangs_up_is_passed_over_at_start(namespace):
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0) as stopping:
        url = f"nats://127.0.0.1:{stopping.sockets[0].getsockname()[1]},{os.environ['NATS_URL']}"
        for _ in range(10):  # The order is random.
            async with Bus(url, namespace=namespace) as bus:
                assert await bus.journal.end() == 0


def test_a_server_that_is_killed_under_a_busy_client_raises_nothing_in_it(broker):
    """On uvloop, which workers use, a write to a socket that was reset raises `RuntimeError`."""

    async def chatter(connection):
        while await connection.publish("somewhere", b"x"):
            await asyncio.sleep(0)

    async def lose_the_server():
        async with Bus(broker.url, namespace="busy") as bus:
            freeze(broker.process)
            with pytest.raises(Unavailable):  # It dies with this unread, which resets the socket.
                await bus.connection.request(None, timeout=0.01)
            broker.stop()
            await asyncio.gather(*(chatter(bus.connection) for _ in range(10)))
            broker.start()
            return await bus.journal.end()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        assert [runner.run(lose_the_server()) for _ in range(5)] == [0] * 5


async def test_a_single_server_keeps_one_replica_and_says_so_if_asked_for_more(bus, namespace, caplog):
    url = os.environ["NATS_URL"]
    assert await replicas_of(bus) == {1}
    assert re.search("keep 3 replicas.*single server.*TROUPER_REPLICAS", await refusal(url, replicas=3))
    assert re.search("keep 7 replicas.*at most 5.*TROUPER_REPLICAS", await refusal(url, replicas=7))
    async with Bus(url, namespace=namespace, replicas=3):
        assert "applies only to new streams" in caplog.text


async def test_a_scan_on_a_replica_that_is_behind_misses_and_repeats_nothing(bus, monkeypatch):
    """The lag is staged: the consumer starts too early, and the first two run dry too soon."""
    written = [await bus.journal.append(HERE, entry("w"), 0)]
    for _ in range(39):
        written.append(await bus.journal.append(HERE, entry("w"), written[-1].seq))
    fetch, starting, ends = Puller.fetch, replay._starting, [25, 0]

    async def lagging(self, most):
        batch = (await fetch(self, most))[: ends.pop() if ends else None]
        return [each._replace(behind=0) for each in batch]

    monkeypatch.setattr(Puller, "fetch", lagging)
    monkeypatch.setattr(replay, "_starting", lambda _: starting(0))
    assert [each[:3] async for each in bus.journal.read(HERE)] == [each[:3] for each in written]


@pytest.mark.parametrize(
    ("code", "description"),
    [
        (10005, "no suitable peers for placement, peer offline"),
        (10008, "JetStream system temporarily unavailable"),
        (10012, "invalid stream"),
        (10023, "insufficient resources"),
        (10077, "store is closed"),
        (10118, "stream is offline"),
        (10119, "consumer is offline"),
        (None, "raft: not leader"),
    ],
)
async def test_an_answer_that_means_try_again_does_not_stop_a_worker_from_starting(
    client, serve, monkeypatch, code, description
):
    request, answers = Connection.request, [to_json({"error": {"err_code": code, "description": description}})] * 2

    async def electing(self, subject, *rest, **options):
        is_struck = answers and ".CONSUMER.DURABLE.CREATE." in (subject or "")
        return answers.pop() if is_struck else await request(self, subject, *rest, **options)

    monkeypatch.setattr(Connection, "request", electing)
    await serve(Agent("echo", model=ScriptedModel("Hi.")))
    assert ((await (await client.submit("echo", "Hi")).result()).output, answers) == ("Hi.", [])


async def test_a_write_whose_id_is_held_by_a_lost_copy_is_stored_under_another(bus, namespace, monkeypatch):
    request = Connection.request

    async def holding(self, subject, payload=b"", headers=None, **options):
        is_held = headers == {"Nats-Msg-Id": "1"}
        return b'{"seq": 0, "duplicate": true}' if is_held else await request(self, subject, payload, headers)

    monkeypatch.setattr(Connection, "request", holding)
    monkeypatch.setattr(streams, "_LONGEST_PAUSE", 0.04)
    assert (await bus.streams.store(f"{namespace}.task.a", b"Hi", {"Nats-Msg-Id": "1"}))["seq"] == 1


async def test_prune_keeps_what_a_subscription_has_not_read_while_its_leader_is_gone(cluster, client):
    agent = Agent("echo", model=ScriptedModel("Hi"))
    async with Worker(subscribe("*", name="audit")(lambda event: None)):
        pass
    async with Worker(agent):
        await (await client.submit(agent, "Hi")).result()
    (await cluster.leader("watch_audit")).kill()
    assert ((pruned := await client.prune(0)).runs, pruned.held_back_by) == (0, ["audit"])
