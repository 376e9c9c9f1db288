"""The store's size: reserved room, pruning and retention."""

import asyncio

import pytest

import trouper
from tests.apps.shop import Append, Log, Read
from tests.support.waiting import first, logged, reaches, the_dead_letter, until
from trouper import (
    Agent,
    Conflict,
    Limits,
    ModelError,
    NotFound,
    StoreFull,
    Supervisor,
    Toolset,
    Worker,
    subscribe,
    tool,
)
from trouper.actors.kernel import ledger
from trouper.bus.address import Address
from trouper.bus.census import subject_counts
from trouper.bus.journal import Entry, Fenced
from trouper.bus.mail import Note
from trouper.runtime.pruning import pruner
from trouper.testing import ScriptedModel, call

LIMITS = {
    "server": "jetstream { max_file_store: 20MB }",
    "account": "jetstream {}\nno_auth_user: u\n"
    "accounts { A { users: [{user: u, password: p}], jetstream: {max_file: 20MB} } }",
}


def echo(name="echo", **options):
    return Agent(name, model=ScriptedModel(lambda request: request.messages[-1].text), **options)


@pytest.mark.parametrize("limit", LIMITS)
async def test_a_store_at_its_limit_refuses_new_tasks_finishes_begun_runs_and_resumes(
    hasty, start_broker, serve, limit
):
    start_broker(LIMITS[limit])
    gate = asyncio.Event()

    @tool(idempotent=True)
    async def hold() -> str:
        await gate.wait()
        return "x" * 20_000

    holder = Agent("holder", model=ScriptedModel(call("hold"), "Done."), tools=[hold])
    async with trouper.connect() as client:
        async with Worker(holder, drain_timeout=0):  # It is lost, with its runs begun.
            begun = [await client.submit("holder", "Go") for _ in range(10)]
            for run in begun:
                await first(run.stream(), "tool.call.before")
        waiting = await client.submit("holder", "Go")
        queued = []
        with pytest.raises(StoreFull, match=r"nearly full \(1\d of (19|20) MiB\).*trouper prune"):  # noqa: PT012
            while True:
                queued.append(await client.submit("echo", "y" * 50_000))
        with pytest.raises(StoreFull):
            await echo().arun("Hi")

        await serve(echo(), concurrency=2)  # Its answers take the room that is left for new tasks.
        await until(lambda: problems(client))
        await client._bus.notes.put(Note("ballast", "z" * 400_000))  # Or the last acks may take it back under the line.
        gate.set()
        await serve(holder)
        assert {(await run.result()).output for run in begun} == {"Done."}
        assert (await waiting.info()).status == "queued"

        async def prune_until_done():
            await client.prune(0)
            return not await client.backlog()

        await until(prune_until_done)
        assert (await (await client.submit("echo", "Room again")).result()).output == "Room again"
        assert not await problems(client)


async def problems(client):
    return any("store" in worker.problems for worker in await client.workers())


async def stored(bus, stream):
    return {
        subject: count async for subject, count in subject_counts(bus.streams, f"{bus.subjects.namespace}_{stream}")
    }


async def at_rest(client):
    return not await client.backlog() and not any(each.active for each in await client.workers())


async def test_of_1000_finished_sessions_and_a_paused_one_only_that_stays(bus, client):
    gate, big = asyncio.Event(), "x" * 300_000

    async def hold() -> str:
        await gate.wait()
        return big

    box = Toolset("box", [hold])
    holder = Agent("holder", model=ScriptedModel(call("hold"), lambda r: str(len(r.messages))), tools=[box])
    async with Worker(echo(), holder, box):
        runs = [await client.submit("echo", big if n < 2 else "Hi", session=f"s{n}", id="t") for n in range(1000)]
        paused, finished = [await client.submit("holder", big, session=key) for key in ("paused", "finished")]
        await first(paused.stream(), "tool.call.before")
        await paused.pause()
        await reaches(paused, "paused")
        gate.set()
        await first(paused.stream(), "tool.call.after")
        await finished.result()
        await until(lambda: at_rest(client))
    events, before = await paused.events(), await stored(bus, "journal")
    assert (await client.prune("1h")).runs == 0
    dry = await client.prune(0, dry_run=True)
    assert (dry.runs, await stored(bus, "journal")) == (1001, before)

    assert await client.prune(0) == dry
    whole = {subject for subject, count in (await stored(bus, "journal")).items() if count > 1}
    assert sorted(subject.split(".")[2] for subject in whole) == ["box", "holder"]
    assert not [subject for subject in await stored(bus, "blobs") if ".echo." in subject or ".finished" in subject]
    assert (await paused.events(), (await client.prune(0)).runs) == (events, 0)
    with pytest.raises(NotFound, match="was pruned"):
        await client.run(runs[5].id).info()
    with pytest.raises(Conflict, match="was pruned"):
        await client.submit("echo", "Hi", session="s5", id="t")

    async with Worker(echo(), holder):
        await paused.resume()
        assert (await paused.result()).output == "3"
        await (await client.submit("echo", "Anew", session="s5", user="ada")).result()
    assert [each.text for each in await client.history("echo", "s5")] == ["Anew", "Anew"]


async def test_a_tombstone_fences_out_stale_writers_and_repeated_tasks(bus, client, plain, namespace, serve):
    await serve(agent := echo())
    for id in "ab":  # The second tombstone must remember what the first did.
        await (await client.submit("echo", "Hi", session="s", id=id)).result()
        await until(lambda: at_rest(client))
        assert (await client.prune(0)).runs == 1
    with pytest.raises(Fenced):
        await bus.journal.append(Address.of("echo", "s"), Entry("stale", 0, False, None, {}, [], None), 0)
    await plain.request(f"{namespace}.task.echo.s", b'{"input": "Hi", "id": "a"}')
    assert ("was pruned" in (await the_dead_letter(client)).cause, len(agent.model.requests)) == (True, 2)


