"""Batches: `client.map`, groups, and the file of `submit --from`."""

import asyncio
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import BaseModel

import trouper
from tests.support.waiting import take, until
from trouper import Agent, Conflict, Item, ModelError, NotFound, UsageError
from trouper.actors.runs.result import Standing
from trouper.bus.mail import Note
from trouper.runtime import batch_file, mapping
from trouper.runtime.groups import Header
from trouper.testing import ScriptedModel


def shouter(broken=()):
    def shout(request):
        return ModelError("Hoarse.") if (text := request.messages[0].text) in broken else text.upper()

    return Agent("shout", model=ScriptedModel(shout))


async def outputs(group):
    return {number: result.output or result.status async for number, result in group.results()}


async def test_a_group_is_picked_up_later_and_only_its_failures_are_retried(client, serve):
    broken = {"b"}
    group = await client.map("shout", ["a", "b", Item("c", user="ada"), " "], labels={"job": "1"})
    assert ((await group.progress()).pending, (await client.runs())[0].priority) == (4, "low")
    await serve(agent := shouter(broken))
    async with trouper.connect() as other:
        again = other.group(group.id)
        assert await outputs(again) == {0: "A", 1: "failed", 2: "C", 3: "failed"}
        broken.clear()
        assert await again.retry() == 2
        assert await outputs(again) == {0: "A", 1: "B", 2: "C", 3: "failed"}
    (info,) = await client.groups()
    assert (info.total, info.completed, info.failed, info.pending, len(agent.model.requests)) == (4, 3, 1, 0, 4)
    third = await client.run(f"shout:{group.id}~2").info()
    assert (third.user, third.labels) == ("ada", {"job": "1"})


async def test_results_come_as_they_finish_and_a_cancel_ends_the_rest(client, serve):
    async def answer(request):
        return "Quick." if request.messages[0].text == "1" else await asyncio.Future()

    await serve(agent := Agent("a", model=ScriptedModel(answer)), concurrency=3)
    group = await client.map(agent, map(str, range(300)))
    ((number, result),) = await take(group.results(), 1)
    assert (number, result.output, await group.cancel()) == (1, "Quick.", 299)
    assert list((await outputs(group)).values()).count("cancelled") == 299


async def test_inputs_are_read_as_they_are_sent_and_a_batch_cut_short_carries_on(client, serve, monkeypatch):
    monkeypatch.setattr(mapping, "UNCOUNTED", 200)

    async def inputs(bad=None):
        for n in range(450):
            if n == 250 and bad:
                assert (await client.backlog())["shout"] >= 150
            yield bad if n == 250 and bad else f"t{n}"

    with pytest.raises(UsageError, match=r"Input 250: .* 250 tasks are in. .* id='job'"):
        await client.map("shout", inputs(bad=object()), id="job")
    await serve(agent := shouter())
    assert not (await client.group("job").progress()).is_whole
    with pytest.raises(trouper.TrouperError, match="cut short"):
        await outputs(client.group("job"))
    with pytest.raises(Conflict, match="other inputs"):
        await client.map("shout", ["x"] * 450, id="job")
    for _ in range(2):
        assert await outputs(await client.map("shout", inputs(), id="job")) == {n: f"T{n}" for n in range(450)}
    assert (len(agent.model.requests), await client.dead_letters()) == (450, [])


async def test_edges(client):
    assert await outputs(await client.map("a", [])) == {}
    with pytest.raises(UsageError, match="iterable of inputs"):
        await client.map("a", "one text")
    with pytest.raises(UsageError, match="no option 'session'"):
        await client.map("a", ["x"], session="s")
    with pytest.raises(NotFound):
        await client.group("nothing").progress()


