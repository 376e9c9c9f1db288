"""`@tool` and the executor, without a broker."""

import asyncio
import contextvars
import dataclasses
import datetime
import enum
import functools
import threading
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from trouper import Agent, Context, Limits, Toolset, UsageError, remote, tool
from trouper.actors.runs.task import Origin
from trouper.actors.tools.executor import Call, execute
from trouper.testing import ScriptedModel
from trouper.values import MAX_PAYLOAD


async def run(made, user=None, context=None, **arguments):
    origin = Origin(user=user, context=context)
    return await execute(made, Call(id="k", tool=made.name, arguments=arguments, run_id="a:b", origin=origin), None)


def test_the_schema_comes_from_the_hints_and_the_docstring():
    @tool
    def search(query: str, ctx: Context, order: Literal["new", "old"] = "new", limit: Annotated[int, Field(le=9)] = 3):
        """Search the catalogue.

        Only what is in stock.

        Args:
            query: Words to look for.
        """
        return query

    assert search.spec.description == "Search the catalogue.\n\nOnly what is in stock."
    assert search.spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["query"],
        "properties": {
            "query": {"type": "string", "description": "Words to look for."},
            "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
            "limit": {"type": "integer", "maximum": 9, "default": 3},
        },
    }
    assert search("still a function", None) == "still a function"


async def test_arguments_arrive_as_their_types_and_results_leave_as_json():
    class Size(enum.Enum):
        S = "small"

    class Item(BaseModel):
        size: Size

    @dataclasses.dataclass
    class Receipt:
        day: datetime.date
        size: Size

    @tool
    def order(item: Item, /, day: datetime.date, json: int = Field(default=1, gt=0), _schema: str = "", **rest):
        assert (json, _schema, rest) == (1, "x", {"more": 1})
        return Receipt(day + datetime.timedelta(1), item.size)

    outcome = await run(order, item={"size": "small"}, day="2027-01-31", _schema="x", more=1)
    assert (outcome.error, outcome.result) == (None, {"day": "2027-02-01", "size": "small"})
    assert (
        "json: Input should be greater than 0"
        in (await run(order, item={"size": "small"}, day="2027-01-31", json=0)).error
    )


async def test_a_given_json_schema_is_sent_as_it_is_and_enforced():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    double = tool(lambda **given: 2 * given["n"], name="double", description="Twice.", schema=schema)
    assert (double.spec.parameters, (await run(double, n=2)).result) == (schema, 4)
    assert "$.n: 0 is less than the minimum of 1" in (await run(double, n=0)).error


async def test_methods_callable_objects_and_partials_are_tools():
    class Account:
        def __init__(self, balance):
            self.balance = balance

        @tool(idempotent=True)
        def plus(self, amount: int) -> int:
            return self.balance + amount

        def minus(self, amount: int) -> int:
            return self.balance - amount

        async def __call__(self, amount: int) -> int:
            """Multiply."""
            return self.balance * amount

    def scale(amount: int, secret: int) -> int:
        return amount * secret

    tools = Toolset("t", [Account(10).plus, Account(20).minus, Account(30), functools.partial(scale, secret=7)]).tools
    assert {name: (await run(each, amount=2)).result for name, each in tools.items()} == {
        "plus": 12,
        "minus": 18,
        "Account": 60,
        "scale": 14,
    }
    assert {tuple(each.spec.parameters["properties"]) for each in tools.values()} == {("amount",)}
    assert (tools["plus"].spec.on_crash, tools["Account"].spec.description) == ("retry", "Multiply.")


async def test_sync_tools_run_together_in_threads_and_keep_context_variables():
    together, who = threading.Barrier(50), contextvars.ContextVar("who")
    who.set("ada")
    meet = tool(lambda: (together.wait(60), who.get())[1], name="meet")
    assert {each.result for each in await asyncio.gather(*(run(meet) for _ in range(50)))} == {"ada"}


@pytest.mark.parametrize(("retries", "expected"), [(1, (None, "OSError: down")), (2, ("up", None))])
async def test_retries_are_bounded_and_share_one_key(retries, expected):
    keys = []

    @tool(retries=retries)
    def flaky(ctx: Context):
        keys.append(ctx.idempotency_key)
        if len(keys) < 3:
            raise OSError("down")
        return "up"

    outcome = await run(flaky)
    assert ((outcome.result, outcome.error), keys) == (expected, ["k"] * (retries + 1))


@pytest.mark.parametrize(("idempotent", "attempts"), [(False, 1), (True, 2)])
async def test_a_timeout_stops_a_tool_and_is_retried_only_if_that_is_safe(idempotent, attempts):
    stopped = []

    @tool(timeout=0.01, retries=1, idempotent=idempotent)
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(1)

    assert "timed out after 0.01 s and was stopped" in (await run(hang)).error
    assert len(stopped) == attempts


async def test_a_thread_that_times_out_is_reported_as_unknown():
    free = threading.Event()
    assert "whether it takes effect is unknown" in (await run(tool(lambda: free.wait(), name="w", timeout=0.01))).error
    free.set()


