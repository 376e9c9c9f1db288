"""Hooks at each point, in a script and on a worker."""

import asyncio
from dataclasses import replace

import pytest
from pydantic import BaseModel

from tests.support.waiting import first, reaches, types, until
from trouper import Agent, Budget, Context, Limits, ModelError, RunFailed, Toolset, UsageError, hook, tool
from trouper.testing import ScriptedModel, call

made = []


@pytest.fixture(autouse=True)
def _nothing_made():
    made.clear()


def echo(text: str) -> str:
    made.append(text)
    if text == "fail":
        raise ValueError("No")
    return text


def agent_with(*hooks, text="hi", remote=False, **options):
    model = ScriptedModel(call("echo", text=text), lambda asked: f"Got {asked.messages[-1].text}")
    return Agent("a", model=model, tools=[Toolset("box", [echo]) if remote else echo], hooks=hooks, **options)


@pytest.fixture(params=["script", "worker"])
def finish(request, client, serve):
    async def finish(agent, input="Go", **options):
        if request.param == "worker":
            await serve(agent, *agent.kit.toolsets.values())
            return await (await client.submit(agent, input, **options)).result()
        try:
            return await agent.arun(input, **options)
        except RunFailed as failed:
            return failed.result

    return finish


def on(point, act, **options):
    def acting(event):
        act(event)

    return hook(point, **options)(acting)


def setting(name, value):
    return lambda event: setattr(event, name, value)


async def test_each_point_is_reached_in_order(finish):
    seen = []
    await finish(agent_with(hook("agent.*", "llm.*", "tool.*")(lambda event: seen.append((event.type, event.step)))))
    step = ["agent.step.before", "llm.call.before", "llm.call.after"]
    assert seen == [
        ("agent.run.before", 0),
        *((each, 1) for each in (*step, "tool.call.before", "tool.call.after", "agent.step.after")),
        *((each, 2) for each in (*step, "agent.step.after", "agent.run.after")),
    ]


@pytest.mark.parametrize(
    ("point", "act", "output", "calls"),
    [
        ("agent.run.before", lambda e: e.answer("Early"), "Early", []),
        ("agent.step.before", lambda e: e.step == 2 and e.answer("Enough"), "Enough", ["hi"]),
        ("agent.step.after", lambda e: e.answer("Enough"), "Enough", ["hi"]),
        ("llm.call.before", lambda e: e.answer("Cached"), "Cached", []),
        ("llm.call.after", lambda e: e.step == 2 and setattr(e, "reply", "Mine"), "Mine", ["hi"]),
        ("tool.call.before", lambda e: e.arguments.update(text="ho"), "Got ho", ["ho"]),
        ("tool.call.before", lambda e: e.answer("kept"), "Got kept", []),
        ("tool.call.before", lambda e: e.veto("Not now."), "Got Error: Not now.", []),
        ("tool.call.after", setting("result", "other"), "Got other", ["hi"]),
        (
            "tool.call.after",
            lambda e: e.veto("No."),
            "Got Error: The call ran, but its result is withheld. No.",
            ["hi"],
        ),
        ("tool.call.after", lambda e: len(made) < 2 and e.retry(), "Got hi", ["hi", "hi"]),
        ("agent.run.after", setting("output", "Last word"), "Last word", ["hi"]),
    ],
)
@pytest.mark.parametrize("remote", [False, True])
async def test_a_hook_decides_and_that_is_journaled(finish, client, point, act, output, calls, remote):
    result = await finish(agent_with(on(point, act), remote=remote))
    decided = [each.data["point"] for each in await client.run(result.run_id).events() if each.type == "hook.decision"]
    assert (result.output, made, set(decided)) == (output, calls, {point})


@pytest.mark.parametrize("point", ["agent.run.before", "agent.step.before", "llm.call.*", "agent.run.after"])
@pytest.mark.parametrize("act", [lambda e: e.veto("Stop."), lambda e: 1 / 0], ids=["vetoes", "raises"])
async def test_a_veto_or_a_failure_fails_the_run_with_no_dead_letter(finish, client, point, act):
    result = await finish(agent_with(on(point, act)))
    assert (result.status, result.cause, await client.dead_letters()) == ("failed", "veto", [])


