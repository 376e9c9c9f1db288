"""Submitting, reading and cancelling runs."""

import asyncio
import random

import pytest
from pydantic import SecretStr

import trouper
from tests.support.waiting import first, logged, take, types
from trouper import Agent, BrokerError, Conflict, Limits, NotFound, TooLarge, Toolset, UsageError, remote, tool
from trouper.runtime import patience
from trouper.testing import ScriptedModel, call
from trouper.values import MAX_PAYLOAD


@pytest.fixture
def echo():
    return Agent("echo", model=ScriptedModel(lambda request: request.messages[-1].text))


async def one() -> int:
    return 1


def stepper(steps, **options):
    model = ScriptedModel(lambda request: call("one") if len(request.messages) < 2 * steps else "That is all.")
    return Agent("stepper", model=model, **{"tools": [one], "limits": Limits(steps=steps + 1), **options})


async def test_a_task_is_kept_until_a_worker_comes_and_its_result_until_someone_asks(serve, echo):
    async with trouper.connect() as client:
        id = (await client.submit("echo", "Hi", user="ada", labels={"a": "b"})).id
        info = await client.run(id).info()
        assert (info.status, info.input, info.user, info.labels) == ("queued", "Hi", "ada", {"a": "b"})
        assert ([each.id for each in await client.runs()], await client.backlog()) == ([id], {"echo": 1})
    await serve(echo)
    for _ in range(2):
        async with trouper.connect() as client:
            assert (await client.run(id).result()).output == "Hi"
            assert [each.data["text"] async for each in client.run(id).stream() if each.type == "llm.call.delta"] == [
                "Hi"
            ]


@pytest.mark.parametrize("text", ["a.b", "*", ">", "a b\r\nPUB x 0", "\x00\x7f", "名前", "=x", "a:b/c%41", "é" * 500])
async def test_any_text_is_a_session_or_an_id(client, serve, echo, text):
    await serve(echo)
    await (await client.submit("echo", "Other", session="a")).result()
    for options in ({"session": text, "id": text}, {"id": text}):
        run = await client.submit("echo", "Hi", **options)
        assert (await client.run(run.id).result()).output == "Hi"
        assert (await run.events())[0].session == options.get("session")
    assert [each.text for each in await client.history("echo", text)] == ["Hi", "Hi"]
    assert len(await client.runs(session=text)) == 1


@pytest.mark.parametrize("session", [None, "s"])
@pytest.mark.parametrize("has_run", [False, True])
async def test_an_id_is_one_run_and_anything_else_under_it_is_a_conflict(client, serve, echo, session, has_run):
    run = await client.submit("echo", "Hi", id="t", user="ada", session=session)
    if has_run:
        await serve(echo)
        await run.result()
    assert (await client.submit("echo", "Hi", id="t", user="ada", session=session)).id == run.id
    for text, user in (("Bye", "ada"), ("Hi", "bo")):
        with pytest.raises(Conflict, match="other input or another user"):
            await client.submit("echo", text, id="t", user=user, session=session)
    await serve(echo)
    assert ((await run.result()).output, len(echo.model.requests)) == ("Hi", 1)


async def test_of_racing_submissions_under_one_id_one_wins(client):
    outcomes = await asyncio.gather(*(client.submit("echo", str(n), id="t") for n in range(10)), return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["Conflict"] * 9 + ["Run"]


async def test_a_session_belongs_to_the_user_who_opened_it(client, serve, echo):
    run = await client.submit("echo", "Secret", session="s", user="ada")
    for _ in ("queued", "journaled"):
        for user in ("bo", None):
            with pytest.raises(Conflict, match="belongs to another user"):
                await client.submit("echo", "Hi", session="s", user=user)
        await serve(echo)
        await run.result()
    with pytest.raises(Conflict, match="belongs to another user"):
        await echo.arun("Hi", session="s", user="bo")
    assert (len(await client.history("echo", "s")), await client.dead_letters()) == (2, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": "no.dots"}, "not a valid name"),
        ({"sesion": "s"}, "no option 'sesion'. It has: .*session"),
        ({"session": ""}, "1 to 1,000 bytes"),
        ({"id": "x" * 1001}, "1 to 1,000 bytes"),
        ({"id": "\udcff"}, "not valid Unicode"),
        ({"input": object()}, "cannot be stored as JSON"),
        ({"labels": {"n": 1}}, "labels.n: Input should be a valid string"),
        ({"attachments": ["missing.png"]}, "Cannot attach missing.png"),
    ],
)
async def test_bad_input_is_refused_before_it_is_stored(client, options, message):
    with pytest.raises(UsageError, match=message):
        await client.submit(**{"agent": "echo", "input": "Hi", **options})
    assert await client.backlog() == {}