async def test_the_blocking_client_maps_rows_that_are_bound_to_its_thread(serve):
    def script():
        with trouper.connect() as client, closing(sqlite3.connect(":memory:")) as database:
            rows = (text for (text,) in database.execute("values ('ab'), ('cd')"))
            return sorted(result.output for _, result in client.map("shout", rows).results())

    await serve(shouter())
    assert await asyncio.to_thread(script) == ["AB", "CD"]


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(each.input, each.details) for each in batch_file.read(Path(name), name)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Café, noir\ntwo\n"),
        ("a.txt", "\ufeffCafé, noir  \r\n\r\ntwo"),
        ("a", 'Café, noir\r{"input": "two"}\r'),
        ("a.JSONL", '\ufeff"Café, noir"\r\n\r\n {"input": "two"} '),
        ("a.csv", '\ufeffInput ,user\r\n"Café, noir",\r\n,\r\ntwo,\r\n'),
        ("a.csv", "sep=;\ninput;user;\nCafé, noir;;\ntwo;;\n"),
        ("a.tsv", "input\nCafé, noir\ntwo\n"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(name, content):
    assert read(name, content) == [("Café, noir", {}), ("two", {})]


def test_rows_and_objects_are_typed_inputs_unless_they_have_an_input():
    assert read("a.csv", "order,note\n17,\n") == [({"order": "17"}, {})]
    assert read("a.csv", "id,input\n7,Hi\n") == [("Hi", {"labels": {"id": "7"}})]
    assert read("a.jsonl", '{"order": 17}\n{"input": {"order": 1}, "user": "ada"}') == [
        ({"order": 17}, {}),
        ({"order": 1}, {"user": "ada"}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"ok"\n{"input": ', "a.jsonl, line 2: This is not one JSON value"),
        ("a.jsonl", '{"input": "x", "sesion": "s"}', "line 1: 'sesion' cannot stand beside"),
        ("a.jsonl", '{"input": "x", "priority": "now"}', "line 1: The task is not valid. priority"),
        ("a.json", '["x"]', "Save it as .jsonl"),
        ("a.txt", "Café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "Cafe".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "input,session\nx,y", "'session' cannot stand beside"),
        ("a.csv", "Tickets,\ninput,user\nx,y", "line 2: 'user' is in a column with no name"),
        ("a.csv", "input\nx,y", "line 2: 'y' is in a column with no name"),
        ("a.csv", 'input\n"x', "unexpected end of data"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(name, content)


class Order(BaseModel):
    number: int


async def test_the_commands_submit_follow_and_retry_a_batch(client, processes, serve):
    broken = {'{"number":2}'}
    await serve(shouter(broken).replace(input=Order))
    Path("bad.csv").write_text("number\n1\n2,3\n")
    assert "line 3" in (await processes.trouper("submit", "shout", "--from", "bad.csv")).err
    assert await client.groups() == []

    Path("orders.csv").write_text("number\n1\n2\n")
    done = await processes.trouper("submit", "shout", "--from", "orders.csv", "--id", "job", "--wait")
    assert (done.code, sorted(done.out.splitlines())) == (1, ['0\tcompleted\t{"NUMBER":1}', "1\tfailed\tHoarse."])
    broken.clear()
    assert (await processes.trouper("groups", "retry", "job")).out == "Retrying 1 runs.\n"
    done = await processes.trouper("groups", "results", "job", "--json")
    assert (done.code, sorted(each["number"] for each in done.lines)) == (0, [0, 1])
    piped = await processes.trouper("submit", "shout", "--from", "-", "--json", stdin=b'{"number": 5}\n')
    await until(lambda: has_completed(client.group(piped.lines[0]["id"])))
    assert [each["completed"] for each in (await processes.trouper("groups", "list", "--json")).lines] == [1, 2]


async def has_completed(group):
    return (await group.progress()).completed


async def test_a_batch_cut_short_is_not_carried_on_with_other_inputs_and_a_cancel_ends_it(bus, client, serve):
    async def cut_short():
        yield "old"
        await until(client.backlog)
        raise OSError("The disk is gone.")

    with pytest.raises(OSError, match="disk"):
        await client.map("shout", cut_short(), id="job")
    await bus.notes.put(Note("group.job", Header("shout", 0)))  # As a sender that was killed would leave it.
    with pytest.raises(Conflict, match="other input"):
        await client.map("shout", ["new"], id="job")
    assert ((await client.prune(0)).groups, await client.group("job").cancel()) == (0, 1)
    await serve(shouter())
    assert (await outputs(client.group("job")), len(await client.runs())) == ({0: "cancelled"}, 1)
    assert (await client.group("job").retry(cancelled=True), await outputs(client.group("job"))) == (1, {0: "OLD"})
    await until(lambda: prunes_a_group(client))
    with pytest.raises(Conflict, match="was pruned"):
        await client.map("shout", ["old", "more"], id="job")
    assert await client.groups() == []


async def prunes_a_group(client):
    return not await client.backlog() and (await client.prune(0)).groups


async def test_a_frozen_workers_late_note_does_not_undo_a_retry(bus, client, serve):
    await serve(shouter(broken := {"a"}))
    group = await client.map("shout", ["a"])
    ((_, failure),) = await take(group.results(), 1)
    broken.clear()
    await group.retry()
    assert await outputs(group) == {0: "A"}
    await bus.notes.put(Standing(failure.run_id, failure).note(group.id, 0))
    assert (await outputs(group), await group.retry(), (await group.progress()).completed) == ({0: "A"}, 0, 1)


async def test_a_pruned_group_takes_its_large_results_along_and_keeps_its_id(bus, client, serve):
    await serve(shouter(broken := {"b"}))
    await outputs(await client.map("shout", ["a" * 400_000, "b"], id="job"))
    await until(lambda: prunes_a_group(client))
    assert [each.stored_for async for each in bus.blobs.listed() if ".note." in each.stored_for] == []
    broken.clear()
    await (await client.retry_dead_letter((await client.dead_letters())[0].id)).result()
    with pytest.raises(Conflict, match="was pruned"):
        await client.map("shout", ["other", "inputs"], id="job")