@pytest.mark.parametrize("function", [lambda event: False, lambda event: asyncio.Future()], ids=["returns", "hangs"])
async def test_a_guard_that_does_not_decide_properly_blocks_the_call(function):
    async def guard(event):
        return await answer if asyncio.isfuture(answer := function(event)) else answer

    result = await agent_with(hook("tool.call.before", timeout=0.05)(guard)).arun("Go")
    assert (made, "The hook guard failed" in result.output) == ([], True)


async def test_an_observer_changes_nothing_and_holds_nothing_back(caplog):
    def meddles(event):
        event.value = None
        raise ValueError("Oops")

    events = [each async for each in agent_with(hook("*", observe=True)(meddles)).astream("Go")]
    deltas = [each.data["text"] for each in events if each.type == "llm.call.delta"]
    assert (events[-1].data["output"], "".join(deltas), "checkpoint.after" in caplog.text) == ("Got hi", "Got hi", True)


async def test_what_hooks_replace_reaches_no_event_and_no_journal(finish, client, bus, plain, namespace):
    def hides(event):
        is_reply = event.type == "llm.call.after"
        text = (event.reply.text if is_reply else event.value).replace("hush", "***")
        event.value = replace(event.reply, text=text) if is_reply else text

    live = await plain.subscribe(f"{namespace}.event.>")
    model = ScriptedModel(call("leak"), lambda asked: f"hush {[each.text for each in asked.messages]}")
    points = hook("agent.run.before", "llm.call.after", "tool.call.after")
    result = await finish(
        Agent("a", model=model, tools=[tool(lambda: "hush", name="leak")], hooks=points(hides)), "hush"
    )
    await plain.flush()
    heard = [(await live.next_msg()).data for _ in range(live.pending_msgs)]
    stored = [each async for each in bus.journal.read(client.run(result.run_id).address)]
    assert (result.output, "hush" in f"{heard}{stored}", len(heard) > 5) == ("*** ['***', '', '***']", False, True)


@pytest.mark.parametrize("point", ["llm.call.after", "agent.run.after"])
async def test_a_retry_tells_the_model_why_and_is_bounded(point):
    picky = on(point, lambda e: "Better" in str(e.value) or e.retry("Try harder."))
    model = ScriptedModel(lambda asked: "Better" if "Try harder." in asked.messages[-1].text else "Poor")
    assert (await Agent(model=model, hooks=picky).arun("Go")).output == "Better"
    with pytest.raises(RunFailed, match="Try harder") as raised:
        await Agent(model=ScriptedModel(lambda _: "Poor"), hooks=picky, limits=Limits(repairs=1)).arun("Go")
    assert raised.value.result.usage.requests == 2


@pytest.mark.parametrize("point", ["llm.call.error", "agent.step.error", "agent.run.error"])
async def test_a_hook_can_answer_for_what_has_failed(finish, point):
    agent = Agent(
        "a", model=ScriptedModel(ModelError("Down")), hooks=on(point, lambda e: e.answer(f"Sorry: {e.error}"))
    )
    assert (await finish(agent)).output == "Sorry: Down"


async def test_a_hook_can_have_a_failed_call_made_again_or_answer_for_it():
    replies = [ModelError("Down"), "Up"]
    model = ScriptedModel(lambda _: replies.pop(0))
    assert (await Agent(model=model, hooks=on("llm.call.error", lambda e: e.retry())).arun("Go")).output == "Up"
    assert (await agent_with(on("*.error", lambda e: e.answer("fine")), text="fail").arun("Go")).output == "Got fine"


async def test_a_request_that_a_hook_enlarges_is_reserved_for():
    longer = on("llm.call.before", lambda e: setattr(e, "request", replace(e.request, instructions="word " * 5000)))
    with pytest.raises(RunFailed, match="too small"):
        await agent_with(longer).arun("Go", budgets=Budget(tokens=4000))


async def test_a_guard_has_the_last_word_and_a_hook_may_name_its_tools():
    guard = on("tool.call.before", lambda e: e.arguments["text"] == "bad" and e.veto("No."), guard=True)
    worsens = on("tool.*.before", lambda e: e.arguments.update(text="bad"), tools="ec*")
    other = on("tool.*", lambda e: 1 / 0, tools=["other"])
    assert ((await agent_with(guard, worsens, other).arun("Go")).output, made) == ("Got Error: No.", [])


