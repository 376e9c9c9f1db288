"""Calls and questions that wait for a person."""

import asyncio
import getpass
import itertools
import os
import pty
import sys

import pytest

import trouper
from tests.support.effects import effects
from tests.support.processes import APPS
from tests.support.waiting import first, reaches, types, until
from trouper import Agent, Conflict, Context, Limits, RunWaiting, Supervisor, UsageError, Worker, ask_person, hook, tool
from trouper.testing import ScriptedModel, call


@pytest.fixture
def made():
    return []


@pytest.fixture
def agent(made):
    @tool(approval=True)
    def refund(ctx: Context, order: str) -> str:
        made.append((order, ctx.context))
        return "refunded"

    model = ScriptedModel(call("refund", order="a"), lambda asked: asked.messages[-1].text)
    return Agent("a", model=model, tools=[refund])


async def waiting(client, count=1, **filters):
    async def look():
        return requests if len(requests := await client.approvals(**filters)) == count else None

    return await until(look)


@pytest.mark.parametrize("order", [(2, 0, 1), (1, 2, 0)])
async def test_three_approvals_outlast_every_worker_and_the_broker(broker, client, processes, order):
    workers = await asyncio.gather(processes.worker("desk.py"), processes.worker("desk.py"))
    run = await client.submit("desk", "Go")
    ids = [each.id for each in await waiting(client, 3)]
    await asyncio.gather(*(each.kill() for each in workers))
    broker.restart()
    answers = (["approve"], ["deny", "--reason", "No."], ["approve", "--arguments", '{"order": "z"}', "--by", "ada"])
    for turn, n in enumerate(order):
        assert (await processes.trouper("approvals", answers[n][0], ids[n], *answers[n][1:])).code == 0
        if turn == 0:
            await asyncio.gather(processes.worker("desk.py"), processes.worker("desk.py"))
    assert (await run.result()).output == "refunded a; Error: A person denied this call. No.; refunded z"
    assert sorted(effects()) == ["refund a", "refund z"]
    deciders = {
        each.data["request_id"]: each.data["by"] for each in await run.events() if each.type == "approval.after"
    }
    assert [deciders[each] for each in ids] == [getpass.getuser(), getpass.getuser(), "ada"]


async def test_equal_calls_have_ids_of_their_own_and_are_listed_together(client, serve, agent, made):
    thrice = agent.replace(model=ScriptedModel([call("refund", order="a")] * 3, "Done"))
    async with Worker(thrice):
        run = await client.submit("a", "Go", context={"shop": 1})
        ids = [each.id for each in await waiting(client, 3)]
    await serve(thrice)
    async with trouper.connect() as other:
        assert [each.id for each in await other.approvals()] == ids
        await asyncio.gather(*map(other.approve, set(ids)))
    await run.result()
    assert (made, (await types(run)).count("approval.before")) == ([("a", {"shop": 1})] * 3, 3)


async def test_of_two_answers_at_once_one_stands(client, serve, agent, made):
    await serve(agent)
    run = await client.submit("a", "Go")
    (request,) = await waiting(client)
    approved, denied = await asyncio.gather(client.approve(request.id), client.deny(request.id), return_exceptions=True)
    await run.result()
    assert ({type(approved), type(denied)}, len(made)) == ({type(None), Conflict}, approved is None)


@pytest.mark.parametrize("approves", [True, False])
async def test_a_call_three_levels_down_waits_through_a_restart(client, serve, agent, made, approves):
    tree = (agent, middle := Supervisor("middle", [agent]), Supervisor("root", [middle]))
    async with Worker(*tree):
        run = await client.submit("root", "Go", user="ada")
        (request,) = await waiting(client, user="ada")
    await (client.approve if approves else client.deny)(request.id)
    await serve(*tree)
    assert ((await run.result()).status, len(made)) == ("completed", approves)


async def test_what_a_policy_and_a_person_have_decided_stands_though_the_policy_wavers(client, serve, made):
    moods = itertools.cycle([True, False])
    wavers = hook("tool.call.before")(lambda event: event.ask() if next(moods) else None)
    agent = Agent(
        "a", model=ScriptedModel(call("pay"), "Done"), tools=[tool(lambda: made.append(1), name="pay")], hooks=wavers
    )
    async with Worker(agent):
        run = await client.submit("a", "Go")
        (request,) = await waiting(client)
    await client.deny(request.id)
    await serve(agent)
    assert ((await run.result()).output, made) == ("Done", [])


