"""Sessions from outside, and resuming them from a snapshot."""

import asyncio
import json
import math
import random

import pytest
from pydantic import BaseModel

import trouper
from tests.support.waiting import reaches, the_dead_letter, until
from trouper import Agent, Conflict, Context, Limits, ModelError, NotFound, RunFailed, UsageError, tool
from trouper.actors.history.strategy import Cut, Strategy
from trouper.actors.kernel import ledger
from trouper.actors.kernel.host import Host
from trouper.bus.address import Address
from trouper.bus.journal import Journal
from trouper.providers.messages import AssistantMessage, ToolCall, ToolMessage, UserMessage
from trouper.runtime.connecting import SyncRun, SyncSession
from trouper.runtime.run import Run
from trouper.runtime.sessions.session import Session
from trouper.testing import ScriptedModel, call
from trouper.testing.scripted import check_history

made = []


@pytest.fixture(autouse=True)
def _nothing_made_or_remembered(monkeypatch):
    made.clear()
    monkeypatch.setattr(Host, "shelve", lambda *_: None)


@pytest.fixture
def snapshots(monkeypatch):
    """Sets the bytes between two."""
    return lambda size: monkeypatch.setattr(ledger, "_SNAPSHOT_BYTES", size)


class Cart(BaseModel):
    items: list[str] = []


class Last(Strategy):
    def __init__(self, count, clip=None):
        self.count, self.clip = count, clip

    def cut(self, history):
        return Cut(len(history.messages) - self.count, clip=self.clip)


def add(item: str, ctx: Context) -> str:
    made.append(item)
    ctx.state.items.append(item)
    return f"Added {item}" + "!" * 200


@tool(approval=True)
def pay() -> str:
    made.append("pay")
    return "Paid"


def parrot(**options):
    return Agent("a", model=ScriptedModel(lambda asked: "|".join(m.text for m in asked.messages)[-60:]), **options)


def shop():
    steps = call("add", item="tea"), [call("add", item="jam"), call("pay")], lambda asked: asked.messages[-1].text
    return Agent("a", model=ScriptedModel(*steps), tools=[add, pay], state=Cart)


async def texts(client, id):
    return [each.text for each in await client.history("a", id)]


async def asked(run):
    async def look():
        info = await run.info()
        return "jam" in made and info.approvals and next(iter(info.approvals.values())).id

    request = await until(look)
    await until(lambda: is_at_rest(run))
    return request


async def is_at_rest(run):
    return not (await run._bus.journal.head(run.address)).entry.owned


async def test_edits_need_no_worker_and_reach_the_next_run(client):
    session, agent = client.session("a", "Zoë / 1"), parrot(state=Cart)
    await session.append("Hi", AssistantMessage("Hello"), {"role": "user", "content": "Bye"})
    await session.instruct("Be brief.")
    await session.set_state(Cart(items=["tea"]))
    await session.switch_skill("x", False)
    await session.switch_skill("y", False)
    await session.switch_skill("x", True)
    assert (await session.state(Cart), await session.page("skills.off")) == (Cart(items=["tea"]), {"y": True})
    assert (await agent.arun("Go", session=session.id, user="ada", id="t")).output == "Hi|Hello|Bye|Go"
    assert "Be brief." in agent.model.requests[-1].instructions

    await session.clear()
    assert (await texts(client, session.id), await session.state()) == ([], {})
    for options in ({"user": "bo"}, {"user": "ada", "id": "t"}):
        with pytest.raises(Conflict):
            await agent.arun("Other", session=session.id, **options)
    assert (await agent.arun("Anew", session=session.id, user="ada")).output == "Anew"


async def test_appends_that_race_are_all_kept(client):
    await asyncio.gather(*(client.session("a", "s").append(str(n)) for n in range(8)))
    assert sorted(await texts(client, "s")) == list("01234567")


CALLS = AssistantMessage(tool_calls=[ToolCall(id="1", name="add", arguments={})])


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([AssistantMessage("Hi")], "begins with the user"),
        (["Hi", " "], "Message 2 is empty"),
        (["Hi", CALLS], "'1' has no result"),
        (["Hi", CALLS, "Well?"], "no result before message 3"),
        (["Hi", ToolMessage("1", "add", "Done")], "not an open call"),
        ([{"role": "robot", "content": "Hi"}], "needs a `role`"),
        ([{"role": "user", "content": 5}], "not text"),
    ],
)
async def test_what_would_not_be_a_valid_history_is_refused_whole(client, messages, problem):
    with pytest.raises(UsageError, match=problem):
        await client.session("a", "s").append(*messages)
    assert await client.sessions() == []


