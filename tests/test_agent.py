"""The agent loop. Each test runs in a script and on a worker, with tools beside the agent and in a toolset."""

import asyncio
import threading

import pytest
from pydantic import BaseModel

from tests.support.waiting import first, types
from trouper import Agent, Attachment, Context, Limits, ModelError, RunFailed, Toolset, remote, tool
from trouper.providers.messages import Reply, ToolCall
from trouper.testing import ScriptedModel, call


class Stage:
    def __init__(self, where, placed, client, serve):
        self.where, self.placed, self.client, self.serve = where, placed, client, serve
        self.pending = []

    async def agent(self, *steps, tools=(), model=None, deps=None, **options):
        async def lifespan():
            yield deps

        self.deps, self.model, box = deps, model or ScriptedModel(*steps), Toolset("box", tools)
        tools = {"beside": tools, "toolset": [box], "remote": [remote("box")]}[self.placed]
        self.made = Agent("clerk", model=self.model, tools=tools, **options)
        if self.where == "worker":
            await self.serve(self.made, lifespan=lifespan)
        if self.placed == "remote" or (self.where, self.placed) == ("worker", "toolset"):
            await self.serve(box, lifespan=lifespan)

    async def run(self, input="Go", **options):
        if self.where == "worker":
            return await (await self.client.submit("clerk", input, **options)).result()
        try:
            return await self.made.arun(input, deps=self.deps, **options)
        except RunFailed as failed:
            return failed.result

    async def start(self, input="Go", **options):
        """Gives the run once it has begun."""
        self.pending.append(asyncio.create_task(self.run(input, **options)))
        return self.client.run((await first(self.client.tap(since="1h"), "agent.run.before", input=input)).run_id)

    def told(self):
        """The tool results that the model last saw."""
        return [message.text for message in self.model.requests[-1].messages if message.role == "tool"]


@pytest.fixture(params=["script-beside", "script-toolset", "script-remote", "worker-beside", "worker-toolset"])
async def stage(request, client, serve):
    stage = Stage(*request.param.split("-"), client, serve)
    yield stage
    await asyncio.gather(*stage.pending)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def test_it_calls_tools_until_the_model_answers(stage):
    await stage.agent(call("add", a=1, b=2), call("add", a=3, b=4), "It is 7.", tools=[add], instructions="Be brief.")
    result = await stage.run("Add")
    assert (result.status, result.output, result.usage.requests) == ("completed", "It is 7.", 3)
    assert (result.usage.input_tokens, result.usage.output_tokens) == (12, 5)
    assert stage.told() == ["3", "7"]
    request = stage.model.requests[0]
    assert (request.instructions, request.tools[0].description) == ("Be brief.", "Add two numbers.")
    step = ["llm.call.before", "llm.call.after", "tool.call.before", "tool.call.after"]
    seen = [each for each in await types(stage.client.run(result.run_id)) if not each.startswith("tool.list")]
    assert seen == ["agent.run.before", *step, *step, *step[:2], "agent.run.after"]


async def test_parallel_calls_run_together_up_to_the_cap_and_answer_in_order(stage):
    together, active, most = asyncio.Barrier(3), set(), 0

    async def meet(n: int) -> int:
        nonlocal most
        active.add(n)
        most = max(most, len(active))
        await together.wait()
        active.remove(n)
        return n

    await stage.agent([call("meet", n=n) for n in range(9)], "Met.", tools=[meet], limits=Limits(parallel_tools=3))
    assert (await stage.run()).output == "Met."
    assert (most, stage.told()) == (3, [str(n) for n in range(9)])


async def test_the_model_hears_of_its_own_mistakes_and_of_failures(stage):
    def divide(a: int, b: int) -> float:
        return a / b

    broken = ToolCall(id="", name="divide", arguments='{"a": 1,')
    calls = [
        call("divide", a="x", b=1),
        call("multiply"),
        broken,
        call("divide", a=1, b=0),
        call("divide", a=1, b=1, c=1),
    ]
    await stage.agent(calls, "Sorry.", tools=[divide])
    assert (await stage.run()).output == "Sorry."
    invalid, unknown, unparsed, raised, extra = stage.told()
    assert "a: Input should be a valid integer" in invalid
    assert "no tool named 'multiply'. The tools are: divide" in unknown
    assert "must be a JSON object" in unparsed
    assert raised == "Error: ZeroDivisionError: division by zero"
    assert "c: Extra inputs" in extra


async def test_a_session_remembers_and_others_do_not(stage):
    await stage.agent(lambda request: " ".join(m.text for m in request.messages if m.role == "user"))
    await stage.run("one", session="ada")
    assert (await stage.run("two", session="ada")).output == "one two"
    assert (await stage.run("three", session="bo")).output == "three"
    assert (await stage.run("four", id="ada")).output == "four"


