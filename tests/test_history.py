"""What a model is shown of a long conversation. The model is scripted, and counts words as tokens."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from tests.support.provider import answers
from tests.support.waiting import first
from tests.support.wires import PROVIDERS, Said, check, model_of, replies, script
from trouper import Agent, Budget, Limits, ModelError, RunFailed, UsageError, Worker, hook, tool
from trouper.errors import ContextOverflow
from trouper.history import Cut, Full, Strategy, Summary, TokenBudget, Window, recall
from trouper.providers import tokens
from trouper.testing import ScriptedModel, call

TASK = "Read all the pages."
CUTTING = [Summary(), Window(500), TokenBudget(10**6)]


async def page(number: int, words: int = 20) -> str:
    return f"{'word ' * words}end{number}."


def reading(pages, words=20):
    return lambda asked: call("page", number=asked.replies, words=words) if asked.replies < pages else "Done."


class Secretive(ScriptedModel):
    """Its window is not known until it is overrun."""

    def __init__(self, *steps, window, **options):
        super().__init__(*steps, **options)
        self.window, self.refused = window, 0

    async def attempt(self, request, on_text=None):
        if tokens.in_request(request) > self.window:
            self.refused += 1
            raise ContextOverflow("Too long.", status=400)
        return await super().attempt(request, on_text)


def agent_with(model, tools=(), **options):
    return Agent("a", model=model, tools=[page, *tools], limits=Limits(steps=1000), **options)


def steps_of(model):
    return [each for each in model.requests if not each.summarises]


def summaries_of(model):
    return [each for each in model.requests if each.summarises]


def text_of(request):
    return "\n".join(each.text for each in request.messages)


async def test_a_window_holds_the_task_and_the_latest_messages():
    model = ScriptedModel(*(call("page", number=n, words=0) for n in range(6)), "Done.")
    assert (await agent_with(model, history=Window(5)).arun(TASK)).output == "Done."
    assert [each.text for each in model.requests[-1].messages] == [TASK, "", "end4.", "", "end5."]


async def test_a_token_budget_holds_and_most_prompts_extend_the_one_before():
    model = ScriptedModel(reading(60, words=200))
    await agent_with(model, history=TokenBudget(4000)).arun(TASK)
    prompts = [each.messages for each in model.requests]
    assert 3000 < max(len(text_of(each).split()) for each in model.requests) <= 4000
    assert 0 < sum(new[: len(old)] != old for old, new in zip(prompts, prompts[1:], strict=False)) <= 10  # noqa: RUF007


async def test_by_default_nothing_is_cut_until_a_thousand_messages_and_then_most_is():
    model = ScriptedModel(reading(510, words=0))
    await agent_with(model).arun(TASK)
    sizes = [len(each.messages) for each in steps_of(model)]
    assert (sizes[499], sizes[500], len(summaries_of(model))) == (999, 202, 1)


async def test_the_check_before_a_step_measures_each_message_once(monkeypatch):
    measured = []
    monkeypatch.setattr(tokens, "in_message", lambda message: measured.append(message) or 1)
    monkeypatch.setattr("trouper.testing.scripted._words_in", lambda request: 0)  # It reports no usage.
    await agent_with(ScriptedModel(reading(30), context_window=10**6)).arun(TASK)
    assert len(measured) == 61


async def test_summaries_come_before_an_overflow_are_counted_and_are_not_streamed(client, serve):
    model = ScriptedModel(reading(200), context_window=2000, summary=lambda _: f"Digest{len(summaries_of(model))}.")
    await serve(agent := agent_with(model, budgets=Budget(requests=1000)))
    run = await client.submit(agent, TASK)
    events = [each async for each in run.stream()]
    summaries = summaries_of(model)
    assert 1 < len(summaries) < 20
    assert (await run.result()).usage.requests == 201 + len(summaries)
    assert "llm.call.error" not in {each.type for each in events}
    assert "Digest" not in "".join(each.data["text"] for each in events if each.type == "llm.call.delta")
    assert all(f"Digest{number}." in text_of(each) for number, each in enumerate(summaries[1:], 1))
    assert all(TASK in text_of(each) for each in steps_of(model))
    assert f"Digest{len(summaries)}." in model.requests[-1].messages[0].text


async def test_a_budget_counts_a_summary():
    model = ScriptedModel(reading(4))
    with pytest.raises(RunFailed, match="budget"):
        await agent_with(model, history=Summary(messages=6), budgets=Budget(requests=5)).arun(TASK)
    assert (len(steps_of(model)), len(summaries_of(model))) == (4, 1)


@pytest.mark.parametrize("is_known", [True, False])
async def test_a_small_summariser_reads_all_that_it_replaces_in_parts(is_known):
    small = ScriptedModel(name="small", context_window=400) if is_known else Secretive(name="small", window=400)
    model = ScriptedModel(reading(20, words=100))
    await agent_with(model, history=Summary(model=small, prompt="Be terse.", messages=40)).arun(TASK)
    parts = [re.search(r"(?s)<record>\n(?:.*goes on:\n)?(.*)\n</record>", text_of(each))[1] for each in small.requests]
    found = re.findall(r"end(\d+)\.", "".join(parts) + text_of(model.requests[-1]))
    assert (found, "".join(parts).count("word")) == ([str(n) for n in range(20)], 1600 + 16)  # And each call's `words`.
    assert all("A scripted summary." in text_of(each) for each in [*small.requests][1:])
    assert ({each.instructions for each in small.requests}, summaries_of(model)) == ({"Be terse."}, [])


@pytest.mark.parametrize("failure", [ModelError("Down."), ""])
async def test_a_failed_summary_replaces_nothing_and_the_task_survives(failure):
    lines = [failure]
    model = ScriptedModel(reading(200), context_window=2000, summary=lambda _: lines.pop() if lines else "Digest.")
    assert (await agent_with(model).arun(TASK, session="s")).usage.requests >= 201
    assert (len(steps_of(model)), len(summaries_of(model))) == (201, 1)
    assert all(each.messages[0].text == TASK for each in steps_of(model))

    later = ScriptedModel("Hello")
    await agent_with(later).arun("Again", session="s")
    assert len(later.requests[0].messages) == 403


@pytest.mark.parametrize("history", CUTTING, ids=type)
@pytest.mark.parametrize(("pages", "words"), [(40, 100), (2, 9000)], ids=["many steps", "one large step"])
async def test_an_overflow_is_recovered_from(history, pages, words):
    model = Secretive(reading(pages, words), window=1500)
    assert (await agent_with(model, history=history).arun(TASK)).output == "Done."
    assert 0 < model.refused <= 5


async def test_the_full_history_is_never_cut():
    with pytest.raises(RunFailed, match=r"Too long.*never cut"):
        await agent_with(model := Secretive(reading(40, 100), window=1500), history=Full()).arun(TASK)
    assert model.refused == 1


@pytest.mark.parametrize("history", CUTTING, ids=type)
@pytest.mark.parametrize("words", [1700, 50_000])
@pytest.mark.parametrize("told", [1500, None])
async def test_a_task_that_can_never_fit_fails_soon_and_destroys_nothing(history, words, told):
    agent = agent_with(model := Secretive(reading(3, 150), window=1500, context_window=told), history=history)
    await agent.arun(TASK, session="s")
    before = model.requests[-1].messages
    with pytest.raises(RunFailed, match="cannot be shortened enough"):
        await agent.arun("word " * words, session="s")
    await agent.replace(model=(later := ScriptedModel("Hello", context_window=told))).arun("Hi", session="s")
    assert (model.refused <= 2, later.requests[0].messages[:-2]) == (True, before)


async def test_a_message_that_steers_the_task_stays(client, serve):
    @tool
    async def wait() -> str:
        await steered.wait()
        return "Go on."

    steered = asyncio.Event()
    model = ScriptedModel(lambda asked: reading(5)(asked) if steered.is_set() else call("wait"))
    await serve(agent := agent_with(model, [wait], history=Window(2)))
    run = await client.submit(agent, TASK, session="s")
    await first(run.stream(), "tool.call.before")
    await first((await client.submit(agent, "Skip the index.", session="s", if_busy="steer")).stream())
    steered.set()
    await run.result()
    assert [each.text for each in model.requests[-1].messages][:3] == [TASK, "Skip the index.", ""]


async def test_a_large_batch_is_capped_and_its_results_can_be_recalled():
    def read_the_hit(asked):
        number, offset = re.match(r"\[message=(\d+) offset=(\d+)", asked.messages[-1].text).groups()
        return call("recall", message=int(number), offset=int(offset))

    batch = [call("page", number=n, words=9990) for n in range(20)]
    model = ScriptedModel(
        batch, call("recall", query="END7. page"), read_the_hit, lambda asked: asked.messages[-1].text
    )
    assert (await agent_with(model, [recall]).arun(TASK)).output.endswith("word end7.")
    assert len(shown := text_of(model.requests[1])) < 202_000
    assert "end7." not in shown


async def test_recall_pages_through_matches_and_long_messages():
    asks = [{"query": "word"}, {"query": "word", "offset": 16}, {"message": 3}, {"message": 99}, {"query": "nowhere"}]
    pages = [call("page", number=n, words=1000) for n in range(18)]
    model = ScriptedModel(pages, [call("recall", **each) for each in asks], "Done.")
    await agent_with(model, [recall], history=Window(1)).arun(TASK)
    found, rest, long, missing, none = (each.text for each in model.requests[-1].messages[-5:])
    assert (found.count("[message="), rest.count("[message="), none) == (8, 3, "Nothing matches.")
    assert (long.endswith("offset=3000.]"), "numbered from 1" in missing) == (True, True)


async def test_approval_and_a_guard_on_output_leave_a_history_that_goes_on(client, serve):
    guard = hook("llm.call.after")(lambda event: event.veto("No.") if event.reply.text == "Secret" else None)
    model = ScriptedModel(
        lambda asked: "Hello" if asked.messages[-1].text == "Hi" else call("page", number=1), "Secret"
    )
    await serve(agent := Agent("a", model=model, tools=[tool(page, approval=True)], hooks=[guard]))
    run = await client.submit(agent, TASK, session="s")
    await client.approve((await first(run.stream(), "approval.before")).data["request_id"])
    assert (await run.result()).status == "failed"
    assert (await (await client.submit(agent, "Hi", session="s")).result()).output == "Hello"
    assert "Secret" not in text_of(model.requests[-1])


@pytest.mark.parametrize("protocol", PROVIDERS)
async def test_every_protocol_takes_a_summary_and_what_is_left_after_it(provider, protocol):
    model = model_of(protocol, provider, reasoning_effort="low")
    step = replies("", [("page", {"number": 1}), ("page", {"number": 2})], "Hm.", "signed")
    provider.script = [step, step, replies("Digest."), replies("Done.")]
    assert (await agent_with(model, history=Summary(messages=5)).arun(TASK)).output == "Done."
    for body in provider.bodies:
        check(protocol, body, model.name)
    assert [json.dumps(provider.bodies[-1]).count(each) for each in ("Digest.", TASK, "end1.")] == [1, 1, 1]


async def test_a_thought_that_a_cancel_cuts_short_is_not_sent_back(provider, client, serve):
    async def thinks(request):
        await (response := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(request)
        for event in script("anthropic", Said(thinking="Unfinished Unfinished"))[1][:3]:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await run.cancel()
        await run.result()
        return response

    provider.script = [thinks, replies("Hello")]
    run = await client.submit(agent := agent_with(model_of("anthropic", provider)), TASK, session="s")
    await serve(agent)
    assert (await run.result()).status == "cancelled"
    assert (await (await client.submit(agent, "Hi", session="s")).result()).output == "Hello"
    check("anthropic", provider.bodies[1], agent.model.name)
    assert "Unfinished" not in json.dumps(provider.bodies[1])


async def test_signed_empty_and_redacted_reasoning_returns_unchanged_from_another_worker(provider, client):
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "one"},
        {"type": "thinking", "thinking": "", "signature": "two"},
        {"type": "redacted_thinking", "data": "three"},
    ]
    use = {"type": "tool_use", "id": "x", "name": "page", "input": {"number": 1}}
    provider.script = [answers({"content": [*blocks, use], "stop_reason": "tool_use"}), replies("Done.")]
    model = model_of("anthropic", provider, reasoning_effort="low", stream=False)
    async with Worker(agent := Agent("a", model=model, tools=[tool(page, approval=True)])):
        run = await client.submit(agent, TASK)
        asked = await first(run.stream(), "approval.before")
    async with Worker(agent):
        await client.approve(asked.data["request_id"])
        assert (await run.result()).output == "Done."
    assert provider.bodies[1]["messages"][1]["content"][:3] == blocks


async def test_a_strategy_that_raises_fails_its_run_and_one_whose_summary_does_goes_on():
    class Broken(Strategy):
        def cut(self, history):
            return Cut(len(history.messages), summarise=True) if history.messages[0].text == TASK else 1 / 0

        def summary_request(self, record, words):
            raise KeyError

    agent = agent_with(ScriptedModel(reading(3)), history=Broken())
    assert (await agent.arun(TASK)).output == "Done."
    with pytest.raises(RunFailed, match="strategy raised ZeroDivisionError"):
        await agent.arun("Hi")


@pytest.mark.parametrize(
    "make", [lambda: Window(0), lambda: TokenBudget("9"), lambda: Summary(prompt=""), lambda: Summary(tokens=-1)]
)
def test_a_bad_setting_is_named(make):
    with pytest.raises(UsageError, match=r"\w+\(\w+=...\) must be"):
        make()