async def test_a_busy_session_takes_page_edits_and_refuses_the_rest(client, serve):
    await serve(agent := shop())
    run, session = await client.submit(agent, "Buy", session="s", user="ada"), client.session(agent, "s")
    request = await asked(run)
    for edit in (session.append("Hi"), session.clear()):
        with pytest.raises(Conflict, match="is busy"):
            await edit
    assert [(each.id, each.user, each.busy) for each in await client.sessions()] == [("s", "ada", True)]
    check_history(await client.history("a", (await client.import_session("a", "t", await session.export())).id))

    await session.set_state({"items": 3})
    assert "does not fit" in (await the_dead_letter(client)).cause
    await session.instruct("Be brief.")
    await client.approve(request)
    await run.result()
    assert "Be brief." in agent.model.requests[-1].instructions
    assert await session.state() == {"items": ["tea", "jam"]}


async def test_an_edit_in_the_mail_is_seen_and_is_not_undone_by_its_lateness(client):
    agent, session = shop(), client.session("a", "s")
    with pytest.raises(trouper.RunWaiting):
        await agent.arun("Buy", session="s", id="t")
    await session.switch_skill("x", False)
    assert await session.page("skills.off") == {"x": True}
    await client.run("a:s:t").cancel()
    await session.switch_skill("x", True)
    with pytest.raises(RunFailed):
        await agent.arun("Buy", session="s", id="t")
    assert await session.page("skills.off") == {}


async def test_sessions_are_listed_by_recency_name_and_user(client):
    await parrot().arun("Hi")
    for id, user in (("1", "ada"), ("2", "bo"), ("3", "ada")):
        await parrot().arun("Hi", session=id, user=user)
    await client.import_session("b", "4", ["Hi"], user="ada")
    await client.session("a", "1").append("More")

    async def ids(*name, **options):
        return "".join(each.id for each in await client.sessions(*name, **options))

    assert [await ids(), await ids("a"), await ids(user="ada"), await ids(limit=1)] == ["1432", "132", "143", "1"]
    await client.prune(0)
    assert await ids() == ""


async def test_an_export_comes_back_with_its_user_and_pages(client):
    agent = Agent("a", model=ScriptedModel(call("add", item="tea"), "Done"), tools=[add], state=Cart)
    await agent.arun("Buy", session="s", user="ada")
    data = json.loads(json.dumps(await client.session("a", "s").export()))
    copy = await client.import_session("a", "copy", data)
    assert (data["format"], await texts(client, "copy")) == (1, await texts(client, "s"))
    with pytest.raises(Conflict, match="another user"):
        await client.submit("a", "Buy", session="copy", user="bo")
    await agent.arun("Buy", session="copy", user="ada")
    assert await copy.state() == {"items": ["tea", "tea"]}
    await client.submit("a", "Buy", session="queued")
    for taken in ("s", "copy", "queued"):
        with pytest.raises(Conflict, match="is taken"):
            await client.import_session("a", taken, data)


WRITTEN = """[
  {"role": "system", "content": "Be brief."},
  {"role": " User ", "content": [{"type": "text", "text": "Où?"}]},
  {"role": "assistant", "content": null,
   "tool_calls": [{"id": "1", "type": "function", "function": {"name": "find", "arguments": "{\\"q\\": 1}"}}]},
  {"role": "tool", "tool_call_id": "1", "content": "Zürich"},
  {"role": "assistant", "text": "Là."}
]"""


@pytest.mark.parametrize("saved", [WRITTEN, "\ufeff \n" + WRITTEN.replace("\n", " \r\n") + "\r\n\t"])
async def test_a_file_as_people_save_it(client, project, saved):
    (project / "s.json").write_bytes(saved.encode())
    session = await client.import_session("a", "s", "s.json")
    history = await client.history("a", "s")
    check_history([*history, UserMessage("More")])
    assert ([each.text for each in history], history[1].tool_calls[0].arguments) == (
        ["Où?", "", "Zürich", "Là."],
        {"q": 1},
    )
    assert [*(await session.page("instructions")).values()] == ["Be brief."]


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        (WRITTEN.encode("cp1252"), "not UTF-8"),
        (WRITTEN.encode("utf-16"), "not UTF-8"),
        (b'["Hi",\n]', "not valid JSON.* line 2"),
        (b'{"format": 2, "new": []}', "Upgrade Trouper"),
        (b'{"mesages": []}', "messages: Field required"),
    ],
)
async def test_a_bad_file_is_named_with_the_cause(client, project, saved, problem):
    (project / "s.json").write_bytes(saved)
    with pytest.raises(UsageError, match=rf"^s\.json: .*{problem}"):
        await client.import_session("a", "s", "s.json")