async def test_a_payload_works_up_to_the_limit_and_is_refused_past_it(client, serve):
    await serve(Agent("size", model=ScriptedModel(lambda request: str(len(request.messages[0].text)))))
    assert (await (await client.submit("size", "x" * MAX_PAYLOAD)).result()).output == str(MAX_PAYLOAD)
    with pytest.raises(TooLarge, match="over the limit of 64 MiB"):
        await client.submit("size", "x" * (MAX_PAYLOAD + 1))


async def test_an_answer_too_large_to_announce_still_reaches_a_waiting_reader(client, serve):
    run = await client.submit("big", "Go")
    waiting = asyncio.gather(run.result(), first(run.stream(), "agent.run.after"))
    await serve(Agent("big", model=ScriptedModel("x" * 3_000_000)))
    result, event = await waiting
    assert len(result.output) == len(event.data["output"]) == 3_000_000


async def test_an_unknown_run_is_named(client):
    for method in ("result", "info", "cancel"):
        with pytest.raises(NotFound, match="no run echo:nope"):
            await getattr(client.run("echo:nope"), method)()
    with pytest.raises(UsageError, match="not a run id"):
        client.run("nope")


async def test_a_waiting_caller_hears_that_no_worker_hosts_the_name_or_the_toolset(client, serve, caplog):
    await serve(Agent("lead", model=ScriptedModel("Hi"), tools=[remote("gpu")]))
    waiting = [asyncio.create_task((await client.submit(name, "Hi")).result()) for name in ("laed", "lead")]
    await logged(caplog, "No worker hosts 'laed', so its work is kept in the queue. Workers host only: lead.")
    await logged(caplog, "No worker hosts 'gpu'")
    await serve(Agent("laed", model=ScriptedModel("Hi")), Toolset("gpu", []))
    assert [each.output for each in await asyncio.gather(*waiting)] == ["Hi", "Hi"]


async def test_runs_cancelled_before_any_worker_came_never_start(client, serve, echo):
    runs = [await client.submit("echo", "Hi") for _ in range(50)]
    for run in runs:
        await client.run(run.id).cancel()
    await serve(echo)
    assert {(await run.result()).status for run in runs} == {"cancelled"}
    assert (await (await client.submit("echo", "After")).result()).output == "After"
    assert len(echo.model.requests) == 1


async def test_a_cancel_needs_no_slot_and_skips_nothing_else_in_the_session(client, serve):
    free = asyncio.Event()

    async def slow(request):
        await free.wait()
        return request.messages[-1].text

    await serve(Agent("slow", model=ScriptedModel(slow)), concurrency=1)
    runs = [await client.submit("slow", str(n), session="s") for n in range(4)]
    await first(runs[0].stream(), "llm.call.before")
    await runs[2].cancel()
    assert (await runs[2].result()).status == "cancelled"
    free.set()
    assert [(await run.result()).output for run in runs] == ["0", "1", None, "3"]
    await runs[0].cancel()
    assert (await runs[0].result()).status == "completed"


async def test_a_session_takes_more_tasks_than_it_will_queue_in_order_across_workers(client, serve, echo):
    runs = [await client.submit("echo", str(n), session="s") for n in range(600)]
    await asyncio.gather(serve(echo), serve(echo))
    await runs[-1].result()
    assert [each.text for each in await client.history("echo", "s")][::2] == [str(n) for n in range(600)]