async def test_whatever_is_unfinished_or_still_referred_to_is_kept(client):
    broken = Agent("broken", model=ScriptedModel(ModelError("No.")))
    async with Worker(echo(), broken, Supervisor("boss", ["echo", "absent"]), Log):
        await client.ask(Log, "k", Append(item="kept"))
        await (await client.submit("broken", "Hi")).result()
        await (await client.submit("echo", "Hi", session="more to come")).result()
        await reaches(await client.submit("echo", "Hi", delay="1d"), "scheduled")
        boss = await client.submit("boss", "Hi")
        await first(boss.stream(), "supervisor.child.after")
        group = await client.map("echo", ["Hi"], id="g")
        await all_results(group)
        await until(lambda: only_backlog(client, "absent"))
    await client.submit("echo", "Hi", session="more to come")
    await client.map("echo", ["Hi", "Unsent"], id="g")
    pruned = await client.prune(0)
    assert (pruned.runs, pruned.groups) == (1, 0)  # The group has that one's result.

    await client.drop_dead_letter((await the_dead_letter(client)).id)
    async with Worker(echo(), echo("absent"), Supervisor("boss", ["echo", "absent"]), Log):
        await until(lambda: at_rest(client))
        await boss.result()
        await until(lambda: at_rest(client))
        pruned = await client.prune(0)
        assert (pruned.runs, pruned.groups, await client.groups()) == (1 + 2 + 3 + 1, 1, [])
        assert await client.ask(Log, "k", Read()) == ["kept"]
    assert [each.status for each in await client.runs()] == ["scheduled"]


async def all_results(group):
    return [each async for each in group.results()]


async def only_backlog(client, name):
    return list(await client.backlog()) == [name]


async def test_events_are_kept_until_every_subscription_has_read_them(client, serve):
    audit = subscribe("*", name="audit")(lambda event: None)
    async with Worker(audit):
        pass
    async with Worker(echo()):
        await (await client.submit("echo", "Hi")).result()
    pruned = await client.prune(0)
    assert (pruned.runs, pruned.held_back_by) == (0, ["audit"])
    await serve(audit)

    async def prunes():
        return (await client.prune(0)).runs

    assert await until(prunes) == 1


async def test_retention_prunes_by_itself_and_keeps_a_limiters_journal_short(bus, client, serve, monkeypatch):
    monkeypatch.setattr(ledger, "_SNAPSHOT_BYTES", 500)
    agent = echo(limits=Limits(concurrency=2))
    async with Worker(agent):
        for _ in range(30):
            await (await client.submit("echo", "Hi")).result()
    monkeypatch.setenv("TROUPER_RETENTION", "1s")
    await serve(agent)

    async def is_pruned():
        return not await client.runs() and sum((await stored(bus, "journal")).values()) < 30 + 10

    await until(is_pruned)
    assert (await (await client.submit("echo", "Hi")).result()).output == "Hi"


async def test_a_run_whose_retry_is_queued_is_kept(client, plain, namespace):
    async with Worker(Agent("broken", model=ScriptedModel(ModelError("No."))), echo()):
        await client.submit("broken", "Hi")
        letter = await the_dead_letter(client)
        await plain.request(f"{namespace}.task.echo.ada@example", b"A session, as another program spells it")
        await first(client.tap(since="1m"), "agent.run.after")
    await client.retry_dead_letter(letter.id)
    await plain.request(f"{namespace}.task.echo.ada@example", b"Its next task")
    assert (await client.prune(0)).runs == 0


async def test_pruning_frees_a_store_that_is_full_to_the_brim(start_broker, serve, caplog):
    start_broker("jetstream { max_file_store: 4MB }")
    gate = asyncio.Event()

    async def large() -> str:
        await gate.wait()
        return "x" * 20_000

    await serve(echo(), Agent("a", model=ScriptedModel(call("large"), "Done."), tools=[large]))
    async with trouper.connect() as client:
        for _ in range(35):
            await (await client.submit("echo", "y" * 25_000)).result()
        runs = [await client.submit("a", "Go") for _ in range(90)]
        await first(runs[-1].stream(), "tool.call.before")
        gate.set()
        await logged(caplog, "waits for room")
        assert (await client.prune(0)).runs >= 35

        async def has_finished():
            await client.prune(0)
            return not await client.backlog()

        await until(has_finished)


async def test_a_prune_that_finds_no_room_for_a_tombstone_forgets_no_id(client, monkeypatch):
    async with Worker(echo()):
        for session, id in (("s", "a"), ("s", "b"), (None, "c")):
            await (await client.submit("echo", "Hi", session=session, id=id)).result()

    async def refuse(*_, **__):
        raise StoreFull

    monkeypatch.setattr(pruner, "_USAGE_LAG", 0)
    with monkeypatch.context() as full:
        full.setattr(client._bus.journal, "append", refuse)
        with pytest.raises(StoreFull, match="too full even to prune"):
            await client.prune(0)
    assert (len(await client.history("echo", "s")), (await client.prune(0)).runs) == (4, 3)
    for session, id in (("s", "a"), (None, "c")):
        with pytest.raises(Conflict, match="was pruned"):
            await client.submit("echo", "Hi", session=session, id=id)