@pytest.mark.parametrize("session", ["s", None])
async def test_a_fork_from_before_a_decision_may_decide_otherwise(client, serve, session):
    await serve(agent := shop())
    run = await client.submit(agent, "Buy", session=session, user="ada")
    request = await asked(run)
    cursor = (await run.events())[-1].cursor
    await client.deny(request)
    assert "denied" in (await run.result()).output

    fork = await run.fork("other", cursor=cursor)
    await client.approve(await asked(fork))
    assert ((await fork.result()).output, (await fork.info()).user, made) == ("Paid", "ada", ["tea", "jam", "pay"])
    assert (await fork.export())["pages"] == {"state": {"items": ["tea", "jam"]}}
    ids = [{m.get("call_id") for m in (await each.export())["messages"]} for each in (run, fork)]
    assert ids[0] & ids[1] == {None}
    with pytest.raises(Conflict, match="is taken"):
        await run.fork("other")


async def test_a_fork_from_any_event_ends_well_and_repeats_nothing_that_had_finished(client, serve):
    model = ScriptedModel(call("add", item="a"), [call("add", item="b"), call("add", item="c")], "Done")
    await serve(agent := Agent("a", model=model, tools=[add], state=Cart))
    await (run := await client.submit(agent, "Buy", session="s")).result()
    left = ["a", "b", "c"]
    for n, event in enumerate(await run.events()):
        left = left[event.type == "session.changed" :]  # Which comes with the call's result.
        made.clear()
        fork = await client.session("a", "s").fork(str(n), cursor=event.cursor)
        if event.type != "agent.run.after":
            assert (await fork.run.result()).output == "Done"
        assert (made, await texts(client, fork.id)) == (left, await texts(client, "s"))
        assert await fork.state() == {"items": ["a", "b", "c"]}


async def test_a_fork_at_a_step_or_after_a_run_keeps_the_transcript_and_the_cuts(client):
    agent, session = parrot(history=Last(3)), client.session("a", "s")
    for id in "123":
        await agent.arun(id, session="s", id=id)
    assert await texts(client, (await session.fork("early", "1")).id) == ["1", "1"]
    await session.fork("now")
    assert await texts(client, "now") == await texts(client, "s")
    assert (await parrot().arun("4", session="now")).output == (await parrot().arun("4", session="s")).output

    assert (await session.fork("again", "a:s:2", step=1)).run.id == "a:again:2"
    assert (await agent.arun("2", session="again", id="2")).output == "1|1|2"  # With no worker, a script carries it on.
    for run, step in (("2", 2), ("9", None)):
        with pytest.raises(NotFound):
            await session.fork("none", run, step=step)


def test_the_blocking_handles_mirror_the_others():
    for handle, twin in ((Session, SyncSession), (Run, SyncRun)):
        assert {name for name in vars(handle) if name[0] != "_"} - set(vars(twin)) <= {"follow"}
    with trouper.connect() as client:
        client.import_session("a", "s", ["Hi"]).fork("t").append("More")
        assert [each["text"] for each in client.session("a", "t").export()["messages"]] == ["Hi", "More"]


async def test_the_commands(client, processes, project):
    await parrot().arun("Hi\x1b[2J\nassistant No", session="s", id="t")
    exported, forked, _ = await asyncio.gather(
        processes.trouper("sessions", "export", "a", "s"),
        processes.trouper("runs", "fork", "t", "--id", "f", "--step", "1"),
        processes.trouper("sessions", "skill", "a", "s", "x", "off"),
    )
    assert (forked.out, await client.session("a", "s").page("skills.off")) == ("a:f:t\n", {"x": True})
    (project / "s.json").write_text(exported.out)
    imported, shown = await asyncio.gather(
        processes.trouper("sessions", "import", "a", "copy", "s.json", "--json"),
        processes.trouper("sessions", "show", "a", "s"),
    )
    assert (imported.lines[0]["id"], await texts(client, "copy")) == ("copy", await texts(client, "s"))
    assert "user      Hi\\x1b[2J\n          assistant No\n" in shown.out