async def test_lists_filter_by_user_and_label(client, serve, agent, processes):
    await serve(agent)
    for user, team in (("ada", "red"), ("ada", "blue"), ("bo", "red")):
        await client.submit("a", "Go", user=user, labels={"team": team})
    await waiting(client, 3)
    assert [len(await client.approvals(**each)) for each in ({"user": "ada"}, {"labels": {"team": "red"}})] == [2, 2]
    (line,) = (await processes.trouper("approvals", "list", "--user", "ada", "--label", "team=red", "--json")).lines
    assert (line["user"], line["labels"], line["arguments"]) == ("ada", {"team": "red"}, {"order": "a"})
    with pytest.raises(UsageError, match="arguments"):
        await client.approve(line["id"], arguments=["a"])


async def test_an_unanswered_request_expires_and_can_no_longer_be_approved(client, serve, agent, made):
    await serve(agent.replace(limits=Limits(approval=0.05)))
    run = await client.submit("a", "Go")
    asked = await first(run.stream(), "approval.before")
    assert ((await run.result()).output, made) == ("Error: Nobody answered in time, so the call was not made.", [])
    with pytest.raises(Conflict, match="expired"):
        await client.approve(asked.data["request_id"])


async def test_a_question_is_answered_in_words(client, serve):
    model = ScriptedModel(call("ask_person", question="Which order?"), lambda asked: asked.messages[-1].text)
    agent = Agent("a", model=model, tools=[ask_person])
    with pytest.raises(RunWaiting, match=r"Which order\?.*approvals answer"):
        await agent.arun("Go", id="r")
    (request,) = await client.approvals()
    await client.answer(request.id, "Order 17")
    assert (request.question, (await agent.arun("Go", id="r")).output) == ("Which order?", "Order 17")


async def test_a_decision_that_cannot_be_meant_leaves_the_request_open(client, serve, agent, made):
    await serve(agent)
    run = await client.submit("a", "Go")
    (request,) = await waiting(client)
    with pytest.raises(UsageError, match="no question"):
        await client.answer(request.id, "yes")
    with pytest.raises(UsageError, match="'order' is a required"):
        await client.approve(request.id, arguments={})
    await client.answer(request.id, "Paid in cash", as_result=True)
    assert ((await run.result()).output, made) == ("Paid in cash", [])


async def test_whoever_waits_is_told_what_for(client, agent, caplog):
    with pytest.raises(RunWaiting, match="again with id='1'"):
        await agent.arun("Go", session="s", id="1")
    with pytest.raises(RunWaiting, match="send this message again"):
        await agent.arun("Hello?", session="s", id="2")
    waiter = asyncio.create_task(client.run("a:s:1").result())
    await until(lambda: "waits for a person" in caplog.text)
    waiter.cancel()


class Terminal:
    """A script whose controlling terminal this is."""

    async def start(self):
        self.ours, theirs = pty.openpty()
        adopt = "import os, runpy, sys; os.login_tty(0); runpy.run_path(sys.argv[1], run_name='__main__')"
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (APPS, APPS.parents[1])))}
        command = (sys.executable, "-c", adopt, APPS / "desk.py")
        self.process = await asyncio.create_subprocess_exec(*command, stdin=theirs, env=variables)
        self.theirs, self.shown = theirs, ""
        os.set_blocking(self.ours, False)
        return self

    async def reply(self, prompt, count=1, text=""):
        def has_asked():
            try:
                self.shown += os.read(self.ours, 4096).decode()
            except BlockingIOError:
                return self.shown.count(prompt) >= count

        await until(has_asked)
        os.write(self.ours, text.encode())


@pytest.fixture
async def terminal():
    yield (terminal := await Terminal().start())
    if terminal.process.returncode is None:
        terminal.process.kill()
    await terminal.process.wait()
    os.close(terminal.ours), os.close(terminal.theirs)


async def test_a_script_asks_at_its_terminal_and_anyone_may_answer_first(terminal, client):
    await terminal.reply("Which?", text="All of them\n")
    await terminal.reply("Approve?", 1, "maybe\n")
    await terminal.reply("Approve?", 2, "No, too late\n")
    await terminal.reply("Approve?", 3)
    await client.approve((await waiting(client, 2))[0].id)
    await terminal.reply("Approve?", 4, 'e {"order": "z"}\n')
    await terminal.reply("All of them; Error: A person denied this call. too late; refunded b; refunded z")
    assert (await terminal.process.wait(), "\x1b" in terminal.shown) == (0, False)


@pytest.mark.parametrize(
    ("key", "said", "status"), [("\x04", "RunWaiting", "waiting"), ("\x03", "Keyboard", "cancelled")]
)
async def test_a_terminal_can_be_left(terminal, client, key, said, status):
    await terminal.reply("Which?", text=key)
    await terminal.reply(said)
    await reaches(client.run("desk:r"), status)
