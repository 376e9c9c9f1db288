"""Plan mode, in a script and on a worker."""

import runpy

import pytest

from tests.support.effects import effects, release
from tests.support.waiting import until
from tests.test_hooks import finish  # noqa: F401
from trouper import Agent, Limits, ModelError, RunWaiting, Toolset, UsageError, hook, remote, tool
from trouper.actors.plugins.plans import PlanMode
from trouper.actors.plugins.todo import Plan, Step
from trouper.testing import ScriptedModel, call


@tool(read_only=True)
def look() -> str:
    return "Seen"


def write(text: str) -> None:
    with open("effects", "a") as file:  # noqa: PTH123
        print(text, file=file)


def propose(*titles):
    return call("propose_plan", steps=[{"title": each, "minutes": 2} for each in titles])


def planner(*steps, approval=False, tools=(look, write), **options):
    return Agent("a", model=ScriptedModel(*steps), tools=tools, plugins=[PlanMode(approval=approval)], **options)


def offered(agent):
    return [sorted(each.name for each in request.tools) for request in agent.model.requests]


async def question(client):
    (request,) = await until(client.approvals)
    return request


async def test_tools_only_read_until_there_is_a_plan_whose_progress_is_told(finish, client):  # noqa: F811
    agent = planner(
        [call("write", text="early"), propose("Dig", "Plant", "Water"), call("write", text="eager")],
        [call("write", text="dug"), call("update_plan", done=[1], started=[2])],
        call("update_plan", done=[4]),
        [call("update_plan", done=[2]), call("update_plan", skipped=[3])],
        "Done",
    )
    result = await finish(agent, session="s")
    events, asked = await client.run(result.run_id).events(), agent.model.requests
    progress = [each.data for each in events if each.type == "tool.call.progress"]
    assert (result.output, effects()) == ("Done", ["dug"])
    assert offered(agent)[:2] == [["look", "propose_plan"], ["look", "propose_plan", "update_plan", "write"]]
    assert asked[2].instructions.endswith("1. [done] Dig\n2. [started] Plant\n3. [todo] Water")
    assert asked[3].messages[-1].text == "Error: There is no step 4. The steps are numbered from 1 to 3."
    assert progress[0]["message"] == "0 of 3 steps done. About 6 min left. Next: Dig"
    assert [(each["done"], each["total"]) for each in progress[:2]] == [(0, 3), (1, 3)]
    assert [each.status for each in Plan.of(events).steps] == ["done", "done", "skipped"]

    await (later := planner("No change is needed.")).arun("More", session="s")
    assert (offered(later), "Dig" in later.model.requests[0].instructions) == ([["look", "propose_plan"]], False)


async def test_a_remote_toolset_is_held_back_too(client, serve):
    agent = planner(
        call("write", text="early"), propose("Dig"), call("write", text="dug"), lambda _: "Done", tools=[remote("box")]
    )
    await serve(agent, Toolset("box", [look, write]))
    await (await client.submit("a", "Go")).result()
    assert (offered(agent)[0], effects()) == (["look", "propose_plan"], ["dug"])


async def test_a_person_denies_edits_and_is_asked_again_about_a_revision(client, serve):
    agent = planner(
        propose(),
        propose("Raze"),
        propose("Dig", "Pave"),
        call("update_plan", done=[1]),
        [propose("Dig", "Flood"), call("write", text="flooded")],
        call("write", text="flooded anyway"),
        propose("Dig", "Sow"),
        call("write", text="sown"),
        call("update_plan", done=[2]),
        "Done",
        approval=True,
    )
    await serve(agent)
    run = await client.submit("a", "Go")
    await client.deny((await question(client)).id, "Too much.")
    await client.approve((await question(client)).id, arguments={"steps": [{"title": "Dig"}, {"title": "Plant"}]})
    await client.deny((await question(client)).id, "No.")
    last = await question(client)
    assert (Plan.of(await run.events()).is_approved, effects()) == (False, [])
    await client.approve(last.id)
    assert ((await run.result()).output, effects()) == ("Done", ["sown"])
    asked = agent.model.requests
    assert ("not valid" in asked[1].messages[-1].text, "Too much." in asked[2].messages[-1].text) == (True, True)
    assert asked[3].instructions.endswith("1. [todo] Dig\n2. [todo] Plant")
    assert asked[7].instructions.endswith("1. [done] Dig\n2. [todo] Sow")


async def test_a_script_waits_for_the_plan_and_carries_on(client):
    agent = planner(propose("Dig"), [call("write", text="dug"), call("update_plan", done=[1])], "Done", approval=True)
    with pytest.raises(RunWaiting):
        await agent.arun("Go", id="1")
    await client.approve((await question(client)).id)
    assert ((await agent.arun("Go", id="1")).output, effects()) == ("Done", ["dug"])