@pytest.mark.parametrize("id", [None, "new"])
async def test_resuming_reads_only_the_tail(client, bus, serve, snapshots, monkeypatch, id):
    snapshots(2000)
    agent, read, open = parrot(history=Last(4)), set(), Journal.open
    for n in range(60):
        await agent.arun(str(n), session="s")
    entries = [each async for each in bus.journal.read(Address.of("a", "s"))]
    assert sum(each.size for each in entries) < 2 * sum(each.size for each in entries[:2]) * 60

    monkeypatch.setattr(Journal, "open", lambda self, stored: read.add(stored.seq) or open(self, stored))
    await agent.arun("Script", session="s", id=id)
    await serve(agent)
    await (await client.submit(agent, "Worker", session="s", id=id and "newer")).result()
    assert [each.busy for each in await client.sessions()] == [False]
    assert len(read) < 20 < len(entries) / 5


async def test_an_old_id_is_recalled_while_another_run_is_at_work(client, serve, snapshots):
    snapshots(-math.inf)
    go = asyncio.Event()

    async def slowly(request):
        await go.wait()
        return "Late"

    await parrot().arun("Old", session="s", id="old")
    await serve(Agent("a", model=ScriptedModel(slowly)))
    await reaches(run := await client.submit("a", "New", session="s"), "running")
    assert (await (await client.submit("a", "Old", session="s", id="old")).result()).output == "Old"
    await client.run("a:s:old").cancel()
    await until(lambda: has_taken_orders(run))
    go.set()
    assert ((await run.result()).output, (await client.run("a:s:old").info()).status) == ("Late", "completed")


async def has_taken_orders(run):
    return "control" in (await run._bus.journal.head(run.address)).entry.cursors


async def test_snapshots_mind_a_prune_and_another_limit_on_results(client, snapshots):
    snapshots(-math.inf)
    agent = Agent("a", model=ScriptedModel(call("add", item="a"), "Done"), tools=[add], state=Cart)
    await agent.arun("Gone", session="s", id="pruned")
    await client.prune(0)
    await agent.replace(limits=Limits(result_chars=10)).arun("One", session="s")
    await agent.arun("Two", session="s")
    assert [each.text for each in agent.model.requests[-1].messages] == (await texts(client, "s"))[:-1]
    async with trouper.connect() as other:
        with pytest.raises(Conflict, match="was pruned"):
            await other.submit(agent, "Gone", session="s", id="pruned")


@pytest.mark.parametrize("seed", range(2))
async def test_a_session_with_snapshots_behaves_as_one_without(client, bus, serve, snapshots, seed):
    async def live(id, sizes):
        def then(request):
            return ModelError("No") if chance.random() < 0.35 else "Done"

        chance, seen, failed = random.Random(seed), [], []
        model = ScriptedModel(call("add", item="x"), then)
        agent = Agent(id, model=model, tools=[add], state=Cart, history=Last(14, clip=20))
        await serve(agent)
        session = client.session(agent, "s")
        for n in range(35):
            snapshots(sizes[n % len(sizes)])
            move, old = chance.random(), chance.randrange(n + 1)
            try:
                if move < 0.15:
                    await (session.clear() if move < 0.03 and n else session.append(f"Note {n}"))
                    continue
                if move < 0.35 and failed:
                    run = await failed.pop(chance.randrange(len(failed))).retry()
                else:
                    number, user = old if move < 0.6 else n, "bo" if n > 5 and chance.random() < 0.1 else "ada"
                    async with trouper.connect() as fresh:
                        text = f"Task {n if move < 0.45 else number}"
                        run = client.run((await fresh.submit(agent, text, session="s", id=str(number), user=user)).id)
                result = await run.result()
                failed += [run] if result.status == "failed" else []
                seen.append((result.status, result.output, await session.state()))
            except Conflict as error:
                seen.append(str(error).replace(id, ""))
        has_snapshots = (await bus.journal.head(session.address)).entry.base > 0
        return has_snapshots, seen, [[each.text for each in request.messages] for request in model.requests]

    with_them, without = await live("quick", [-math.inf, math.inf, math.inf]), await live("whole", [math.inf])
    assert (with_them[0], without[0], with_them[1:]) == (True, False, without[1:])


async def test_an_export_has_the_edits_that_wait_in_the_mailbox_and_imports_despite_a_blank_reply(client):
    model = ScriptedModel(lambda asked: "\n" if len(asked.messages) == 1 else call("pay"))
    agent = Agent("a", model=model, tools=[tool(lambda: "Paid", name="pay", approval=True)])
    await agent.arun("Hi", session="s")
    with pytest.raises(trouper.RunWaiting):
        await agent.arun("Pay", session="s")
    await (session := client.session("a", "s")).set_state({"limit": 5})
    copies = await client.import_session("a", "copy", await session.export()), await session.fork("fork")
    assert [await each.state() for each in copies] == [{"limit": 5}] * 2