async def test_tools_and_instructions_see_the_origin_and_the_model_does_not(stage):
    class Shop(BaseModel):
        tenant: str

    seen = []

    def whoami(ctx: Context[Shop]) -> str:
        seen.append(ctx)
        return "ok"

    await stage.agent(
        call("whoami"),
        "Done.",
        tools=[whoami],
        context=Shop,
        deps="pool",
        instructions=lambda ctx: ctx.context.tenant[0],
    )
    result = await stage.run(session="s/1", user="ada-l", labels={"plan": "gold"}, context=Shop(tenant="acme"))
    (ctx,) = seen
    assert (ctx.run_id, ctx.session, ctx.user, ctx.labels) == (result.run_id, "s/1", "ada-l", {"plan": "gold"})
    assert (ctx.context, ctx.deps) == (Shop(tenant="acme"), "pool")
    request = stage.model.requests[-1]
    assert (request.instructions, request.tools[0].parameters["properties"]) == ("a", {})
    assert not any(secret in repr(request) for secret in ("ada-l", "gold", "acme"))


async def test_typed_input_and_attachments_reach_the_model(stage, project):
    class Order(BaseModel):
        number: int
        urgent: bool = False

    (project / "note.txt").write_text("hello")
    await stage.agent("Seen.", input=Order)
    picture = Attachment.from_bytes(b"\x89PNG", "image/png")
    await stage.run(Order(number=7), attachments=[picture, project / "note.txt"])
    await stage.run('{"number": "8"}')
    (one,), (two,) = (request.messages for request in stage.model.requests)
    assert (one.text, two.text) == ('{"number":7,"urgent":false}', '{"number":8,"urgent":false}')
    assert [(each.media_type, each.data) for each in one.attachments] == [
        ("image/png", "iVBORw=="),
        ("text/plain", "aGVsbG8="),
    ]


async def test_a_final_tool_ends_the_run_and_leaves_a_valid_history(stage):
    @tool(final=True)
    def answer(total: int) -> dict:
        return {"total": total}

    await stage.agent([call("answer", total=3), call("add", a=1, b=1)], tools=[answer, add])
    for _ in range(2):
        result = await stage.run(session="s")
        assert (result.status, result.output) == ("completed", {"total": 3})
    assert stage.told() == ['{"total":3}', "2"]


async def test_a_run_fails_at_its_step_limit_and_the_session_goes_on(stage):
    await stage.agent(
        lambda r: "Fine." if r.messages[-1].text == "Stop" else call("add", a=1, b=1),
        tools=[add],
        limits=Limits(steps=3),
    )
    result = await stage.run(session="s")
    assert (result.status, result.usage.requests) == ("failed", 3)
    assert "limit of 3 steps" in result.error
    assert (await stage.run("Stop", session="s")).output == "Fine."


async def test_a_run_fails_at_its_time_limit(stage):
    async def hang() -> None:
        await asyncio.Event().wait()

    await stage.agent(call("hang"), tools=[hang], limits=Limits(seconds=0.3))
    result = await stage.run()
    assert result.status == "failed"
    assert "time limit" in result.error


async def test_a_ten_megabyte_result_is_cut_for_the_model_and_kept_whole(stage):
    calls = []

    def dump() -> str:
        calls.append(1)
        return "x" * 10_000_000

    await stage.agent(call("dump"), "Big.", tools=[dump], limits=Limits(result_chars=10))
    result = await stage.run()
    assert stage.told() == ["xxxxxxxxxx\n[Cut: these are the first 10 of 10,000,000 characters.]"]
    kept = await first(stage.client.run(result.run_id).stream(), "tool.call.after")
    assert (kept.data["result"] == "x" * 10_000_000, calls) == (True, [1])


async def test_odd_results_never_wedge_a_run(stage):
    results = {"huge": 10**40, "nan": float("nan"), "surrogate": "a\udcffb", "object": object(), "bytes": b"\xff"}
    await stage.agent(
        [call("odd", kind=kind) for kind in results], "Fine.", tools=[tool(lambda kind: results[kind], name="odd")]
    )
    assert (await stage.run()).output == "Fine."
    huge, nan, surrogate, *unstorable = stage.told()
    assert (huge, nan, surrogate) == (str(10**40), "NaN", "a?b")
    assert all("odd ran, but its result cannot be stored as JSON" in each for each in unstorable)