@pytest.mark.parametrize(
    ("limits", "answers"), [(Limits(), 3), (Limits(repairs=9), 3), (Limits(repairs=0), 1), (Limits(steps=2), 1)]
)
async def test_open_steps_bring_a_reminder_that_never_fails_the_run(limits, answers):
    agent = planner(propose("Dig"), lambda _: "Done", limits=limits)
    result = await agent.arun("Go")
    assert (result.output, result.usage.requests) == ("Done", 1 + answers)
    assert ("are open: 1." in agent.model.requests[-1].messages[-1].text) == (answers > 1)


async def test_no_reminder_follows_spent_repairs_or_a_final_tool():
    picky = hook("llm.call.after")(lambda event: event.retry("Again.") if event.reply.text == "Poor" else None)
    replies = [propose("Dig"), "Poor", "Good"]
    assert (await planner(lambda _: replies.pop(0), hooks=picky, limits=Limits(repairs=1)).arun("Go")).output == "Good"
    ends = planner(
        propose("Dig"), call("write", text="once"), tools=[tool(lambda text: text, name="write", final=True)]
    )
    assert (await ends.arun("Go")).output == "once"


async def test_a_retry_keeps_its_plan(client, serve):
    replies = [propose("Dig"), ModelError("Down"), [call("write", text="dug"), call("update_plan", done=[1])], "Done"]
    await serve(planner(lambda _: replies.pop(0)))
    run = await client.submit("a", "Go", session="s")
    assert (await run.result()).status == "failed"
    retry = await run.retry()
    assert ((await retry.result()).output, effects()) == ("Done", ["dug"])
    assert Plan.of([*await run.events(), *await retry.events()]).done == 1
    with pytest.raises(UsageError, match="earlier run's first"):
        Plan.of(await retry.events())


async def test_a_retry_does_not_inherit_the_plan_of_a_run_in_between(client, serve):
    replies = [ModelError("Down"), propose("Other"), call("update_plan", done=[1]), "Done", call("write", text="x"), ""]
    await serve(planner(lambda _: replies.pop(0)))
    failed = await client.submit("a", "One", session="s")
    await (await client.submit("a", "Two", session="s")).result()
    await (await failed.retry()).result()
    assert (replies, effects()) == ([], [])


async def test_a_retry_with_other_input_must_plan_anew(client, serve):
    replies = [propose("Mend"), ModelError("Down"), call("write", text="x"), "Done"]
    await serve(planner(lambda _: replies.pop(0)))
    await (failed := await client.submit("a", "Mend a typo")).result()
    await (await failed.retry("Drop it all")).result()
    assert (replies, effects()) == ([], [])


async def test_a_fork_has_the_plan(client, serve):
    await serve(planner(propose("One"), call("update_plan", done=[1]), "Done"))
    await (run := await client.submit("a", "Go")).result()
    await (fork := await run.fork()).result()
    assert Plan.of(await fork.events()).done == 1


APP = """
import time
from pathlib import Path

from trouper import Agent, tool
from trouper.actors.plugins.plans import PlanMode
from trouper.testing import ScriptedModel, call

@tool(idempotent=True)
def hold():
    Path("effects").write_text("held")
    while not Path("release").exists():
        time.sleep(0.02)

model = ScriptedModel(
    call("propose_plan", steps=[{"title": "Dig"}, {"title": "Plant"}]),
    call("update_plan", done=[1]),
    call("hold"),
    call("update_plan", done=[2]),
    lambda asked: asked.instructions,
)
agent = Agent("a", model=model, tools=[hold], plugins=[PlanMode()])
"""


async def test_the_plan_and_its_approval_outlive_a_killed_worker(hasty, project, client, processes, serve):
    (project / "app.py").write_text(APP)
    worker = await processes.worker(project / "app.py")
    run = await client.submit("a", "Go")
    await client.approve((await question(client)).id)
    await until(effects)
    await worker.kill()
    release()
    await serve(runpy.run_path("app.py")["agent"])
    assert (await run.result()).output.endswith("1. [done] Dig\n2. [done] Plant")


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [
        ([], None),
        ([{}, {}], None),
        ([{"minutes": 1}, {"minutes": 3}, {}], 360),
        ([{"minutes": 1, "status": "done", "took": 30}, {"minutes": 4}], 120),
        ([{"status": "done", "took": 50}, {"status": "started", "began": 80}, {}], 80),
        ([{"minutes": 1, "status": "started", "began": 1}, {"minutes": 1}], 60),
        ([*({"status": "done", "took": each} for each in (10, 10, 10**6)), {}], 10),
        ([{"status": "skipped"}], 0),
    ],
)
def test_the_time_left_goes_by_the_estimates_and_the_pace(steps, seconds):
    assert Plan(tuple(Step(number, "A step", **each) for number, each in enumerate(steps))).seconds_left(100) == seconds
