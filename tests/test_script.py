"""`run`, `arun` and `astream`: runs that execute in the calling process."""

import asyncio
import pickle
from contextlib import aclosing

import pytest

from tests.support.processes import APPS
from tests.support.waiting import first, until
from trouper import Agent, Conflict, RunFailed, RunWaiting, Toolset, UsageError, tool
from trouper.bus.roster import Roster
from trouper.testing import ScriptedModel, call


@pytest.fixture
def echo():
    return Agent("echo", model=ScriptedModel(lambda request: request.messages[-1].text))


async def test_run_works_where_a_loop_is_already_running(echo):
    assert echo.run("Hi").output == "Hi"
    assert [each.data["text"] for each in echo.stream("Hi") if each.type == "llm.call.delta"] == ["Hi"]


def test_arun_works_on_one_loop_after_another(echo):
    assert [asyncio.run(echo.arun(text, session="s")).output for text in "ab"] == ["a", "b"]


def test_a_tool_can_run_another_agent(echo):
    async def blocks() -> str:
        return echo.run("Hi").output

    async def awaits() -> str:
        return (await echo.arun("awaited")).output

    tools = [blocks, awaits, tool(lambda: echo.run("threaded").output, name="threads")]
    model = ScriptedModel([call("blocks"), call("awaits"), call("threads")], "Done.")
    Agent("outer", model=model, tools=tools).run("Go")
    blocked, *rest = (each.text for each in model.requests[-1].messages[2:])
    assert ("Await `arun` instead" in blocked, rest) == (True, ["awaited", "threaded"])


async def test_tokens_are_streamed_as_they_come():
    heard = asyncio.Event()

    class Patient(ScriptedModel):
        async def attempt(self, request, on_text=None):
            on_text("Hello")
            await heard.wait()
            return await super().attempt(request, lambda word: word == "Hello" or on_text(word))

    events = []
    async for event in Agent(model=Patient("Hello there")).astream("Hi", session="s"):
        events.append((event.type, event.data.get("text") or event.data.get("output")))
        if event.type == "llm.call.delta":
            heard.set()
    assert events[2:] == [
        ("llm.call.delta", "Hello"),
        ("llm.call.delta", " there"),
        ("llm.call.after", "Hello there"),
        ("agent.run.after", "Hello there"),
    ]


async def test_a_failed_run_raises_an_error_that_carries_its_result():
    agent = Agent(model=ScriptedModel(call("missing")))
    with pytest.raises(RunFailed, match="asked for step 2") as raised:
        await agent.arun("Hi")
    result = pickle.loads(pickle.dumps(raised.value)).result
    assert (result.status, result.usage.requests) == ("failed", 1)
    with pytest.raises(RunFailed):
        await first(agent.astream("Hi"), "never")


async def test_a_refused_task_raises_and_stores_nothing(client, echo):
    await echo.arun("Secret", id="t")
    for error, text in ((UsageError, ""), (Conflict, "Other")):
        id = "t" if text else None
        with pytest.raises(error):
            await echo.arun(text, id=id)
        with pytest.raises(error):
            await first(echo.astream(text, id=id))
    assert (len(await client.runs()), await client.dead_letters()) == (1, [])


@pytest.mark.parametrize("how", ["cancel the task", "close the stream"])
async def test_giving_up_the_call_cancels_the_run(client, how):
    agent = Agent("a", model=ScriptedModel(lambda _: asyncio.Event().wait()))
    if how == "close the stream":
        async with aclosing(agent.astream("Hi", id="t")) as events:
            await first(events, "llm.call.before")
    else:
        task = asyncio.create_task(agent.arun("Hi", id="t"))
        await until(lambda: agent.model.requests)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert (await client.run("a:t").info()).status == "cancelled"


async def test_a_script_takes_no_other_work_and_leaves_no_mail(client, bus, echo):
    other = await client.submit("echo", "For the fleet", session="s")
    box = Toolset("box", [tool(lambda: 1, name="one")])
    await echo.arun("Mine", session="s")
    await Agent("user", model=ScriptedModel(call("one"), "Done."), tools=[box]).arun("Go")
    assert ((await other.info()).status, len(echo.model.requests)) == ("queued", 1)
    assert (await bus.streams.state(bus.subjects.mail_stream))["messages"] == 0


