"""Hooks from files, as Python and as programs, and plugins from entry points."""

import asyncio
import json
import os
import sys

import psutil
import pytest

from tests.support.waiting import until
from trouper import Agent, RunFailed, UsageError
from trouper.actors.plugins import commands
from trouper.actors.plugins.hook_files import load_hooks
from trouper.testing import ScriptedModel, call

TOML = """[[hooks]]
points = "tool.call.before"
tools = ["ec*"]
python = "checks:shout"

[permissions]
default = "allow"
deny = ["wipe", { path = "privé", reason = "Privé." }]
"""
YAML = """hooks:
  - points: tool.call.before
    tools: [ec*]
    python: checks:shout
permissions:
  default: allow
  deny:
    - wipe
    - {path: privé, reason: Privé.}
"""


@pytest.fixture(autouse=True)
def _forget_modules():
    yield
    for name in ("checks", "acme_plugins"):
        sys.modules.pop(name, None)


def echo(path: str) -> str:
    return path


async def output_with(hooks, path="hi"):
    model = ScriptedModel(call("echo", path=path), lambda asked: asked.messages[-1].text + asked.instructions)
    try:
        return (await Agent(model=model, tools=[echo], hooks=hooks).arun("Go", user="ada")).output
    except RunFailed as failed:
        return failed.result.error


def saved(folder, name, text):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize(("name", "text"), [("hooks.toml", TOML), ("hooks.YML", YAML)], ids=["toml", "yaml"])
async def test_a_file_gives_hooks_and_a_policy_however_it_is_saved(project, name, text):
    for folder, mark in ((project / "one", "!"), (project / "two", "?")):  # Their modules have the same name.
        saved(folder, "checks.py", f"def shout(event): event.arguments['path'] += '/{mark}'")
        hooks = load_hooks(saved(folder, name, "\ufeff" + text.replace("\n", " \r\n") if mark == "?" else text))
        assert (await output_with(hooks), await output_with(hooks, "privé")) == (f"hi/{mark}", "Error: Privé.")


def program(project, script, point="tool.call.before", **options):
    saved(project / "conf", "my hook", f"#!/bin/sh\n{script}\n").chmod(0o700)
    entry = {"points": point, "command": "'./my hook' '$HOME;' *", **options}
    return load_hooks(saved(project / "conf", "hooks.yaml", json.dumps({"hooks": [entry]})))


@pytest.mark.parametrize(
    ("point", "printed", "output"),
    [
        ("tool.call.before", {"change": {"path": "ho"}}, "ho"),
        ("tool.call.before", {"answer": "kept", "veto": False}, "kept"),
        ("tool.call.before", {"answer": "kept", "veto": "No."}, "Error: No."),
        ("llm.call.before", {"change": {"instructions": "!"}}, "hi!"),
        ("llm.call.after", {"change": {"text": "Mine", "tool_calls": []}}, "Mine"),
        ("llm.call.before", {"answer": "Cached"}, "Cached"),
        ("agent.run.after", {"retry": "Again."}, "Again."),
        ("agent.run.before", {"ask": True}, "cannot ask at agent.run.before"),
        ("tool.call.before", {"vetoe": "No."}, "keys are among change"),
    ],
)
async def test_a_program_decides(project, point, printed, output):
    assert output in await output_with(program(project, f"echo '{json.dumps(printed)}'", point))


async def test_a_program_gets_the_event_its_words_and_no_secrets(project):
    hooks = program(project, 'cat > event.json; echo "$1 $2 [$NATS_URL]" > words')
    assert await output_with(hooks, "x" * 200) == "x" * 200
    event = json.loads((project / "conf/event.json").read_text())
    assert (event["tool"]["name"], event["value"], event["user"]) == ("echo", {"path": "x" * 200}, "ada")
    assert ((project / "conf/words").read_text(), bool(os.environ["NATS_URL"])) == ("$HOME; * []\n", True)


@pytest.mark.parametrize(
    ("script", "message"),
    [("echo hush >&2; exit 3", "code 3"), ("echo hush", "not JSON"), ("yes", "printed more than")],
)
async def test_a_program_that_fails_blocks(project, monkeypatch, script, message):
    monkeypatch.setattr(commands, "MAX_PAYLOAD", 2**20)
    output = await output_with(program(project, script), "x" * 300_000)  # More than a pipe holds, and never read.
    assert (message in output, "hush" in output) == (True, False)


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_a_program_is_killed_with_its_children(project, how):
    hooks = program(project, "sleep 60 & echo $! > pid; wait", timeout=0.5 if how == "timeout" else 30)
    running, file = asyncio.ensure_future(output_with(hooks)), project / "conf/pid"
    await until(lambda: file.exists() and file.read_text())
    if how == "cancel":
        running.cancel()
    (ended,) = await asyncio.gather(running, return_exceptions=True)
    assert how == "cancel" or "more than 0.5 s" in ended

    def is_gone():
        try:
            return psutil.Process(int(file.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(is_gone)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must have `hooks`"),
        ("hook: []", "hook: Extra inputs"),
        ("hooks: [", "line 1"),
        ("hooks: []\nhooks: []", "Line 2 repeats"),
        ("hooks: [{on: '*'}]", "Call it `points`"),
        ("hooks: [{points: '*'}]", "hook 1: Give either"),
        ("hooks: [{command: cat}]", "hook 1: Give its `points`"),
        ("hooks: [{points: '*', command: cat}, {points: tool, command: cat}]", "hook 2: No point matches"),
        ("hooks: [{points: '*', command: cat | cat}]", "No shell"),
        ("hooks: [{points: '*', command: ./missing}]", "not found"),
        ("hooks: [{points: '*', python: checks.py}]", "module:function"),
        ("hooks: [{points: '*', python: 'checks:f'}]", "No module named 'checks'"),
        ("hooks: [{points: '*', python: 'trouper.permissions:always_ask'}]", "Remove `points`"),
        ("permissions: {deny: [a]}", "permissions: default: Field required"),
        ("permissions: {default: ask, allow: [{path: }]}", "allow rule 1: path"),
    ],
)
def test_an_error_names_the_file_the_entry_and_the_cause(project, text, message):
    with pytest.raises(UsageError, match=f"(?s)hooks.yaml.*{message.replace('|', '.')}"):
        load_hooks(saved(project, "hooks.yaml", text))


async def test_a_plugin_is_found_by_its_entry_point_when_it_is_asked_for(project, monkeypatch):
    info, names = project / "acme-1.0.dist-info", ("ready", "make", "wrong", "missing")
    saved(info, "METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    saved(info, "entry_points.txt", "[trouper.plugins]\n" + "".join(f"{n} = acme_plugins:{n}\n" for n in names))
    source = "from trouper import Plugin\nready = Plugin('r', instructions='A')\nwrong = 5\n"
    saved(project, "acme_plugins.py", source + "def make(): return Plugin('m', instructions='B')")
    monkeypatch.syspath_prepend(project)
    with pytest.raises(UsageError, match=r"named 'other'.*make, missing, ready, wrong"):
        Agent(plugins=["other"])
    assert "acme_plugins" not in sys.modules
    agent = Agent(model=ScriptedModel(lambda asked: asked.instructions), plugins=["ready", "make"])
    assert (await agent.arun("Go")).output == "A\n\nB"
    for name, message in (("wrong", "must be a Plugin"), ("missing", "Cannot load the plugin 'missing'")):
        with pytest.raises(UsageError, match=message):
            Agent(plugins=[name])
