"""Budgets and rate limits, in scripts and across workers."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web

from tests.support.provider import answers, chunk, sse
from tests.support.waiting import first, reaches, types, until
from trouper import (
    Agent,
    Budget,
    Item,
    Limits,
    Model,
    NotFound,
    Price,
    RateLimit,
    RunFailed,
    RunWaiting,
    Supervisor,
    Usage,
    UsageError,
    Worker,
)
from trouper.providers.messages import Reply
from trouper.testing import ScriptedModel, call

DEAR = Price(input=0, output=1000)  # A tenth of a cent for each token.


def costing(output_tokens, finish="stop"):
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": output_tokens}}
    return sse(chunk(finish, content="Done"), usage, "[DONE]")


def noop() -> str:
    return "ok"


def fine(**options):
    return ScriptedModel(lambda _: "Fine", **options)


async def statuses(runs):
    return Counter([(await each.result()).status for each in runs])


@pytest.mark.parametrize("name", ["counted", "priced"])
@pytest.mark.parametrize("kills", [0, 1])
async def test_fifty_runs_on_three_workers_keep_to_the_budget(name, kills, hasty, provider, processes, client):
    """Each call costs ten cents, so both budgets allow twenty. A call that dies with its worker is paid for."""
    released = asyncio.Event()

    async def slowly(request):
        await released.wait()
        return await costing(100)(request) if request.transport else web.Response()

    provider.script = [slowly] * 100
    starting = (processes.worker("spender.py", "--concurrency", 4, OPENAI_BASE_URL=provider.url) for _ in range(3))
    workers = await asyncio.gather(*starting)
    runs = [await client.submit(name, f"Task {n}") for n in range(50)]
    await until(lambda: len(provider.requests) == 12)
    for worker in workers[:kills]:
        await worker.kill()
    released.set()
    assert await statuses(runs) == {"completed": 20 - 4 * kills, "failed": 30 + 4 * kills}
    assert len(provider.requests) == 20
    (budget,) = await client.budgets()
    assert (budget.id, budget.spent, set(budget.held.values())) == (f"agent:{name}", budget.cap, {0})


async def test_a_budget_holds_in_scripts_with_no_worker(client):
    agent = Agent("a", model=(model := fine()), budgets=[Budget(requests=3)])
    outcomes = await asyncio.gather(*(agent.arun("Hi") for _ in range(8)), return_exceptions=True)
    failures = [each for each in outcomes if isinstance(each, RunFailed)]
    assert (len(model.requests), len(failures), failures[0].result.cause) == (3, 5, "budget")
    assert "agent:a is spent: 3 requests of 3 requests used" in str(failures[0])
    assert await client.dead_letters() == []


async def test_a_run_with_no_budget_writes_nothing_for_one(client):
    await Agent("a", model=fine()).arun("Hi")
    assert [each.type.split(".")[0] async for each in client.tap(follow=False)] == ["agent", "llm", "llm", "agent"]


async def test_a_parked_run_goes_on_when_its_budget_is_raised(client, serve, processes):
    await serve(Agent("a", model=ScriptedModel(call("noop"), "Done"), tools=[noop]))
    run = await client.submit("a", "Go", id="r", budgets=Budget(requests=1, on_spent="park"))
    assert "trouper budgets raise run:a:r --requests" in (await reaches(run, "parked")).reason
    assert [each.problems for each in await client.workers()] == [{}]
    await run.resume()
    await until(lambda: counted(run, "agent.run.parked", 2))
    raised = await processes.trouper("budgets", "raise", "run:a:r", "--requests", 2, "--json")
    assert raised.lines[0]["cap"] == {"requests": 2}
    assert ((await run.result()).output, (await types(run)).count("tool.call.before")) == ("Done", 1)
    with pytest.raises(UsageError, match="caps requests, and not usd"):
        await client.raise_budget("run:a:r", usd=1)
    with pytest.raises(NotFound):
        await client.raise_budget("run:a:other", usd=1)


async def counted(run, type, count):
    return (await types(run)).count(type) == count


@pytest.mark.parametrize("how", ["by the client", "in the code"])
async def test_a_script_says_that_it_is_parked_and_goes_on_once_the_cap_is_higher(client, how):
    budget = Budget(requests=1, on_spent="park")
    agent = Agent("a", model=ScriptedModel(call("noop"), "Done"), tools=[noop], budgets=budget)
    for _ in range(2):
        with pytest.raises(RunWaiting, match=r"budgets raise agent:a.*id='r'"):
            await agent.arun("Go", id="r")
    if how == "in the code":
        agent = agent.replace(budgets=Budget(requests=2))
    else:
        await client.raise_budget("agent:a", requests=2)
    assert (await agent.arun("Go", id="r")).usage.requests == 2


async def test_a_parked_run_goes_on_in_the_next_period(client, serve):
    await serve(Agent("a", model=fine(), budgets=Budget(requests=2, every=0.3, on_spent="park")))
    assert await statuses([await client.submit("a", "Hi") for _ in range(5)]) == {"completed": 5}


async def test_a_run_that_is_cancelled_while_parked_or_waiting_leaves_the_line(client, serve):
    budgets = [Budget(requests=0, per="user", on_spent="park"), RateLimit(requests=1, every="1h")]
    await serve(Agent("a", model=fine()))
    await (await client.submit("a", "Hi", budgets=budgets[1].model_copy(update={"per": "agent"}))).result()
    for budget, status in zip(budgets, ("parked", "waiting"), strict=True):
        run = await client.submit("a", "Hi", user="ada", budgets=budget.placed("agent"))
        await reaches(run, status)
        await run.cancel()
        assert (await run.result()).status == "cancelled"

    async def all_gone():
        return [each.waiting + each.parked for each in await client.budgets()] == [0, 0]

    await until(all_gone)


async def test_each_user_has_one_budget_across_agents(client, serve):
    budget = Budget(requests=2, per="user", every="month")
    await serve(*(Agent(name, model=fine(), budgets=budget) for name in "ab"))
    for user in ("ada", "ada/1d:é *"):
        assert await statuses([await client.submit(name, "Hi", user=user) for name in "aba"]) == {
            "completed": 2,
            "failed": 1,
        }
    assert {each.id for each in await client.budgets()} == {"user/month:ada", "user/month:ada/1d:é *"}


async def test_a_batch_shares_its_budget_and_a_retry_finishes_it_once_raised(client, serve):
    await serve(Agent("a", model=fine()))
    inputs = ["One", "Two", "Three", Item("Four", budgets=Budget(requests=0))]
    group = await client.map("a", inputs, id="g", budgets=Budget(requests=2))
    assert Counter([result.status async for _, result in group.results()]) == {"completed": 2, "failed": 2}
    await client.raise_budget("batch:g", requests=10)
    await group.retry()
    assert {n: result.status async for n, result in group.results()}.items() >= {2: "completed", 3: "failed"}.items()


async def test_a_tree_of_runs_shares_one_budget_and_sums_its_cost(client, serve):
    models = [fine(price=DEAR) for _ in range(8)]
    children = [Agent(f"c{n}", model=model) for n, model in enumerate(models)]
    await serve(*children, Supervisor("lead", children, backoff=0))
    whole = await (await client.submit("lead", "Go")).result()
    assert (whole.usage.requests, whole.usage.cost) == (8, 0.008)
    cut = await (await client.submit("lead", "Go", budgets=Budget(requests=5))).result()
    assert (cut.status, "is spent" in cut.error) == ("failed", True)
    assert sum(len(each.requests) for each in models) <= 8 + 5


async def test_an_unknown_price_cannot_slip_past_a_money_budget():
    agent = Agent("a", model=(model := fine()))
    assert (await agent.arun("Hi", budgets=Budget(tokens=1000))).usage.cost is None
    with pytest.raises(RunFailed, match="price of scripted is unknown"):
        await agent.arun("Hi", budgets=Budget(usd=100))
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("response", "spent"),
    [
        (costing(10), 0.01),
        (answers({"error": "No"}, 400), 0),
        (sse(chunk(content="Ha")), 0.1),
        (sse(chunk("stop", content="No usage"), "[DONE]"), 0.1),
    ],
    ids=["answered", "refused", "broken off", "usage not told"],
)
async def test_a_call_is_charged_what_it_used_or_else_its_worst_case(provider, client, response, spent):
    provider.script = [response]
    model = Model("openai:m", base_url=provider.url, price=DEAR, max_tokens=100, retries=0)
    await asyncio.gather(Agent("a", model=model, budgets=Budget(usd=1, requests=9)).arun("Hi"), return_exceptions=True)
    assert (await client.budget("agent:a")).spent == {"usd": spent, "requests": 1}


async def test_a_reply_is_capped_to_what_is_left_and_is_never_passed_off_as_whole(provider, client):
    agent = Agent("a", model=Model("openai:m", base_url=provider.url, price=DEAR), budgets=Budget(usd=0.5))
    provider.script = [costing(100), costing(400, "length")]
    await agent.arun("Hi")
    with pytest.raises(RunFailed, match=r"\$0.50 of \$0.50 used") as raised:
        await agent.arun("Hi")
    assert [each["max_tokens"] for each in provider.bodies] == pytest.approx([500, 400], abs=1)
    assert raised.value.result.usage.cost == 0.4


async def test_a_long_reply_is_given_more_room_unless_the_cap_is_the_users(provider):
    agent = Agent("a", model=Model("openai:m", base_url=provider.url, price=DEAR), budgets=Budget(usd=100))
    provider.script = [costing(4096, "length"), costing(5000), costing(50, "length")]
    whole, cut = await agent.arun("Hi"), await agent.arun("Hi", model_options={"max_tokens": 50})
    assert [each["max_tokens"] for each in provider.bodies] == [4096, 8192, 50]
    assert (whole.truncated, whole.usage.output_tokens, cut.truncated) == (False, 9096, True)


async def test_instructions_that_are_made_late_are_reserved_for_too():
    agent = Agent("a", model=(model := fine()), instructions=lambda ctx: "" if ctx.user else "word " * 5000)
    with pytest.raises(RunFailed, match="is too small"):
        await agent.arun("Hi", budgets=Budget(tokens=4000))
    assert not model.requests
    assert (await agent.arun("Hi", budgets=Budget(tokens=40_000))).output == "Fine"
    assert (await agent.arun("Hi", user="brief", budgets=Budget(tokens=4000))).output == "Fine"


async def test_a_cap_in_the_extra_body_is_reserved_for(provider):
    model = Model("openai:m", base_url=provider.url, price=DEAR, extra_body={"max_completion_tokens": 20_000})
    with pytest.raises(RunFailed, match=r"may take \$20.00"):
        await Agent(model=model, budgets=Budget(usd=1)).arun("Hi")


async def test_a_models_budget_may_leave_out_the_provider_but_not_misspell_it():
    with pytest.raises(RunFailed, match="model:openai:m is spent"):
        await Agent(model=fine(name="openai:m"), budgets=Budget(requests=0, model="m")).arun("Hi")
    with pytest.raises(UsageError, match="Did you mean 'openai'"):
        await Agent(model=fine(name="openai:m"), budgets=Budget(requests=0, model="opnai:*")).arun("Hi")


async def test_one_users_wait_holds_neither_a_rate_nor_a_permit_from_others(client, serve):
    released = asyncio.Event()
    model = ScriptedModel(lambda asked: "Fine" if asked.messages[0].text == "Quick" else answer_when(released))
    budgets = [RateLimit(requests=2, every="1h"), Budget(requests=1, per="user", on_spent="park")]
    await serve(Agent("a", model=model, budgets=budgets, limits=Limits(concurrency=2)))
    await client.submit("a", "Slow", user="ada")
    await until(lambda: model.requests)
    for run in [await client.submit("a", "Slow", user="ada") for _ in range(3)]:
        await first(run.stream(), "reservation.queued", budget="user:ada")
    assert (await (await client.submit("a", "Quick", user="bob")).result()).output == "Fine"


async def answer_when(released):
    await released.wait()
    return "Fine"


async def test_new_code_with_a_money_budget_carries_on_a_run_that_waits(client, serve):
    agent = Agent("a", model=fine(price=Price(1, 1)), budgets=RateLimit(requests=1, every="1h"))
    async with Worker(agent):
        await (await client.submit("a", "One")).result()
        await reaches(run := await client.submit("a", "Two"), "waiting")
    await serve(agent.replace(budgets=[*agent.budgets, Budget(usd=100)]))
    await client.raise_budget("agent/rate-1h:a", requests=2)
    assert (await run.result()).output == "Fine"


async def test_children_of_a_batch_count_as_of_that_batch(client, serve):
    child = Agent("child", model=(model := fine()), budgets=Budget(requests=2, per="batch"))
    await serve(child, Supervisor("lead", [child], restarts=0))
    group = await client.map("lead", ["Go"] * 4, model_options={"temperature": 0})
    assert Counter([each.status async for _, each in group.results()]) == {"completed": 2, "failed": 2}
    assert ((await group.progress()).usage.requests, model.requests[0].options.temperature) == (2, 0)


async def test_a_models_spent_budget_falls_back_to_the_next_model():
    models = [ScriptedModel(name, name=name) for name in ("dear", "cheap")]
    agent = Agent("a", model=models, budgets=Budget(requests=1, model="d*"))
    assert [(await agent.arun("Hi")).output for _ in range(2)] == ["dear", "cheap"]


async def test_each_threshold_is_one_event(client, serve):
    used = Reply("Fine", usage=Usage(requests=1, output_tokens=100))
    model = ScriptedModel(used, price=DEAR)
    await serve(Agent("a", model=model, budgets=Budget(usd=0.5, alerts=[0.5, 0.8])))
    for _ in range(4):
        await (await client.submit("a", "Hi")).result()
    await first(client.tap("budget.alert", since="1h"), threshold=0.8)
    alerts = [each.data async for each in client.tap("budget.alert", follow=False)]
    assert [list(each.values()) for each in alerts] == [
        ["agent:a", "usd", 0.5, 0.3, 0.5],
        ["agent:a", "usd", 0.8, 0.4, 0.5],
    ]


@pytest.mark.parametrize("where", ["workers", "a script"])
async def test_a_rate_limit_spreads_calls_and_fails_none(client, serve, where):
    agent = Agent("a", model=fine(), budgets=RateLimit(requests=3, every=0.2))
    if where == "workers":
        await serve(agent), await serve(agent)
        assert await statuses([await client.submit("a", "Hi") for _ in range(10)]) == {"completed": 10}
    else:
        await asyncio.gather(*(agent.arun("Hi") for _ in range(10)))
    grants = [each.data["at"] async for each in client.tap("budget.granted", follow=False)]
    assert len(grants) == 10
    assert all(later - earlier >= 0.2 for earlier, later in zip(grants, grants[3:], strict=False))


async def test_a_run_that_waits_for_a_rate_limit_holds_no_slot(client, serve):
    limited = Agent("limited", model=fine(), budgets=RateLimit(requests=1, every="1h"), limits=Limits(seconds=600))
    await serve(limited, Agent("free", model=fine()), concurrency=1)
    await (await client.submit("limited", "One")).result()
    waiting = await client.submit("limited", "Two")
    assert (await reaches(waiting, "waiting")).budget == "agent/rate-1h:limited"
    assert (await (await client.submit("free", "Hi")).result()).status == "completed"
    await client.raise_budget("agent/rate-1h:limited", requests=2)
    assert (await waiting.result()).status == "completed"


async def test_a_prompt_that_no_window_could_hold_fails_at_once():
    with pytest.raises(RunFailed, match=r"rate limit .* of 100 tokens is below"):
        await Agent("a", model=fine(), budgets=RateLimit(tokens=100)).arun("word " * 500)


async def test_pruning_takes_the_budgets_of_runs_and_batches_and_leaves_the_rest(client, serve):
    await serve(Agent("a", model=fine(), budgets=Budget(requests=100)))
    await (await client.submit("a", "Hi", id="r", budgets=Budget(requests=5))).result()
    _ = [each async for each in (await client.map("a", ["Hi"], id="g", budgets=Budget(requests=5))).results()]
    kept = await client.submit("a", "Hi", id="kept", budgets=Budget(requests=0, on_spent="park"))
    await reaches(kept, "parked")

    async def pruned():
        await client.prune(0)
        found = await asyncio.gather(*map(client.budget, ("run:a:r", "batch:g")), return_exceptions=True)
        return all(isinstance(each, NotFound) for each in found)

    await until(pruned)
    assert ((await client.budget("agent:a")).spent, (await client.budget("run:a:kept")).parked) == ({"requests": 2}, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Budget, "give `usd`, `tokens` or `requests`"),
        (lambda: Budget(usd=-1), "usd"),
        (lambda: Budget(usd=float("nan")), "usd"),
        (lambda: Budget(dollars=1), "dollars"),
        (lambda: Budget(usd=1, every="fortnight"), "must be a span"),
        (lambda: Budget(usd=1, alerts=[80]), "alerts"),
        (lambda: Budget(usd=1, per="user", model="m"), "goes only with"),
        (lambda: RateLimit(requests=1, every="month"), "a rate needs `every`"),
        (lambda: Agent(model=fine(), budgets=5), "takes a list of Budget"),
    ],
)
def test_a_bad_budget_is_refused_when_it_is_made(make, message):
    with pytest.raises(UsageError, match=message):
        make()