async def test_cancel_stops_a_busy_tool_and_reports_the_request_and_the_stop_apart(stage):
    began, stopped = asyncio.Event(), asyncio.Event()

    async def hang() -> None:
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    script = lambda r: "Hello." if r.messages[-1].text == "Next" else [call("hang"), call("hang")]  # noqa: E731
    await stage.agent(script, tools=[hang], limits=Limits(parallel_tools=1))
    run = await stage.start(session="s")
    await began.wait()
    await run.cancel()
    assert (await run.result()).status == "cancelled"
    assert stopped.is_set()
    assert (await types(run))[-4:] == ["agent.run.stopping", "tool.call.error", "tool.call.error", "agent.run.after"]
    assert (await stage.run("Next", session="s")).output == "Hello."
    assert ["was cancelled" in stage.told()[0], "before this call began" in stage.told()[1]] == [True, True]


@pytest.mark.parametrize("kind", ["thread", "stubborn"])
async def test_a_tool_that_ignores_cancellation_holds_nothing_up(stage, kind):
    began, free = threading.Event(), threading.Event()

    def thread() -> None:
        began.set()
        free.wait()

    async def stubborn() -> None:
        began.set()
        while not free.is_set():
            try:
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                continue

    await stage.agent(lambda r: "Hello." if r.messages[-1].text == "Other" else call(kind), tools=[thread, stubborn])
    run = await stage.start()
    await asyncio.to_thread(began.wait)
    await run.cancel()
    assert (await run.result()).status == "cancelled"
    assert "unknown" in (await first(run.stream(), "tool.call.error")).data["error"]
    assert (await stage.run("Other")).output == "Hello."
    free.set()


async def test_text_cut_off_by_a_cancel_stays_in_the_session_marked_as_interrupted(stage):
    said = asyncio.Event()

    class Halting(ScriptedModel):
        async def attempt(self, request, on_text=None):
            if len(request.messages) > 1:
                return await super().attempt(request, on_text)
            for _ in range(20):
                on_text("word ")
            said.set()
            return await asyncio.Future()

    await stage.agent(model=Halting("Again."))
    run = await stage.start(session="s")
    await said.wait()
    await run.cancel()
    assert (await run.result()).status == "cancelled"
    _, partial = await stage.client.history("clerk", "s")
    assert (partial.text, partial.interrupted) == ("word " * 20, True)
    assert (await stage.run("More", session="s")).output == "Again."


async def test_a_transient_model_error_is_retried_and_a_lasting_one_fails_the_run(stage):
    lines = [ModelError("busy", transient=True, retry_after=0.01), "Here.", ModelError("bad key", status=401)]
    await stage.agent(model=ScriptedModel(lambda _: lines.pop(0), retries=2))
    assert (await stage.run()).output == "Here."
    result = await stage.run()
    assert (result.status, result.error, lines) == ("failed", "bad key", [])


async def test_an_empty_or_truncated_reply_is_reported_and_keeps_the_history_valid(stage):
    replies = [Reply(""), Reply("Half a", finish="length"), Reply("", finish="content_filter"), Reply("Whole.")]
    await stage.agent(lambda _: replies.pop(0))
    results = [await stage.run(session="s") for _ in range(4)]
    assert [(each.status, each.output, each.truncated) for each in results] == [
        ("completed", "", False),
        ("completed", "Half a", True),
        ("failed", None, False),
        ("completed", "Whole.", False),
    ]


async def test_the_same_id_gives_the_same_run(stage):
    await stage.agent("Once.")
    results = await asyncio.gather(*(stage.run(id="t-1", session="s") for _ in range(3)))
    assert [await stage.run(id="t-1", session="s")] * 3 == results
    assert len(stage.model.requests) == 1


async def test_thirty_runs_with_parallel_tools_share_one_session(stage):
    await stage.agent([call("add", a=1, b=n) for n in range(3)], "Done.", tools=[add])
    results = await asyncio.gather(*(stage.run(f"Turn {n}", session="s") for n in range(30)))
    assert {each.output for each in results} == {"Done."}
    history = await stage.client.history("clerk", "s")
    assert [each.role for each in history] == ["user", "assistant", "tool", "tool", "tool", "assistant"] * 30
    assert len(stage.model.requests) == 60


async def test_input_that_the_provider_refuses_does_not_spoil_the_session(stage):
    refused = ModelError("too long", status=400)
    await stage.agent(lambda request: refused if any(m.text == "Bad" for m in request.messages) else "Fine.")
    assert [(await stage.run(text, session="s")).status for text in ("Bad", "Good")] == ["failed", "completed"]


async def test_a_context_given_as_json_text_reaches_tools_typed(stage):
    class Shop(BaseModel):
        tenant: str

    def tenant(ctx: Context) -> str:
        return ctx.context["tenant"] if stage.placed == "remote" else ctx.context.tenant

    await stage.agent(call("tenant"), "Done.", tools=[tenant], context=Shop)
    await stage.run(context='{"tenant": "acme"}')
    assert stage.told() == ["acme"]
