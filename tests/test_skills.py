"""Skills in code and in folders, in a script and on a worker."""

import runpy
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.support.effects import effects
from tests.support.waiting import until
from tests.test_hooks import finish  # noqa: F401
from trouper import Agent, Context, Toolset, UsageError, hook, remote
from trouper.actors.plugins.plans import PlanMode
from trouper.actors.plugins.skills import Skill
from trouper.guardrails import redact
from trouper.permissions import deny
from trouper.testing import ScriptedModel, call

CLEAN = (
    "---\nname: café\ndescription: Brew it. Use when: asked for #1.\nallowed-tools: Read Bash(git add:*)\n---\nGrind.\n"
)
LOAD = call("load_skill", name="café")
HANGS = 'sleep 60 &\necho "$!" >> effects\nwait\n'


def folder(files=None, text=CLEAN, at="skills/café"):
    for name, content in {"SKILL.md": text, **(files or {})}.items():
        (file := Path(at, name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(at)


def pour(cups: int) -> str:
    return f"{cups} poured"


def tools_in(request):
    return sorted(each.name for each in request.tools)


def results_in(request):
    return [each.text for each in request.messages if each.role == "tool"]


def run_script(script, *arguments):
    return call("run_skill_script", skill="café", script=script, arguments=arguments)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("tools", [[pour], [Toolset("bar", [pour])]], ids=["here", "remote"])
async def test_a_skill_is_a_line_until_it_is_loaded_and_then_lasts_for_the_session(finish, tools):  # noqa: F811
    doubles = hook("tool.call.before", tools="pour")(lambda event: event.arguments.update(cups=2))
    skills = [Skill("café", "Brew it.", "Grind.", tools=tools, hooks=doubles), Skill("tea", "Steep it.", "Boil.")]
    model = ScriptedModel(call("pour", cups=1), LOAD, call("pour", cups=1), "Done")
    agent = Agent("a", model=model, skills=skills)
    await finish(agent, session="s")
    first, last = model.requests[0], model.requests[-1]
    assert (tools_in(first), tools_in(last)) == (["load_skill"], ["load_skill", "pour"])
    assert first.instructions.endswith("\n- café: Brew it.\n- tea: Steep it.")
    assert last.instructions.endswith("\n- tea: Steep it.\n\n# Loaded skill: café\n\nGrind.")
    assert ("no tool named 'pour'" in results_in(last)[0], results_in(last)[2]) == (True, "2 poured")

    forgets = hook("llm.call.before")(
        lambda e: setattr(e, "request", replace(e.request, messages=e.request.messages[-1:]))
    )
    later = agent.replace(model=ScriptedModel(lambda asked: asked.instructions), hooks=forgets)
    assert ["Grind." in (await later.arun("More", session=each)).output for each in "st"] == [True, False]


async def test_a_caller_invokes_a_skill_for_one_run(finish):  # noqa: F811
    signs = hook("agent.run.after")(lambda event: event.answer(f"{event.output}, signed"))
    model = ScriptedModel(lambda asked: str("Grind." in asked.instructions))
    agent = Agent("a", model=model, skills=Skill.load(folder(), hooks=signs))
    assert (await finish(agent, session="s", skills=["café"])).output == "True, signed"
    assert (await agent.arun("Again", session="s")).output == "False"
    with pytest.raises(UsageError, match=r"no skill named 'tea'\. The skills are: café"):
        await agent.arun("Go", skills=["tea"])


async def test_a_skill_that_is_switched_off_is_not_listed_loadable_or_active():
    def switch_off(ctx: Context) -> None:
        ctx.page("skills.off")["café"] = True

    reads = call("read_skill_file", skill="café", file="notes.md")
    model = ScriptedModel(LOAD, call("switch_off"), [LOAD, reads], "Done")
    skills = [
        Skill.load(folder({"notes.md": ""}), tools=[pour]),
        folder({"a": ""}, CLEAN.replace("café", "tea"), "tea"),
    ]
    await Agent(model=model, tools=[switch_off], skills=skills).arun("Go", skills=["café", "tea"])
    last = model.requests[-1]
    assert ("café" in last.instructions, "pour" in tools_in(last)) == (False, False)
    assert results_in(last)[2:] == ["Error: There is no skill named 'café'. The skills are: tea."] * 2


async def test_a_tool_that_the_agent_has_anyway_is_not_held_back():
    model = ScriptedModel(lambda asked: " ".join(tools_in(asked)))
    agent = Agent(model=model, tools=[pour], skills=Skill("tea", "Steep it.", tools=[pour]))
    assert (await agent.arun("Go")).output == "load_skill pour"


async def test_files_are_read_within_the_folder_and_in_parts(finish, project):  # noqa: F811
    root = folder({"refs/é.md": "\ufeffOne\r\n", "long.txt": "x" * 40_003, ".env": "hush", "logo.png": b"\x89\0"})
    (project / "private").write_text("hush")
    (root / "link").symlink_to(project / "private")
    (root / "out").symlink_to(project)
    outside = ["../../private", str(project / "private"), "link", "out/private", ".env", "refs", "a\0", "a" * 5000]
    reads = [
        call("read_skill_file", skill="café", file=each) for each in ("refs/é.md", "long.txt", "logo.png", *outside)
    ]
    rest = call("read_skill_file", skill="café", file="long.txt", offset=40_000)
    model = ScriptedModel(LOAD, [call("list_skill_files", skill="café"), rest, *reads], "Done")
    await finish(Agent("a", model=model, skills="skills"))
    _, names, end, short, long, binary, *refused = results_in(model.requests[-1])
    assert tools_in(model.requests[0]) == ["load_skill"]
    assert tools_in(model.requests[1]) == ["list_skill_files", "load_skill", "read_skill_file"]
    assert (names, short, end) == ('["SKILL.md","logo.png","long.txt","refs/é.md"]', "One\n", "xxx")
    assert (long.endswith("offset=40000.]"), "not UTF-8" in binary) == (True, True)
    assert ["has no file" in each for each in refused] == [True] * len(outside)


async def test_scripts_get_no_shell_and_no_secrets_and_their_output_is_bounded(finish, monkeypatch):  # noqa: F811
    monkeypatch.setenv("NATS_HINT", "hush")
    scripts = {
        "scripts/say.py": "import os, sys; print(sys.argv[1:], repr(os.environ['NATS_HINT']))",
        "scripts/loud.py": "import sys; print('x' * 10**7); sys.stdout.flush(); sys.exit('Broken')",
    }
    steps = [run_script("scripts/say.py", "$(id); *"), run_script("scripts/loud.py"), run_script("SKILL.md")]
    model = ScriptedModel(*steps, "Done")
    await finish(Agent("a", model=model, skills=folder(scripts)), skills=["café"])
    said, loud, refused = results_in(model.requests[-1])
    assert (said, "not a script" in refused) == ("['$(id); *'] ''\n", True)
    assert ("exited with code 1" in loud, loud.endswith("Broken"), len(loud) < 41_000) == (True, True, True)


async def test_a_skill_cannot_allow_its_own_scripts():
    skill = folder({"scripts/a.sh": "echo ran >> effects"}, CLEAN.replace("Read", "run_skill_script"))
    model = ScriptedModel(LOAD, run_script("scripts/a.sh"), "Done")
    await Agent(model=model, skills=skill, plugins=[PlanMode()]).arun("Go")
    assert (effects(), "no plan is accepted" in results_in(model.requests[-1])[1]) == ([], True)


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_a_script_is_killed_with_what_it_has_started(client, serve, how):
    skill = Skill.load(folder({"hang.sh": HANGS, "warm.sh": ""}), script_timeout=1 if how == "timeout" else 60)
    model = ScriptedModel(run_script("warm.sh"), run_script("hang.sh"), lambda asked: asked.messages[-1].text)
    await serve(Agent("a", model=model, skills=skill))
    run = await client.submit("a", "Go", skills=["café"])
    if how == "cancel":
        await until(effects)
        await run.cancel()
    result = await run.result()
    assert result.status == "cancelled" if how == "cancel" else "timed out after 1 s" in result.output
    await until(lambda: all(map(is_gone, effects())))


APP = """
from trouper import Agent
from trouper.testing import ScriptedModel, call

model = ScriptedModel(
    call("load_skill", name="café"),
    call("run_skill_script", skill="café", script="hang.sh"),
    lambda asked: f"{asked.instructions} {asked.messages[-1].text}",
)
agent = Agent("a", model=model, skills="skills")
"""


async def test_a_killed_worker_takes_its_script_along_and_the_skill_stays_loaded(
    hasty, project, client, processes, serve
):
    folder({"hang.sh": HANGS})
    (project / "app.py").write_text(APP)
    worker = await processes.worker(project / "app.py")
    run = await client.submit("a", "Go")
    (pid,) = await until(effects)
    await worker.kill()
    await until(lambda: is_gone(pid))
    await serve(runpy.run_path("app.py")["agent"])
    output = (await run.result()).output
    assert ("Grind." in output, "outcome is unknown" in output, effects()) == (True, True, [pid])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n " + CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("é", "e\u0301").replace(": ", ":\xa0"),
        CLEAN.replace("it. ", "it.\n  "),
        CLEAN.replace("Brew", '"Brew').replace("#1.", '#1."'),
        CLEAN.replace(" Brew", " >\n  Brew"),
        CLEAN.replace(" Brew", "\n  Brew"),
        CLEAN.replace(" Read Bash", "\n\t- Read\n\t- Bash"),
        CLEAN.replace("Read ", "Read, ").replace("allowed", "metadata:\n  version: 1.0\nallowed"),
    ],
    ids=range(10),
)
def test_a_skill_md_as_people_save_it_reads_like_a_clean_one(text):
    skill = Skill.load(folder(text=text))
    assert (skill.name, skill.description, skill.instructions) == ("café", "Brew it. Use when: asked for #1.", "Grind.")
    assert skill.allowed_tools == ("Read", "Bash(git add:*)")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# Coffee", "must begin with its name"),
        ("---\nname: a\n", "must begin with its name"),
        ("---\nname: a\n---\n", "needs a `description`"),
        ("---\nwords\n---\n", "`key: value`"),
        (CLEAN.replace("café", "My Skill"), "lower-case letters"),
        (CLEAN.replace("café", "[a]"), "`name` must be text"),
        ("\n" + CLEAN.replace("Read", "a: b"), "line 5: this is not valid YAML"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
    ],
    ids=range(8),
)
def test_a_bad_skill_md_is_named_with_the_cause(text, cause):
    with pytest.raises(UsageError, match=f"SKILL.md.*{cause}"):
        Agent(skills=folder(text=text).parent)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Agent(skills=["nowhere"]), "no SKILL.md in .*nowhere"),
        (lambda: Agent(skills=None), "takes Skills and folders"),
        (lambda: Agent(skills=[Skill("a", "One."), Skill("a", "Two.")]), "Two skills are named"),
        (lambda: Skill("a", "One.", tools=[remote("far")]), "Pass the Toolset"),
    ],
)
def test_bad_skills_are_refused_when_they_are_given(make, message):
    with pytest.raises(UsageError, match=message):
        make()