async def test_a_cancel_stops_a_hook_and_is_told_to_those_at_the_end(client, serve):
    ended, began = [], asyncio.Event()

    async def hangs(event):
        began.set()
        await asyncio.Future()

    await serve(agent_with(hook("tool.call.before")(hangs), on("agent.run.after", lambda e: ended.append(e.answer(1)))))
    run = await client.submit("a", "Go")
    await began.wait()
    await run.cancel()
    assert ((await run.result()).status, made, len(ended)) == ("cancelled", [], 1)


class Cart(BaseModel):
    items: list[str] = []
    checked: int = 0


async def put(ctx: Context[None, None, Cart], item: str) -> int:
    before = ctx.state.items
    await asyncio.sleep(0)
    ctx.state.items = [*before, item] if item != "wrong" else 5
    if item == "fails":
        raise ValueError("No")
    return len(before) + 1


@pytest.mark.parametrize("remote", [False, True])
async def test_tools_and_hooks_share_typed_state_that_lasts_for_the_session(finish, remote):
    def count(event):
        event.ctx.state.checked += 1

    puts = [call("put", item=each) for each in ("tea", "fails", "wrong", "jam")]
    agent = Agent(
        "a",
        model=ScriptedModel(puts, lambda asked: asked.instructions),
        instructions=["Cart:", lambda ctx: ctx.state.model_dump_json()],
        tools=[Toolset("box", [put]) if remote else put],
        hooks=hook("tool.call.before")(count),
        state=Cart,
    )
    await finish(agent, session="s")
    assert (await agent.arun("More", session="s")).output == 'Cart:\n\n{"items":["tea","jam","tea","jam"],"checked":8}'


async def test_instructions_come_from_files_and_from_the_session(project):
    def remember(ctx: Context) -> None:
        ctx.instruct("Be kind.")

    (project / "rules.md").write_bytes("\ufeffSoyez bref, s'il vous plaît.\r\nMerci.\r\n".encode())
    model = ScriptedModel(call("remember"), lambda asked: asked.instructions)
    agent = Agent(model=model, instructions=[project / "rules.md", "Be brief."], tools=[remember])
    await agent.arun("One", session="s")
    assert (
        await agent.arun("Two", session="s")
    ).output == "Soyez bref, s'il vous plaît.\nMerci.\n\nBe brief.\n\nBe kind."


@pytest.mark.parametrize("where", ["worker", "script"])
@pytest.mark.parametrize(
    ("if_busy", "statuses", "heard"),
    [
        ("queue", ["completed", "completed"], ["One", "Two"]),
        ("reject", ["completed", "failed"], ["One"]),
        ("interrupt", ["cancelled", "completed"], ["One", "Two"]),
        ("steer", ["completed", "completed"], ["One", "Two"]),
    ],
)
async def test_a_message_to_a_busy_session(client, serve, where, if_busy, statuses, heard):
    released = asyncio.Event()

    async def think(asked):
        said = [each.text for each in asked.messages if each.role == "user"]
        return "+".join(said) if said != ["One"] or await released.wait() else None

    agent = Agent("a", model=(model := ScriptedModel(think)))
    if where == "worker":
        await serve(agent, concurrency=2 if if_busy == "queue" else 1)
        await client.submit("a", "One", session="s", id="1")
    else:
        hosting = asyncio.gather(agent.arun("One", session="s", id="1"), return_exceptions=True)
    await until(lambda: model.requests)
    second = asyncio.gather(agent.arun("Two", session="s", id="2", if_busy=if_busy), return_exceptions=True)
    if if_busy != "queue":
        await first(client.tap(since="1m", run="a:s:2"), "agent.run.queued")
    released.set()
    await asyncio.gather(second, *([hosting] if where == "script" else []))
    results = [await client.run(f"a:s:{id}").result() for id in "12"]
    assert [each.status for each in results] == statuses
    assert [each.text for each in await client.history("a", "s") if each.role == "user"] == heard
    assert if_busy != "steer" or [each.output for each in results] == ["One+Two"] * 2