async def test_runs_are_listed_newest_first_and_filtered(client, serve, echo):
    await serve(echo, Agent("broken", model=ScriptedModel()))
    failed = await client.submit("broken", "Hi")
    await failed.result()
    for n in range(30):
        await (await client.submit("echo", str(n), session="s" if n < 2 else None)).result()
    await client.submit("absent", "Hi")
    assert [(each.input, each.status) for each in await client.runs(limit=2)] == [("Hi", "queued"), ("29", "completed")]
    assert [each.id for each in await client.runs(status="failed", limit=1)] == [failed.id]
    assert [each.input for each in await client.runs(name="echo", session="s")] == ["1", "0"]
    assert len(await client.runs(limit=None)) == 32


async def test_a_burst_of_events_is_read_without_gap_or_repeat_from_random_cursors(client, serve):
    await serve(
        Agent("stepper", model=ScriptedModel(*[["Some more words. ", *[call("one")] * 100]] * 25, "Done."), tools=[one])
    )
    run, chance, seen = await client.submit("stepper", "Go"), random.Random(1), []
    while not seen or seen[-1].type != "agent.run.after":
        seen += await take(run.stream(seen[-1].cursor if seen else None), chance.choice([1, 2, 30, 700]))
    cursors = [each.cursor for each in seen]
    assert cursors == sorted(set(cursors))
    assert [each for each in seen if each.type != "llm.call.delta"] == await run.events()
    assert len(seen) > 5000
    assert (
        "".join(each.data["text"] for each in seen if each.type == "llm.call.delta")
        == "Some more words. " * 25 + "Done."
    )
    assert [each async for each in run.stream(cursors[-1])] == []


async def test_a_stream_resumes_in_the_middle_of_a_reply(client, serve):
    text = " ".join(map(str, range(200)))
    await serve(Agent("talker", model=ScriptedModel(text, delay=0.002)))
    run, seen = await client.submit("talker", "Go"), []
    while not seen or seen[-1].type != "agent.run.after":
        seen += await take(run.stream(seen[-1].cursor if seen else None), 5)
    assert "".join(each.data["text"] for each in seen if each.type == "llm.call.delta") == text


async def test_a_slow_reader_holds_little_slows_nothing_and_can_leave_at_once(client, serve):
    model = ScriptedModel([call("one")] * 5000, "Done.")
    run = await client.submit("wide", "Go")
    async with client._bus.events.feed(run.address) as feed:
        events = run.follow(feed)
        await anext(events)
        await serve(Agent("wide", model=model, tools=[one], limits=Limits(parallel_tools=500)))
        assert (await run.result()).output == "Done."
        assert feed._bytes < 2 * 2**20
        assert len([each async for each in events if each and each.type.startswith("tool.")]) == 10_000
    assert len(await take(run.stream(), 1)) == 1


async def test_tap_replays_then_follows_with_no_gap_or_repeat_across_a_broker_restart(broker, client, serve):
    await serve(Agent("broken", model=ScriptedModel(call("missing"))))

    async def fail(count):
        runs = [await client.submit("broken", "Hi") for _ in range(count)]
        await asyncio.gather(*(run.result() for run in runs))

    await fail(5)
    tapped = asyncio.create_task(take(client.tap("*.error", since="10m"), 4 * 45))
    untouched = asyncio.create_task(take(client.tap("*.error", since="10m", name="late"), 1))
    failing = asyncio.create_task(fail(35))
    await first(client.tap(), "agent.run.error")
    broker.restart()
    await failing
    await fail(5)
    assert await tapped == [event async for event in client.tap("*.error", follow=False)]
    assert {each.type for each in await tapped} == {
        "tool.call.error",
        "llm.call.error",
        "mail.error",
        "agent.run.error",
    }
    await serve(Agent("late", model=ScriptedModel()))
    run = await client.submit("late", "Hi")
    assert (await untouched)[0].run_id == run.id


