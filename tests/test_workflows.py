"""Workflows. Unless a test says otherwise no worker remembers one, so that each wait ends in a replay."""

import asyncio
import gc
from contextlib import suppress
from datetime import date
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from tests.support.waiting import first, reaches, the_dead_letter, until
from trouper import (
    Agent,
    Context,
    ModelError,
    RunFailed,
    StepFailed,
    Supervisor,
    UsageError,
    Worker,
    tool,
    workflow,
)
from trouper.actors.kernel.host import Host
from trouper.testing import ScriptedModel, call

made = []
shelve = Host.shelve
upper = Agent("upper", model=ScriptedModel(lambda asked: asked.messages[0].text.upper()))


@pytest.fixture(autouse=True)
def _nothing_made_or_remembered(monkeypatch):
    made.clear()
    monkeypatch.setattr(Host, "shelve", lambda *_: None)


@pytest.fixture
def start(client, serve):
    async def start(function, *others, input="Go", concurrency=None, **options):
        await serve(workflow(name="w", **options)(function), *others, concurrency=concurrency)
        return await client.submit("w", input, id="given")

    return start


def note(text: object) -> object:
    made.append(text)
    return text


def flaky(text: str) -> str:
    made.append(text)
    if made.count(text) == 1:
        raise ValueError("Not yet")
    return text


class Order(BaseModel):
    due: date
    tags: set[str] = set()
    id: UUID = Field(default_factory=uuid4)


async def test_values_have_their_types_and_are_the_same_on_each_replay(client, serve):
    def later(order: Order, days: int = 1) -> Order:
        made.append(order)
        return order.model_copy(update={"due": order.due.replace(day=order.due.day + days)})

    seen = []

    @workflow
    async def postpone(ctx, order: Order) -> Order:
        order = await ctx.step(later, order, days=2)
        seen.append((await ctx.now(), await ctx.random(), await ctx.uuid(), await ctx.step(lambda: 7), ctx.user))
        await ctx.sleep(0.05)
        return order

    await serve(postpone)
    run = await client.submit(postpone, '{"due": "2027-03-01", "tags": ["a", "b"]}', user="ada")
    assert (await run.result()).output == Order(due=date(2027, 3, 3), tags={"a", "b"}, id=made[0].id)
    assert (len(made), len(seen) > 1, len(set(seen)), seen[0][3:]) == (1, True, 1, (7, "ada"))
    assert "does not fit its type" in (await (await client.submit(postpone, "soon")).result()).error


async def test_a_plain_function_is_given_copies_of_its_arguments_as_they_are(start):
    async def flow(ctx):
        items = [1]
        await ctx.step(lambda each: each.append(2), items)
        doubled = await ctx.step(lambda price: price * 2, Decimal("1.10"))
        return items, doubled, await ctx.step(max, 1, 3), await ctx.step(len, b"\xff\xfe")

    assert (await (await start(flow)).result()).output == [[1], "2.20", 3, 2]


async def test_branches_that_share_a_list_are_replayed_in_the_order_in_which_they_ran(start):
    async def flow(ctx):
        heard = []

        async def listen(name):
            heard.append(await ctx.signal(name))
            await ctx.step(note, [*heard])

        await ctx.gather(*map(listen, "abc"))
        return heard

    run = await start(flow)
    for count, name in enumerate("cab", 1):
        await run.signal(name, name)
        await until(lambda: len(made) == count)  # noqa: B023
    assert ((await run.result()).output, made) == ([*"cab"], [["c"], [*"ca"], [*"cab"]])


async def test_a_gather_lets_every_branch_end_before_it_raises(start):
    async def flow(ctx):
        async def slow():
            await ctx.sleep(0.05)
            return await ctx.step(note, "slow")

        error, done = await ctx.gather(ctx.step(flaky, "a"), ctx.gather(), return_exceptions=True)
        assert (type(error), error.in_doubt, done) == (StepFailed, False, [])
        await ctx.gather(ctx.step(flaky, "b"), slow())

    result = await (await start(flow)).result()
    assert (result.error, made) == ("The step 2.0/flaky#1 failed. ValueError: Not yet", ["a", "b", "slow"])


async def test_a_thousand_children_finish_on_one_slot(start, monkeypatch):
    monkeypatch.setattr(Host, "shelve", shelve)

    async def flow(ctx):
        return await ctx.gather(*(ctx.run(upper, f"n{n}") for n in range(1000)))

    result = await (await start(flow, upper, concurrency=1)).result()
    assert (result.output, result.usage.output_tokens >= 1000) == ([f"N{n}" for n in range(1000)], True)