async def test_the_cache_is_per_user_and_context_skips_errors_and_expires():
    calls = []

    @tool(cache_ttl=60)
    def price(item: str):
        calls.append(item)
        return len(calls) / len(item)

    asked = [("ada", None, "x"), ("ada", None, "x"), ("bo", None, "x"), ("ada", "acme", "x"), ("ada", None, "y")]
    assert [(await run(price, user, context, item=item)).result for user, context, item in asked] == [1, 1, 2, 3, 4]
    await run(price, item=""), await run(price, item="")
    price.cache.expire(price.cache.timer() + 61)
    assert (await run(price, "ada", item="x")).result == 7


@pytest.mark.parametrize("raised", [SystemExit(3), StopIteration(), asyncio.CancelledError()])
@pytest.mark.parametrize("is_async", [False, True])
async def test_no_exception_escapes_a_tool(raised, is_async):
    def throw():
        raise raised

    async def throw_async():
        raise raised

    assert type(raised).__name__ in (await run(tool(throw_async if is_async else throw))).error


async def test_a_result_over_the_limit_is_refused_and_the_tool_is_not_run_again():
    calls = []
    outcome = await run(tool(lambda: calls.append(1) or "x" * (MAX_PAYLOAD + 1), name="dump", retries=2))
    assert ("over the limit of 64 MiB" in outcome.error, calls) == (True, [1])


def takes_a_socket(connection: threading.Thread): ...
def one(): ...


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Toolset("t", [lambda: 1]), "not a name that models accept"),
        (lambda: Toolset("t", [takes_a_socket]), "parameter that JSON cannot express"),
        (lambda: Toolset("t", [one, tool(lambda: 1, name="one")]), "two tools named 'one'"),
        (lambda: Toolset("t", ["one"]), "is not a tool"),
        (lambda: Toolset("t", [tool(one, schema={"type": "thing"})]), "schema of the tool 'one' is not valid"),
        (lambda: tool(one, on_crash="ignore"), "on_crash: Input should be 'report', 'retry' or 'ask'"),
        (lambda: tool(one, idempotant=True), "idempotant"),
        (lambda: remote("a.b"), "not a valid toolset name"),
        (lambda: Agent("a", model=ScriptedModel(), tools=[one, Toolset("t", [one])]), "two tools named 'one'"),
        (lambda: Agent("a", model=ScriptedModel(), tools=[remote("a")]), "toolset of the same name"),
        (lambda: Agent("my agent", model=ScriptedModel()), "not a valid agent name"),
        (lambda: Agent(model="gpt-4o"), "PROVIDER:MODEL"),
        (lambda: Agent(model=ScriptedModel(), tools=one), "takes a list of tools"),
        (lambda: Agent(model=ScriptedModel(), instructions=lambda: ""), "a function that takes a Context"),
        (lambda: Agent(model=ScriptedModel(), limits={"steps": 3}), "must be a Limits"),
        (lambda: Limits(steps=0), "above zero"),
        (lambda: Limits(result_chars=1e4), "whole number"),
        (lambda: Limits(seconds=float("inf")), "at most"),
    ],
)
def test_a_bad_definition_is_refused_when_it_is_made(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_replace_derives_a_variant():
    agent = Agent("a", model=ScriptedModel(), instructions="Hi", tools=[one])
    variant = agent.replace(name="b", limits=Limits(steps=2))
    assert (type(variant), variant.name, variant.limits.steps, variant.instructions) == (Agent, "b", 2, "Hi")
    assert (agent.name, list(variant.kit.functions)) == ("a", ["one"])


async def test_wrapping_a_tool_keeps_its_rules_and_what_a_partial_has_bound():
    @tool(approval=True, timeout=9)
    async def refund(account: str, **rest):
        return account

    @functools.wraps(refund)
    async def logged(*args, **kwargs):
        return await refund(*args, **kwargs)

    mine = tool(functools.partial(refund, account="mine"))
    for each in (tool(refund, name="other"), mine, tool(logged)):
        assert (each.spec.approval, each.rules.timeout, each.is_async) == (True, 9, True)
    assert ((await run(mine)).result, (await run(mine, account="theirs")).result) == ("mine", None)


async def test_a_cached_tool_that_knows_who_asks_is_not_shared_between_strangers():
    def cart(ctx: Context):
        return ctx.session

    cached = tool(cart, cache_ttl=60)
    calls = [Call(id="k", tool="cart", arguments={}, run_id=f"a:{who}:r", origin=Origin()) for who in ("ada", "bo")]
    assert [(await execute(cached, each, None)).result for each in calls] == ["ada", "bo"]


async def test_each_attempt_gets_its_arguments_afresh():
    seen = []

    @tool(retries=1)
    def consume(items: list[str]):
        seen.append(items.pop())
        raise OSError

    await run(consume, items=["a", "b"])
    assert seen == ["b", "b"]


async def test_hints_that_are_text_need_to_exist_only_for_the_arguments():
    def price(day: "datetime.date", ctx: "Context[Missing]") -> "Missing":  # noqa: F821
        return day.year

    def broken(day: "Missing"): ...  # noqa: F821

    assert (await run(tool(price), day="2027-01-01")).result == 2027
    with pytest.raises(UsageError, match=r"type of `day`.*top level of the module"):
        Toolset("t", [broken])