async def test_tap_filters_and_resumes(client, serve, echo):
    await serve(echo, stepper(1))
    runs = [
        await client.submit(name, "Hi", session=key) for name, key in (("echo", "a"), ("echo", "b"), ("stepper", "a"))
    ]
    await asyncio.gather(*(run.result() for run in runs))

    async def tapped(*glob, **options):
        return [event async for event in client.tap(*glob, follow=False, **options)]

    assert [each.type for each in await tapped("tool.call.*")] == ["tool.call.before", "tool.call.after"]
    for options, expected in (
        ({"name": "echo"}, runs[:2]),
        ({"session": "a"}, runs[::2]),
        ({"run": runs[1].id}, runs[1:2]),
    ):
        assert {each.run_id for each in await tapped(**options)} == {run.id for run in expected}
    everything = await tapped(since="1h 30m")
    assert await tapped(after=everything[2].cursor) == everything[3:]
    assert await tapped(since="2999-01-01") == []
    for options, message in (({"since": "10"}, "not a time"), ({"after": "7"}, "not a cursor")):
        with pytest.raises(UsageError, match=message):
            await tapped(**options)


async def test_stored_bytes_grow_in_line_with_steps(bus):
    sizes = []
    for steps in (200, 400):
        await stepper(steps).arun("Go")
        sizes.append((await bus.streams.state(bus.subjects.journal_stream))["bytes"] - sum(sizes))
    assert sizes[0] < 250_000
    assert 1.9 < sizes[1] / sizes[0] < 2.1


async def test_gated_calls_wait_for_free_and_each_decision_stands(client, serve):
    paid = []
    pay = tool(lambda cents: paid.append(cents), name="pay", approval=True)
    agent = Agent("payer", model=ScriptedModel([call("pay", cents=5)] * 3, "Done."), tools=[pay])
    async with trouper.Worker(agent):
        run = await client.submit("payer", "Pay")
        await first(run.stream(), "approval.before")
    one, two, three = await client.approvals()
    assert (len({one.id, two.id, three.id}), (await run.info()).status, await client.backlog()) == (3, "waiting", {})
    await client.approve(one.id)  # With no worker running.
    with pytest.raises(Conflict):
        await client.deny(one.id)
    assert await client.approvals() == [two, three]
    await serve(agent)
    outcomes = await asyncio.gather(client.approve(two.id), client.deny(two.id), return_exceptions=True)
    assert {type(each) for each in outcomes} == {type(None), Conflict}
    await client.deny(three.id, "Too much.")
    assert (await run.result()).output == "Done."
    assert paid == [5] * (1 + (outcomes[0] is None))
    assert agent.model.requests[-1].messages[-1].text == "Error: A person denied this call. Too much."
    with pytest.raises(Conflict, match="already been settled"):
        await client.approve(three.id)
    with pytest.raises(NotFound):
        await client.approve("nope")


async def test_new_code_resumes_a_run_whose_tool_it_has_removed(client, serve):
    model = ScriptedModel(call("one"), lambda request: f"{request.instructions} {request.messages[-1].text}")
    async with trouper.Worker(Agent("a", model=model, tools=[tool(one, approval=True)], instructions="Old.")):
        run = await client.submit("a", "Go")
        await first(run.stream(), "approval.before")
    await serve(Agent("a", model=model, instructions="New."))
    await client.approve((await client.approvals())[0].id)
    assert (await run.result()).output.startswith("New. Error: There is no tool named 'one'")
    assert "tool.call.before" not in await types(run)


def test_the_blocking_client_does_the_same(echo):
    with trouper.connect() as client:
        run = client.submit(echo, "Hi there", session="s", id="t")
        assert run.info().status == "queued"
        echo.run("Hi there", session="s", id="t")
        assert client.run(run.id).result().output == "Hi there"
        assert [each.type for each in run.stream()][-1] == "agent.run.after"
        assert next(client.tap("agent.*", since="1m")).run_id == run.id
        assert (len(client.runs()), len(client.history("echo", "s")), client.workers()) == (1, 2, [])
    assert not {name for name in vars(trouper.Client) if name[0] != "_"} - set(vars(trouper.SyncClient))