async def test_only_so_many_steps_are_in_flight(start):
    flying = []

    async def fly(n: int) -> int:
        flying.append(n)
        count = len(flying)
        await asyncio.sleep(0)
        flying.remove(n)
        return count

    async def flow(ctx):
        return max(await ctx.gather(*(ctx.step(fly, n) for n in range(10))))

    assert (await (await start(flow, parallel=3)).result()).output == 3


async def test_signals_wait_in_order_count_once_and_may_time_out(client, serve, processes):
    @workflow
    async def w(ctx):
        values = [await ctx.signal("n", int) for _ in range(3)]
        with pytest.raises(TimeoutError):
            await ctx.signal("n", timeout=0.01)
        return values

    run = await client.submit(w, None)
    for value, id in ((1, "a"), (9, "a"), (2, None)):
        await run.signal("n", value, id=id)
    await serve(w)
    assert [*(await until(lambda: waits_for(run, "n#3")))] == ["n#3"]
    assert (await processes.trouper("runs", "signal", run.id, "n", "3", "--json-value")).code == 0
    assert (await run.result()).output == [1, 2, 3]
    await run.signal("n", 4)
    assert "had ended" in (await the_dead_letter(client)).cause


async def waits_for(run, id):
    return waits if id in (waits := (await run.info()).waits) else None


async def test_people_decide_on_approvals_and_on_steps_that_need_one(start, client):
    async def flow(ctx):
        decisions = [await ctx.approval("Ship it?", order=17), await ctx.approval("Late", timeout=0.01)]
        return [(bool(each), each.by) for each in decisions], await ctx.step(tool(note, approval=True), "a")

    run = await start(flow)
    (request,) = await until(client.approvals)
    await client.approve(request.id, by="ada")
    await first(run.stream(), "approval.error")
    await client.approve((await until(client.approvals))[0].id, arguments={"text": "b"})
    assert (request.tool, request.arguments) == ("Ship it?", {"order": 17})
    assert ((await run.result()).output, made) == ([[[True, "ada"], [False, None]], "b"], ["b"])


@pytest.mark.parametrize(
    ("on_crash", "output", "calls"), [("report", True, 1), ("retry", "Done", 2), ("ask", "Done", 2)]
)
async def test_a_step_whose_worker_is_lost(hasty, client, serve, on_crash, output, calls):
    @tool(on_crash=on_crash)
    async def pay(ctx: Context) -> str:
        made.append(ctx.idempotency_key)
        return "Done" if len(made) > 1 else await asyncio.Event().wait()

    @workflow
    async def w(ctx):
        try:
            return await ctx.step(pay)
        except StepFailed as failed:
            return failed.in_doubt

    async with Worker(w, drain_timeout=0):
        run = await client.submit(w, None)
        await until(lambda: made)
    await serve(w)
    if on_crash == "ask":
        (request,) = await until(client.approvals)
        assert request.in_doubt
        await client.approve(request.id)
    assert ((await run.result()).output, len(made), len(set(made))) == (output, calls, 1)


async def test_a_cancel_reaches_every_descendant_and_a_retry_has_them_carry_on(start, client):
    gate = asyncio.Event()

    @tool(idempotent=True)
    async def hold() -> str:
        made.append("hold")
        await gate.wait()
        return "held"

    leaf = Agent("leaf", model=ScriptedModel(call("note", text="once"), call("hold"), "Done"), tools=[note, hold])

    async def flow(ctx):
        try:
            return await ctx.gather(ctx.run("middle", "Go"), ctx.step(hold), ctx.signal("go"))
        finally:
            await ctx.step(note, "finally")

    run = await start(flow, Supervisor("middle", [leaf]), leaf)
    await until(lambda: made.count("hold") == 2)
    await run.signal("go", "kept")
    await run.cancel()
    assert (await run.result()).status == "cancelled"
    assert [each.status for each in await client.runs()] == ["cancelled"] * 3
    gc.collect()  # The forgotten function is closed.
    gate.set()
    assert (await (await run.retry()).result()).output == [{"leaf": "Done"}, "held", "kept"]
    assert (made.count("once"), made.count("finally")) == (1, 1)


async def test_a_retry_takes_again_only_what_failed_last(start, client):
    replies = [ModelError("Down"), "Up"]

    async def flow(ctx):
        try:
            await ctx.step(flaky, "a")
        except StepFailed:
            await ctx.step(flaky, "a")
        return await ctx.gather(ctx.step(note, "b"), ctx.step(flaky, "c"), ctx.run("shaky", "Go"))

    run = await start(flow, Agent("shaky", model=ScriptedModel(lambda _: replies.pop(0))))
    assert (await run.result()).status == "failed"
    attempt = await client.retry_dead_letter((await the_dead_letter(client)).id)
    assert ((await attempt.result()).output, sorted(made)) == (["b", "c", "Up"], [*"aabcc"])