async def test_a_script_and_a_worker_take_turns_on_one_session(client, serve):
    began, free = asyncio.Event(), asyncio.Event()

    def agent(who):
        async def answer(_):
            began.set()
            await free.wait()
            return who

        return Agent("a", model=ScriptedModel(answer))

    await serve(agent("worker"))
    for script_first in (True, False):
        began.clear(), free.clear()

        async def on_worker():
            return await (await client.submit("a", "Go", session="s")).result()

        turns = [agent("script").arun("Go", session="s"), on_worker()][:: 1 if script_first else -1]
        one = asyncio.create_task(turns[0])
        await began.wait()
        two = asyncio.create_task(turns[1])
        await client.workers()
        free.set()
        await asyncio.gather(one, two)
    assert [each.text for each in await client.history("a", "s")][1::2] == ["script", "worker", "worker", "script"]


async def test_a_gated_call_parks_the_script_until_someone_answers(client):
    pay = tool(lambda: "paid", name="pay", approval=True)
    agent = Agent("a", model=ScriptedModel(call("pay"), lambda request: request.messages[-1].text), tools=[pay])
    with pytest.raises(RunWaiting, match="run it again with id='t'") as raised:
        await first(agent.astream("Pay", id="t"), "never")
    (request,) = await client.approvals()
    assert request.run_id == raised.value.run_id
    await client.approve(request.id)
    assert (await agent.arun("Pay", id="t")).output == "paid"


async def test_a_reader_of_a_scripts_run_is_not_told_that_nobody_hosts_it(client, caplog, monkeypatch):
    asked, free, is_hosted = [], asyncio.Event(), Roster.is_hosted
    monkeypatch.setattr(Roster, "is_hosted", lambda *arguments: asked.append(1) or is_hosted(*arguments))

    async def answer(_):
        await free.wait()
        return "Done."

    agent = Agent("a", model=ScriptedModel(answer))
    running = asyncio.create_task(agent.arun("Go", id="t"))
    await until(lambda: agent.model.requests)
    reading = asyncio.create_task(client.run("a:t").result())
    await until(lambda: len(asked) > 1 or caplog.text)
    free.set()
    assert (await reading, caplog.text) == (await running, "")


async def test_a_parked_session_tells_another_user_nothing(client):
    agent = Agent("a", model=ScriptedModel(call("pay")), tools=[tool(lambda: 1, name="pay", approval=True)])
    with pytest.raises(RunWaiting):
        await agent.arun("Pay", session="s", user="ada")
    with pytest.raises(Conflict):
        await agent.arun("Hi", session="s", user="bo")


async def test_a_reader_that_pauses_in_the_journal_still_gets_the_end(client):
    free = asyncio.Event()

    async def answer(_):
        await free.wait()
        return "Done."

    big = tool(lambda: "x" * 300_000, name="big")  # Too large to announce, so it is read from the journal.
    async for event in Agent("a", model=ScriptedModel(call("big"), answer), tools=[big]).astream("Go", id="t"):
        if event.type == "tool.call.after":
            free.set()
            await client.run("a:t").result()
            await client.workers()
    assert event.type == "agent.run.after"


ABANDONING = {
    "blocking": "next(held := shop.stream('think', id='t'))",
    "thread": "threading.Thread(target=lambda: shop.run('think', id='t'), daemon=True).start()\n"
    "while not shop.model.requests: threading.Event().wait(0.01)",
    "async": "async def f():\n async for _ in shop.astream('think', id='t'): break\nasyncio.run(f())",
    "async, held": "held = shop.astream('think', id='t')\nasync def f(): await anext(held)\nasyncio.run(f())",
}


@pytest.mark.parametrize("how", ABANDONING)
async def test_a_script_that_abandons_its_stream_exits_quietly_and_cancels_the_run(client, processes, how):
    script = await processes.python(
        "-c", f"import asyncio, threading\nfrom shop import shop\n{ABANDONING[how]}", PYTHONPATH=str(APPS)
    )
    assert await script.finished() == (0, "", "")
    assert (await client.run("shop:t").info()).status == "cancelled"
