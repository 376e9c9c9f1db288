"""Routers, options of a run, prices and estimates."""

import asyncio

import pytest

from tests.support.provider import answers, chunk, says, sse
from tests.support.waiting import reaches, until
from trouper import Agent, LanguageModel, Model, Price, Router, RunFailed, Usage, UsageError, tool
from trouper.errors import AuthError, BadRequest, CircuitOpen, ContextOverflow, RateLimited, TransientError
from trouper.providers import breaker
from trouper.providers.messages import Reply
from trouper.testing import ScriptedModel, call


def failing(error, **options):
    return ScriptedModel(lambda _: error, name="failing", **options)


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 1000

        def monotonic(self):
            return self.now

    monkeypatch.setattr(breaker, "time", stopped := Clock())
    return stopped


@pytest.mark.parametrize("kind", [AuthError, BadRequest, ContextOverflow, RateLimited, TransientError])
async def test_the_next_model_answers_when_one_fails(kind):
    router = Router(failing(kind("No")), ScriptedModel("Yes"))
    assert ((await router.complete("Hi")).text, (await Agent(model=router).arun("Hi")).output) == ("Yes", "Yes")


async def test_each_model_that_is_asked_has_its_events_and_a_broken_stream_is_withdrawn(provider):
    provider.script = [sse(chunk(content="Wrong"))]
    agent = Agent(model=[Model("openai:m", base_url=provider.url), ScriptedModel("Right")])
    events = [(each.type[9:], each.data.get("model", each.data.get("text"))) async for each in agent.astream("Hi")]
    assert events[1:-1] == [
        ("before", "openai:m"),
        ("delta", "Wrong"),
        ("error", None),
        ("before", "scripted"),
        ("delta", "Right"),
        ("after", "Right"),
    ]


async def test_when_all_fail_each_is_named_and_an_outage_still_parks(client, serve):
    router = Router(failing(TransientError("Down.", retry_after=0), retries=1), failing(AuthError("Bad key.")))
    with pytest.raises(TransientError, match=r"\(1\) Down. \(2\) Bad key."):
        await router.complete("Hi")
    assert [len(each.requests) for each in router.members] == [2, 2]
    await serve(Agent("a", model=router))
    assert "Down." in (await reaches(await client.submit("a", "Hi"), "parked")).reason


async def test_a_breaker_opens_lets_one_call_through_and_closes(clock):
    healed, answer = False, asyncio.Event()

    async def flaky(_):
        return await answer.wait() and "First" if healed else TransientError("Down")

    first = ScriptedModel(flaky)
    router = Router(first, ScriptedModel("Second"), failures=2, cooldown="1m")
    assert ([(await router.complete("Hi")).text for _ in range(4)], len(first.requests)) == (["Second"] * 4, 2)
    clock.now, healed = clock.now + 60, True
    probe = asyncio.create_task(router.complete("Hi"))
    await until(lambda: len(first.requests) == 3)
    assert (await router.complete("Hi")).text == "Second"
    answer.set()
    assert [(await probe).text, (await router.complete("Hi")).text] == ["First", "First"]


async def test_a_model_that_said_to_wait_is_left_alone_and_bad_requests_open_nothing(clock):
    busy, picky = failing(RateLimited("Wait", retry_after=50)), failing(BadRequest("No"))
    router = Router(busy, picky, ScriptedModel("Yes"), failures=2)
    for clock.now in (1000, 1020, 1049, 1050):
        await router.complete("Hi")
    assert (len(busy.requests), len(picky.requests)) == (2, 4)


async def test_with_every_breaker_open_nothing_is_sent(clock):
    router = Router(model := failing(TransientError("Down", retry_after=0), retries=9), failures=3)
    with pytest.raises(CircuitOpen, match="Down"):
        await router.complete("Hi")
    with pytest.raises(RunFailed, match="left alone for 30 s"):
        await Agent(model=router).arun("Hi")
    assert len(model.requests) == 3


async def test_a_model_that_is_passed_over_still_counts_as_hope_and_a_bad_key_stays_one(clock):
    router = Router(failing(TransientError("Down")), failing(BadRequest("No")), failures=1)
    keyless = Router(failing(AuthError("Bad key")), failures=1)
    for _ in range(2):
        with pytest.raises(TransientError):
            await router.complete("Hi")
        with pytest.raises(AuthError):
            await keyless.complete("Hi")


async def test_identical_requests_are_merged_and_paid_for_once():
    model = ScriptedModel(call("look"), "Found", price=Price(1e6, 1e6))
    agent = Agent(model=Router(model, merge="1h"), tools=[tool(lambda: "It", name="look")])
    results = await asyncio.gather(*(agent.arun("Hi") for _ in range(5)))
    total = sum((each.usage for each in results), Usage())
    assert ({each.output for each in results}, len(model.requests), total.requests, total.cost) == ({"Found"}, 2, 2, 5)
    await agent.arun("Hi", model_options={"temperature": 1})
    await agent.replace(model=Router(model)).arun("Hi")
    assert len(model.requests) == 6