async def test_a_retry_waits_anew_for_a_signal_that_did_not_fit(start):
    async def flow(ctx):
        order = await ctx.step(note, await ctx.signal("order", Order))
        await ctx.sleep(0.05)
        return order["due"]

    await (run := await start(flow)).signal("order", "soon")
    assert "does not fit its type" in (await run.result()).error
    await (attempt := await run.retry()).signal("order", {"due": "2027-03-01"})
    assert (await attempt.result()).output == "2027-03-01"


async def test_a_retried_child_keeps_the_defaults_that_were_made_for_it(start):
    @workflow
    async def child(ctx, order: Order):
        await ctx.step(note, order.id)
        await ctx.step(flaky, "a")

    async def flow(ctx):
        await ctx.run(child, {"due": "2027-03-01"})

    await (run := await start(flow, child)).result()
    assert ((await (await run.retry()).result()).status, made[1:]) == ("completed", ["a", "a"])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
async def test_a_function_that_swallows_its_closing_does_not_hang_the_worker(start):
    async def flow(ctx):
        while True:
            with suppress(BaseException):
                return await ctx.signal("go")

    await reaches(run := await start(flow), "waiting")
    await run.signal("go", "Gone")
    assert (await run.result()).output == "Gone"
    gc.collect()


async def test_a_retry_does_not_repeat_a_step_that_timed_out(start):
    @tool(timeout=0.01)
    async def pay() -> None:
        made.append("pay")
        await asyncio.Event().wait()

    async def flow(ctx):
        await ctx.step(pay)

    await (run := await start(flow)).result()
    assert ("timed out" in (await (await run.retry()).result()).error, made) == (True, ["pay"])


async def old(ctx):
    await ctx.step(note, "a")
    return await ctx.signal("go")


async def longer(ctx):
    await ctx.step(note, "a")
    return await ctx.step(note, await ctx.signal("go"))


async def reordered(ctx):
    await ctx.signal("go")
    await ctx.step(note, "a")


async def other_arguments(ctx):
    await ctx.step(note, "b")


async def broken(ctx):
    await ctx.step(note, "a")
    raise KeyError("typo")


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (reordered, "step note#1, where this code asks for go#1"),
        (other_arguments, "step note#1 with other arguments"),
        (broken, "step go#1, where this code raises KeyError"),
    ],
)
async def test_code_that_differs_parks_the_run_until_code_that_fits_comes(client, serve, new, reason):
    async with Worker(workflow(name="w")(old)):
        run = await client.submit("w", None)
        await until(lambda: waits_for(run, "go#1"))
    async with Worker(workflow(name="w")(new)):
        await run.signal("go", "z")
        assert reason in (await reaches(run, "parked")).reason
    await serve(workflow(name="w")(longer))
    await run.resume()
    assert ((await run.result()).output, made) == ("z", ["a", "z"])


async def awaits_asyncio(ctx):
    while True:
        try:  # noqa: SIM105
            await asyncio.sleep(1)
        except Exception:  # noqa: BLE001
            pass


async def times_out(ctx):
    async with asyncio.timeout(0.01):
        await ctx.sleep(1)


async def undecodable(ctx):
    raise ValueError("bad\udcff")


async def forgets(ctx):
    ctx.sleep(1).close()


async def confuses(ctx):
    await ctx.step(upper, "Go")


async def leaks(ctx):
    def log_in() -> SecretStr:
        return SecretStr("key")

    await ctx.step(log_in)


async def endless(ctx):
    while True:
        await ctx.random()


async def recurs(ctx):
    try:
        await ctx.run("w", None)
    except RunFailed as failed:
        raise UsageError(failed.result.error) from None


async def mistyped(ctx) -> int:
    return "many"


async def unstorable(ctx):
    await ctx.step(note, object())


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (awaits_asyncio, "may await only its `ctx`"),
        (times_out, "inside a task"),
        (undecodable, "ValueError: bad"),
        (forgets, "ctx.sleep was never awaited"),
        (confuses, "started by `ctx.run`"),
        (leaks, "holds a secret"),
        (endless, "limit of 20 steps"),
        (recurs, "more than 50 deep"),
        (mistyped, "does not fit the output type"),
        (unstorable, "cannot be stored as JSON"),
    ],
)
async def test_a_mistake_fails_the_run_and_is_named(start, function, error):
    assert error in (await (await start(function, steps=20)).result()).error


def test_only_an_async_function_is_a_workflow():
    with pytest.raises(UsageError, match="async def"):
        workflow(lambda ctx: None)