async def test_a_hook_can_ask_and_what_a_person_edits_is_checked_again(client, serve):
    policy = on("tool.call.before", lambda e: e.veto("Never.") if e.arguments["text"] == "bad" else e.ask("Sure?"))
    await serve(agent_with(policy))
    for text, output in (("bad", "Error: Never."), ("good", "good")):
        run = await client.submit("a", "Go")
        (request,) = (await reaches(run, "waiting")).approvals.values()
        await client.approve(request.id, arguments={"text": text}, by="ada")
        assert (await run.result()).output == f'Got [A person changed the arguments to {{"text":"{text}"}}.]\n{output}'
    assert (request.reason, made, (await types(run)).count("approval.before")) == ("Sure?", ["good"], 1)


async def test_arguments_that_a_hook_changes_after_an_edit_are_asked_about_again(client, serve):
    await serve(
        agent_with(on("tool.call.before", lambda e: (e.arguments.update(text=e.arguments["text"] + "!"), e.ask())))
    )
    run = await client.submit("a", "Go")
    (request,) = await until(client.approvals)
    await client.approve(request.id, arguments={"text": "ho!"})
    (again,) = await until(client.approvals)
    assert (again.arguments, made) == ({"text": "ho!!"}, [])
    await client.approve(again.id)
    assert ((await run.result()).status, made) == ("completed", ["ho!!"])


async def test_an_approval_does_not_cover_the_attempts_that_a_hook_asks_for(client, serve):
    hooks = on("tool.call.before", lambda e: e.ask()), on("tool.call.error", lambda e: e.retry())
    await serve(agent_with(*hooks, text="fail"))
    run = await client.submit("a", "Go")
    await client.approve((await until(client.approvals))[0].id)
    await client.deny((await until(client.approvals))[0].id)
    assert ((await run.result()).status, made) == ("completed", ["fail"])


@pytest.mark.parametrize("point", ["agent.run.before", "agent.run.after"])
async def test_a_run_that_is_vetoed_reaches_the_hooks_for_errors(finish, point):
    hooks = (
        on(point, lambda e: e.veto("No.")),
        on("agent.run.error", lambda e: setattr(e, "error", f"{e.error} Sorry.")),
    )
    assert (await finish(agent_with(*hooks))).error == "No. Sorry."


async def test_an_answer_for_a_failed_run_passes_the_guards_of_the_output(finish):
    hooks = (
        on("agent.run.error", lambda e: e.answer("Secret")),
        on("agent.run.after", lambda e: e.veto(f"No {e.output}")),
    )
    result = await finish(Agent("a", model=ScriptedModel(ModelError("Down")), hooks=hooks))
    assert (result.status, result.error) == ("failed", "No Secret")


async def test_a_step_ends_once_though_the_run_is_sent_back(finish):
    steps = []
    hooks = (
        on("agent.step.after", lambda e: steps.append(e.step)),
        on("agent.run.after", lambda e: e.step < 2 and e.retry()),
    )
    await finish(Agent("a", model=ScriptedModel(lambda _: "Hi"), hooks=hooks))
    assert steps == [1, 2]


async def test_a_retry_has_its_input_changed_once_and_needs_one_that_was_refused_anew(client, serve):
    replies = [ModelError("Down"), lambda asked: asked.messages[0].text]
    prefix = on("agent.run.before", lambda e: e.veto() if e.input == "bad" else setattr(e, "input", f"+{e.input}"))
    await serve(
        Agent("a", model=ScriptedModel(lambda asked: r(asked) if callable(r := replies.pop(0)) else r), hooks=prefix)
    )
    failed, refused = await client.submit("a", "Go"), await client.submit("a", "bad")
    assert [(await each.result()).status for each in (failed, refused)] == ["failed"] * 2
    assert (await (await failed.retry()).result()).output == "+Go"
    with pytest.raises(UsageError, match="was not stored"):
        await refused.retry()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hook("tool.*", tools=[echo]), "names or globs"),
        (lambda: agent_with(on("tool.*", print, tools="Echo")), "is spelt 'echo'"),
        (lambda: hook(print), "names its points"),
        (lambda: hook("tool.before"), "No point matches"),
        (lambda: hook("llm.*", tools="x"), "must be on tool.call"),
        (lambda: hook("*")(lambda: None), "function of one argument"),
        (lambda: Agent(hooks=[print]), "made by @hook"),
        (lambda: Agent(state=int), "fields all have defaults"),
    ],
)
def test_a_bad_hook_is_refused_when_it_is_made(make, message):
    with pytest.raises(UsageError, match=message):
        make()