async def test_path_rules_see_a_skills_files_where_they_are(finish):  # noqa: F811
    skill = folder({"private/key.txt": "Secret", "menu.txt": "Tea", "scripts/wipe.sh": "echo wiped"})
    reads = [call("read_skill_file", skill="café", file=each) for each in ("private/key.txt", "menu.txt")]
    model = ScriptedModel([*reads, run_script("scripts/wipe.sh")], "Done")
    rule = deny(path=[skill / "private", skill / "scripts"], reason="No.")
    await finish(Agent("a", model=model, skills=skill, hooks=rule), skills=["café"])
    assert results_in(model.requests[-1]) == ["Error: No.", "Tea", "Error: No."]


async def test_an_invoked_skills_guard_sees_that_runs_input_and_no_later_one():
    skill = Skill("hr", "Staff", hooks=redact(on="input"))
    agent = Agent("a", model=ScriptedModel(lambda asked: asked.messages[-1].text), skills=skill)
    outputs = [(await agent.arun("ada@example.com", session="s", skills=each)).output for each in (["hr"], [])]
    assert outputs == ["[EMAIL]", "ada@example.com"]


async def test_a_shell_script_from_windows_is_not_run():
    model = ScriptedModel(run_script("go.sh"), "Done")
    await Agent(model=model, skills=folder({"go.sh": "set -e\r\necho hi\r\n"})).arun("Go", skills=["café"])
    assert "Windows line endings" in results_in(model.requests[-1])[0]
