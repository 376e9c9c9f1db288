"""Dead letters, next attempts, and parking through an outage."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from tests.support.waiting import first, logged, reaches, the_dead_letter, types, until
from trouper import (
    Actor,
    ActorContext,
    ActorError,
    Agent,
    Conflict,
    Context,
    Limits,
    ModelError,
    NotFound,
    RunFailed,
    UsageError,
    Worker,
    handler,
    tool,
)
from trouper.testing import ScriptedModel, call


class Shop:
    """Charges once, and then its provider refuses until it is mended."""

    def __init__(self, error=None, **options):
        self.charges, self.is_mended = [], False
        self.error = error or ModelError("The provider answered 401.", status=401)
        self.model = ScriptedModel(call("charge"), self.answer)
        self.agent = Agent("shop", model=self.model, tools=[self.charge], **options)

    async def charge(self) -> str:
        self.charges.append(1)
        return "charged"

    def answer(self, request):
        return " ".join(each.text for each in request.messages if each.text) if self.is_mended else self.error


@pytest.mark.parametrize("session", [None, "ada"])
@pytest.mark.parametrize("corrected", [None, "Pay by card"])
async def test_a_retry_is_a_linked_attempt_that_repeats_no_finished_call(client, serve, session, corrected):
    shop = Shop()
    await serve(shop.agent)
    run = await client.submit("shop", "Pay", session=session, user="ada", labels={"k": "v"}, priority="high")
    assert (await run.result()).status == "failed"
    letter = await the_dead_letter(client)
    assert (letter.run_id, letter.attempts, letter.cause) == (run.id, 1, "The provider answered 401.")
    assert (json.loads(letter.original)["input"], "in attempt" in letter.traceback) == ("Pay", True)
    assert await client.dead_letter(letter.id) == letter

    shop.is_mended = True
    attempt = await client.retry_dead_letter(letter.id, corrected)
    assert ((await attempt.result()).output, shop.charges) == (f"{corrected or 'Pay'} charged", [1])
    info = await client.run(attempt.id).info()
    assert (info.retry_of, info.user, info.labels, info.priority) == (run.id, "ada", {"k": "v"}, "high")
    assert ((await run.result()).status, await client.dead_letters()) == ("failed", [])
    assert (await run.retry(corrected)).id == attempt.id
    with pytest.raises(Conflict, match=f"Retry that attempt, {attempt.id}"):
        await run.retry("Something else")
    with pytest.raises(Conflict, match="is completed"):
        await attempt.retry()


async def test_a_retry_after_later_turns_moves_its_calls_to_the_end_of_the_history(client, serve):
    shop = Shop()
    await serve(shop.agent)
    failed = await client.submit("shop", "One", session="s")
    await failed.result()
    shop.is_mended = True
    await (await client.submit("shop", "Two", session="s")).result()
    assert (await (await failed.retry()).result()).status == "completed"
    assert [each.text for each in await client.history("shop", "s") if each.role == "user"] == ["Two", "One"]
    assert shop.charges == [1, 1]


async def test_an_attempt_that_is_refused_loses_nothing_of_the_one_before(client, serve):
    shop = Shop()
    await serve(shop.agent)
    run = await client.submit("shop", "Pay")
    await run.result()
    refused = await run.retry(" ")
    assert "is empty" in (await refused.result()).error
    shop.is_mended = True
    await until(lambda: has_letter_for(client, refused))
    assert ((await (await refused.retry("Pay")).result()).output, shop.charges) == ("Pay charged", [1])


async def has_letter_for(client, run):
    return run.id in [each.run_id for each in await client.dead_letters()]


async def test_a_cancelled_run_carries_on_with_the_call_that_it_had_not_begun(client, serve):
    paid = []
    pay = tool(lambda: paid.append(1), name="pay", approval=True)
    await serve(Agent("a", model=ScriptedModel(call("pay"), "Paid."), tools=[pay]))
    run = await client.submit("a", "Pay", session="s")
    await first(run.stream(), "approval.before")
    await run.cancel()
    await run.result()
    attempt = await run.retry()
    await client.approve((await first(attempt.stream(), "approval.before")).data["request_id"])
    assert ((await attempt.result()).output, paid) == ("Paid.", [1])
    assert [each.role for each in await client.history("a", "s")] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    "original",
    [
        b'{"input": "Hi"',
        b"\xff\xfe",
        b'{"inptu": "Hi"}',
        b'{"group": ["theirs", 0]}',
        b'{"parent": "echo:s:1"}',
        b'{"input": 7, "user": "ada"}',
    ],
)
async def test_bad_mail_keeps_its_bytes_and_is_retried_with_a_correction(client, plain, namespace, serve, original):
    await serve(Agent("echo", model=ScriptedModel(lambda request: request.messages[-1].text)))
    await plain.request(f"{namespace}.task.echo", original)
    letter = await the_dead_letter(client)
    assert (letter.original, letter.to.session) == (original, None)
    if b"user" not in original:
        with pytest.raises(UsageError, match="Give a corrected input"):
            await client.retry_dead_letter(letter.id)
    assert (await (await client.retry_dead_letter(letter.id, "Fixed")).result()).output == "Fixed"
    assert await client._bus.notes.count(">") == 0
    with pytest.raises(NotFound, match="no dead letter"):
        await client.drop_dead_letter(letter.id)


async def test_every_tenth_of_200_tasks_is_a_complete_dead_letter(client, serve):
    await serve(Agent("a", model=ScriptedModel(lambda r: "ok" if int(r.messages[0].text) % 10 else 1 / 0)))
    group = await client.map("a", map(str, range(200)))
    assert len([each async for each in group.results()]) == 200
    letters = await client.dead_letters()
    assert sorted(int(json.loads(each.original)["input"]) for each in letters) == list(range(0, 200, 10))
    assert all("1 / 0" in each.traceback and "ZeroDivisionError" in each.cause for each in letters)
    await client.drop_dead_letter(letters[0].id)
    assert await client.dead_letters(limit=3) == letters[1:4]


class Divide(BaseModel):
    by: int


async def test_a_handler_is_retried_in_order_and_its_dead_letter_keeps_the_idempotency_key(client, serve):
    seen = []

    class Divider(Actor):
        @handler(retries=1)
        def divide(self, message: Divide, context: ActorContext) -> float:
            seen.append((message.by, context.idempotency_key))
            return 6 / message.by

    await serve(Divider)
    await client.tell(Divider, "k", Divide(by=0))
    assert await client.ask(Divider, "k", Divide(by=2)) == 3
    letter = await the_dead_letter(client)
    assert ([by for by, _ in seen], letter.attempts, "6 / message.by" in letter.traceback) == ([0, 0, 2], 2, True)
    assert await client.retry_dead_letter(letter.id, Divide(by=3)) is None
    await until(lambda: len(seen) == 4)
    assert seen[3] == (3, seen[0][1])
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        await client.ask(Divider, "k", Divide(by=0))


OUTAGE = ModelError("The provider answered 503.", status=503, transient=True)


async def test_an_outage_parks_the_whole_queue_on_no_slot_and_fails_none(client, serve):
    shop = Shop(OUTAGE)
    await serve(shop.agent, concurrency=1)
    runs = [await client.submit("shop", "Pay") for _ in range(5)]
    for run in runs:
        assert (await reaches(run, "parked")).reason == "The provider answered 503."
    assert "Runs are parked. The provider answered 503." in await until(lambda: problems(client))
    waits = [event.data async for event in take_parks(runs[0], 2)]
    assert waits[0]["since"] == waits[1]["since"]
    shop.is_mended = True
    assert {(await run.result()).status for run in runs} == {"completed"}
    assert (len(shop.charges), await client.dead_letters()) == (5, [])


async def problems(client):
    return [problem for worker in await client.workers() for problem in worker.problems.values()]


async def take_parks(run, count):
    events = run.stream()
    async for event in events:
        if event.type == "agent.run.parked":
            yield event
            if not (count := count - 1):
                await events.aclose()


async def test_whoever_waits_for_a_parked_run_is_told_why(client, serve, caplog):
    await serve(Shop(ModelError("Slow down.", transient=True, retry_after=600)).agent)
    run = await client.submit("shop", "Pay")
    waiting = asyncio.create_task(run.result())
    await logged(caplog, "is parked, and will be tried again. Slow down.")
    parked = await first(run.stream(), "agent.run.parked")
    assert parked.data["until"] - parked.data["since"] >= 600
    await run.cancel()
    assert (await waiting).status == "cancelled"


async def test_an_outage_past_its_limit_becomes_a_dead_letter(client, serve):
    await serve(Shop(OUTAGE, limits=Limits(outage=0.2)).agent)
    run = await client.submit("shop", "Pay")
    assert (await run.result()).error == "The provider answered 503."
    assert "agent.run.parked" in await types(run)
    assert (await the_dead_letter(client)).attempts >= 2


async def test_a_script_hears_of_an_outage_at_once():
    with pytest.raises(RunFailed, match="503"):
        await Shop(OUTAGE).agent.arun("Pay")


async def test_new_code_parks_a_run_that_it_cannot_carry_on_until_code_comes_that_can(client):
    class Old(BaseModel):
        shop: str

    class New(BaseModel):
        region: str

    pay = tool(lambda: "paid", name="pay", approval=True)
    agent = Agent("a", model=ScriptedModel(call("pay"), "Done."), tools=[pay], context=Old)
    async with Worker(agent):
        run = await client.submit("a", "Go", context=Old(shop="x"))
        asked = await first(run.stream(), "approval.before")
    async with Worker(agent.replace(context=New)):
        await client.approve(asked.data["request_id"])
        assert "region: Field required" in (await reaches(run, "parked")).reason
    async with Worker(agent.replace(instructions="A new prompt.", tools=[])):
        await run.resume()
        assert (await run.result()).output == "Done."
    assert "no tool named 'pay'" in (await first(run.stream(), "tool.call.error")).data["error"]


async def test_an_actor_whose_state_does_not_fit_shows_as_parked_until_it_does(hasty, client):
    def kind(annotation, default):
        class Box(Actor):
            value: annotation = default

            @handler
            def put(self, message: Divide) -> None:
                pass

        return Box

    async def parked():
        return (await client.ps()).parked

    async with Worker(kind(str, "text")):
        await client.ask("box", "k", Divide(by=1))
    async with Worker(kind(int, 0)):
        await client.tell("box", "k", Divide(by=1))
        assert "does not fit Box" in (await until(parked))["box:k"]
    async with Worker(kind(str, "")):
        await client.ask("box", "k", Divide(by=1))
    assert await parked() == {}


async def test_an_idempotent_call_that_a_deadline_cut_short_is_made_again(client, serve):
    keys = []

    @tool(idempotent=True)
    async def fetch(ctx: Context) -> str:
        keys.append(ctx.idempotency_key)
        return "fetched" if ctx.deadline is None else await asyncio.Future()

    await serve(Agent("a", model=ScriptedModel(call("fetch"), lambda r: r.messages[-1].text), tools=[fetch]))
    run = await client.submit("a", "Go", deadline=1)
    await run.result()
    assert ((await (await run.retry()).result()).output, len(set(keys))) == ("fetched", 1)