async def test_a_caller_hears_of_a_lost_broker_and_can_submit_again_safely(broker, client, monkeypatch):
    monkeypatch.setattr(patience, "SECONDS", 0.2)
    broker.stop()
    with pytest.raises(BrokerError, match=r"has not answered .* submit it again with id='t'"):
        await client.submit("echo", "Hi", id="t")
    monkeypatch.setattr(patience, "SECONDS", 30)
    broker.start()
    await client.submit("echo", "Hi", id="t")
    assert await client.backlog() == {"echo": 1}


async def test_a_refused_task_keeps_its_id(client, serve, echo):
    await serve(echo)
    assert (await (await client.submit("echo", " ", id="t", session="s")).result()).status == "failed"
    async with trouper.connect() as other:
        with pytest.raises(Conflict):
            await other.submit("echo", "Corrected", id="t", session="s")


async def test_submitting_by_id_costs_no_more_as_a_session_grows(client, serve, echo):
    async def replies_for(turns):
        before = client._bus.connection.heard
        for turn in turns:
            await client.submit("echo", "Hi", session="s", id=str(turn))
        return client._bus.connection.heard - before

    early, _, late = [await replies_for(range(n, n + 30)) for n in (0, 30, 60)]
    assert late < 1.2 * early


async def test_a_secret_is_refused_rather_than_stored_or_masked(client):
    with pytest.raises(UsageError, match="through `deps`"):
        await client.submit("echo", "Hi", context={"key": [SecretStr("hunter2")]})


@pytest.mark.parametrize("options", [{"id": "t"}, {"session": "s"}])
async def test_a_script_cannot_take_the_place_of_a_task_that_is_still_queued(client, echo, options):
    await client.submit("echo", "Ada's", user="ada", **options)
    with pytest.raises(Conflict):
        await echo.arun("Bo's", user="bo", **options)


async def test_a_submitter_never_gets_the_run_of_another_task_with_its_id(client, plain, namespace, serve, echo):
    await plain.request(f"{namespace}.task.echo", b'{"input": "Ada", "id": "t", "user": "ada"}')
    mine = await client.submit("echo", "Bo", id="t", user="bo")
    await plain.jetstream().delete_msg(f"{namespace}_tasks", 2)  # So that it is sure to lose the race.
    await serve(echo)
    assert (await client.run("echo:t").result()).output == "Ada"
    outcomes = await asyncio.gather(mine.result(), first(mine.stream()), mine.info(), return_exceptions=True)
    assert [isinstance(each, Conflict) for each in outcomes] == [True] * 3


async def test_a_task_cancelled_before_it_was_seen_keeps_its_id_and_its_user(client, serve, echo):
    run = await client.submit("echo", "Hi", session="s", id="t", user="ada")
    await run.cancel()
    await serve(echo)
    await first(client.tap(since="1m"), "agent.run.skipped")
    info = await run.info()
    assert (info.status, info.input, info.user) == ("cancelled", "Hi", "ada")
    for options in ({"id": "t", "user": "ada"}, {"user": "bo"}):
        with pytest.raises(Conflict):
            await client.submit("echo", "Other", session="s", **options)


async def test_a_refused_task_does_not_keep_a_session_from_others(client, serve, echo):
    runs = [await client.submit("echo", " ", session="s", user="eve") for _ in range(2)]
    async with trouper.Worker(echo):
        await asyncio.gather(*(run.result() for run in runs))
    await serve(echo)
    assert (await (await client.submit("echo", "Hi", session="s", user="ada")).result()).output == "Hi"


async def test_a_client_forgets_its_sessions_when_the_store_is_replaced(client, plain, namespace, serve, echo):
    await serve(echo)
    for id in "abc":
        await (await client.submit("echo", "Old", session="s", id=id)).result()
    for stream in ("journal", "tasks", "mail"):
        await plain.jetstream().delete_stream(f"{namespace}_{stream}")
    assert (await (await client.submit("echo", "New", session="s", id="a")).result()).output == "New"