async def test_a_merged_request_outlives_the_caller_that_began_it_and_no_failure_is_kept():
    replies = [asyncio.Future(), BadRequest("No"), "Yes"]
    model = ScriptedModel(lambda _: replies.pop(0))
    router = Router(model, merge="1h")
    leader, follower = (asyncio.create_task(router.complete("Hi")) for _ in range(2))
    await until(lambda: model.requests)
    leader.cancel()
    with pytest.raises(BadRequest):
        await follower
    assert (await router.complete("Hi")).text == "Yes"


async def test_a_batch_keeps_its_order_its_bound_and_its_failures_apart():
    busy, peak = set(), []

    async def echo(request):
        busy.add(text := request.messages[0].text)
        peak.append(len(busy))
        for _ in range(10 - int(text)):
            await asyncio.sleep(0)
        busy.remove(text)
        return BadRequest("No") if text == "4" else text

    outcomes = await ScriptedModel(echo).complete_many(map(str, range(7)), concurrency=3, output=int)
    assert ([getattr(each, "output", "failed") for each in outcomes], max(peak)) == ([0, 1, 2, 3, "failed", 5, 6], 3)


async def test_a_model_is_one_method_and_gets_types_and_a_price():
    class Counter(LanguageModel):
        price = Price(input=1, output=2, cached=0.5)

        async def attempt(self, request, on_text=None):
            return Reply("[1]", usage=Usage(input_tokens=4_000_000, cached_tokens=2_000_000, output_tokens=1_000_000))

    result = await Agent(model=Counter(), output=list[int]).arun("Hi")
    assert (result.output, result.usage.requests, result.usage.cost) == ([1], 1, 5)


async def test_cost_comes_from_the_table_and_what_is_unknown_stays_so(provider):
    used = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
    provider.script = [*[sse(chunk("stop", content="Hi"), {"usage": used}, "[DONE]")] * 2, says("No usage")]
    names = ("gpt-4o-2024-08-06", "my-own", "gpt-4o-2024-08-06")
    usages = [(await Model(f"openai:{name}", base_url=provider.url).complete("Hi")).usage for name in names]
    assert [each.cost for each in usages] == [pytest.approx((600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6), None, None]
    assert [(Usage() + usages[0]).cost, (usages[0] + usages[1]).cost, Usage().cost] == [usages[0].cost, None, 0]


def test_an_estimate_needs_no_key_and_grows_with_the_prompt():
    short, long = (Model("openai:gpt-4o").estimate("The quick brown fox jumps. " * n) for n in (10, 1000))
    assert 60 <= short.input_tokens <= 90
    assert 6000 <= long.input_tokens <= 8000
    assert long.cost == pytest.approx(long.input_tokens * 2.5e-6)


async def test_a_run_chooses_its_model_and_options_and_its_session_goes_on(provider, client, serve, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    provider.script = [says("One"), says("Two")]
    model = Model("openai:own", temperature=1, max_tokens=9, headers={"X-A": "1"}, extra_body={"tags": {"a": 1}})
    await serve(Agent("a", model=model))
    options = {"temperature": 0, "headers": {"X-B": "2"}, "extra_body": {"tags": {"b": 2}}}
    await (await client.submit("a", "Hi", session="s", model_options=options)).result()
    await (await client.submit("a", "More", session="s", model="openai:other")).result()
    (own, other), headers = provider.bodies, provider.requests[0].headers
    assert (own["temperature"], own["max_tokens"], own["tags"]) == (0, 9, {"a": 1, "b": 2})
    assert (headers["x-a"], headers["x-b"], other["model"], len(other["messages"])) == ("1", "2", "other", 3)
    assert "nowhere" in (await (await client.submit("a", "Hi", model="nowhere:m")).result()).error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"model_options": {"headers": {"Authorization": "Bearer hush"}}},
            "give the header 'authorization' to the Model",
        ),
        ({"model_options": {"headers": {"X-A": "hush\r\nX-B: 1"}}}, "one line of ASCII"),
        ({"model_options": {"temprature": 0}}, "no option 'temprature'"),
        ({"model": ScriptedModel()}, r"agent.replace\(model"),
    ],
)
async def test_what_a_run_cannot_carry_is_refused(client, options, message):
    with pytest.raises(UsageError, match=message) as raised:
        await client.submit("a", "Hi", **options)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(("final", "choices"), [(False, ["required", "auto"]), (True, ["required", "required"])])
async def test_a_forced_call_is_not_forced_for_ever(final, choices):
    model = ScriptedModel(call("look"), "Done")
    tools = [tool(lambda: "It", name="look"), tool(lambda: "It", name="end", final=final)]
    await Agent(model=model, tools=tools).arun("Hi", model_options={"tool_choice": "required"})
    assert [each.options.tool_choice for each in model.requests] == choices


async def test_a_schema_that_the_provider_refuses_is_asked_for_in_words(provider):
    provider.script = [answers({"error": "response_format is not supported by this model"}, 400), says("[1]")]
    assert (await Model("openai:m", base_url=provider.url).complete("Hi", output=list[int])).output == [1]
    assert ("response_format" in provider.bodies[1], "schema" in str(provider.bodies[1]["messages"])) == (False, True)
