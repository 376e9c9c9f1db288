"""The `trouper` command."""

import asyncio
import json
import signal

import nats
import psutil
import pytest

from tests.support.broker import free_port
from tests.support.effects import effects
from tests.support.processes import APPS
from tests.support.waiting import first, reaches, until
from trouper import Agent, tool
from trouper.testing import ScriptedModel, call


async def test_the_main_job_from_worker_to_tap(processes):
    worker = await processes.worker("shop.py", "--only", "front")
    await processes.worker("shop.py", "--only", "till,log")
    submitted = await processes.trouper(
        "submit", "front", "charge a", "--session", "s", "--id", "t", "--label", "k=v=w"
    )
    assert submitted == (0, "front:s:t\n", "")
    assert await processes.trouper("submit", "front", "-", "--session", "s", "--wait", stdin=b"Hi") == (
        0,
        "Hi after 2 turns\n",
        "",
    )

    commands = ["runs list", "runs show t", "ps", "tap tool.call.* --no-follow"]
    listed, shown, ps, tapped = await asyncio.gather(*(processes.trouper(*each.split(), "--json") for each in commands))
    assert [(each["input"], each["status"]) for each in listed.lines] == [
        ("Hi", "completed"),
        ("charge a", "completed"),
    ]
    assert (shown.lines[0]["labels"], shown.lines[0]["events"][-1]["data"]["output"]) == ({"k": "v=w"}, "charged a")
    assert [(each["pid"] == worker.pid, each["hosts"]) for each in ps.lines] == [
        (True, {"front": "agent"}),
        (False, {"till": "toolset", "log": "actor"}),
    ]
    assert [(each["type"], each["run_id"]) for each in tapped.lines] == [
        (f"tool.call.{t}", "front:s:t") for t in ("before", "after")
    ]
    for_people = await asyncio.gather(*(processes.trouper(*each.split()) for each in commands))
    for finished, expected in zip(
        for_people, ["front:s:t ", "output    charged a", worker.id, "result=charged a"], strict=True
    ):
        assert (finished.code, expected in finished.out) == (0, True)


async def test_cancel_ends_a_waiting_submit_with_a_failure(processes):
    await processes.worker("shop.py")
    waiting = await processes.start("submit", "shop", "hold a", "--id", "t", "--wait", "--json")
    await until(effects)
    assert (await processes.trouper("runs", "cancel", "shop:t")).out == "shop:t cancelled\n"
    finished = await waiting.finished()
    assert (finished.code, finished.lines[0]["status"], finished.err) == (
        1,
        "cancelled",
        "trouper: The run shop:t was cancelled.\n",
    )


async def test_a_waiting_submit_says_when_no_worker_hosts_the_name(processes):
    waiting = await processes.start("submit", "shop", "Hi", "--wait")
    assert "No worker hosts 'shop'" in await waiting.line(err=True)
    assert "shop: 1 queued or running, and no worker hosts it" in (await processes.trouper("ps")).out
    await processes.worker("shop.py")
    assert await waiting.finished() == (0, "Hi after 0 turns\n", "")


async def test_approvals_and_dead_letters_can_be_seen_and_answered(processes, client, serve):
    await serve(
        Agent("a", model=ScriptedModel(call("pay"), "Done."), tools=[tool(lambda: 1, name="pay", approval=True)])
    )
    run = await client.submit("a", "Pay")
    await first(run.stream(), "approval.before")
    await (await client.submit("a", " ")).result()
    assert "is empty" in (await processes.trouper("dlq", "list", "--json")).lines[0]["cause"]
    request = (await processes.trouper("approvals", "list")).out.splitlines()[1].split()[0]
    assert (await processes.trouper("approvals", "approve", request)).code == 0
    assert (await run.result()).output == "Done."


async def test_text_cannot_command_the_terminal(processes, client, serve):
    text = "\x1b[2J\x9b31m[bold]\rhidden\u202e"
    await serve(Agent("echo", model=ScriptedModel(lambda request: request.messages[0].text)))
    assert (await processes.trouper("submit", "echo", text, "--id", "t", "--wait", "--json")).lines[0]["output"] == text
    commands = [["submit", "echo", text, "--wait"], ["runs", "list"], ["runs", "show", "t"], ["tap", "--no-follow"]]
    for finished in await asyncio.gather(*(processes.trouper(*each) for each in commands)):
        assert r"\x1b[2J\x9b31m[bold]" in finished.out
        assert finished.out.replace("\n", "").isprintable()


APP = "from trouper import Agent\n"


@pytest.mark.parametrize(
    ("app", "arguments", "message"),
    [
        (None, "worker app.py", "There is no file app.py"),
        (None, "worker app.py:lead", "app.py --only NAME"),
        (None, "worker nowhere", "No module named 'nowhere'"),
        (
            "\nimport missing",
            "worker app.py",
            "Cannot import app.py: ModuleNotFoundError: No module named 'missing' (@/app.py, line 2)",
        ),
        ("def f(:", "worker app", "SyntaxError"),
        ("x = 1", "worker app.py", "has no Agent, workflow, Toolset or Actor"),
        (APP + "a = Agent('a', model='openai:gpt-4o')", "worker app.py", "Set OPENAI_API_KEY"),
        (APP + "a = Agent('a', model='openai:gpt-4o')", "worker app.py --only b", "nothing named 'b'. Choose from: a"),
        (None, f"worker {APPS}/shop.py --concurrency 0", "`concurrency` is not valid"),
        (None, "ps --url 127.0.0.1:PORT", "Cannot reach a broker"),
        (None, "submit a.b Hi", "not a valid name"),
        (None, "submit a Hi --context {", "--context is not JSON"),
        (None, "tap --since yesterday", "not a time"),
        (None, "runs show nope", "There is no run nope"),
        (None, "demo --model openai:gpt-4o", "Set OPENAI_API_KEY"),
    ],
    ids=lambda value: str(value)[-30:],
)
async def test_bad_input_gives_one_message_that_names_the_cause(processes, project, app, arguments, message):
    if app:
        (project / "app.py").write_text(app)
    code, out, err = await processes.trouper(*arguments.replace("PORT", str(free_port())).split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message.replace("@", str(project)) in err


async def test_help_loads_none_of_the_runtime(processes):
    finished = await (await processes.python("-X", "importtime", "-m", "trouper", "--help")).finished()
    assert "submit" in finished.out
    assert not {"nats", "pydantic", "httpx"} & {line.split()[-1] for line in finished.err.splitlines()}


async def test_the_demo_kills_a_worker_and_counts_what_happened(processes, project):
    finished = await processes.trouper("demo", "--json", "--runs", "40")
    counts = json.loads(finished.out)
    assert (finished.code, counts["completed"], counts["orders_refunded"], counts["refunds_repeated"]) == (0, 40, 40, 0)
    assert (counts["taken_over"] > 0, counts["model_replies"], "The model is scripted" in finished.err) == (
        True,
        120,
        True,
    )
    assert [each.name for each in project.iterdir()] == ["trouper.toml"]


async def test_a_demo_that_is_stopped_leaves_no_process_and_no_folder(processes, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    demo = await processes.start("demo", TMPDIR=str(scratch))
    await demo.line("Submitted")
    children = psutil.Process(demo.pid).children(recursive=True)
    demo.signal(signal.SIGTERM)
    assert (await demo.finished()).code == 128 + signal.SIGTERM
    assert (len(children), [each for each in children if each.is_running()], list(scratch.iterdir())) == (5, [], [])


async def test_ctrl_c_while_reading_the_input_submits_nothing(processes, client):
    submitting = await processes.start("submit", "shop", "-")
    submitting.process.stdin.write(b"x" * 1_000_000)  # More than a pipe holds, so it is reading once this drains.
    await submitting.process.stdin.drain()
    submitting.signal(signal.SIGINT)
    await submitting.process.wait()
    assert (await submitting.finished(), await client.backlog()) == ((-signal.SIGINT, "", ""), {})


async def test_a_failed_run_is_seen_as_a_dead_letter_retried_and_dropped(processes, client, serve):
    await serve(Agent("a", model=ScriptedModel(lambda request: str(6 // int(request.messages[0].text)))))
    runs = [await client.submit("a", text) for text in ("0", "\x1b[31m")]
    await until(lambda: has_dead_letters(client, 2))
    zero, escape = [next(e for e in await client.dead_letters() if e.run_id == run.id) for run in runs]
    shown = (await processes.trouper("dlq", "show", escape.id)).out
    assert ("Traceback" in shown, "u001b[31m" in shown, "\x1b" in shown) == (True, True, False)
    assert "one letter at a time" in (await processes.trouper("dlq", "retry", "--all", "--input", "2")).err
    attempt = (await processes.trouper("dlq", "retry", zero.id, "--input", "2")).out.strip()
    assert (await client.run(attempt).result()).output == "3"
    assert f"retry of  {runs[0].id}" in (await processes.trouper("runs", "show", attempt)).out
    assert (await processes.trouper("dlq", "drop", "--all")).code == 0
    assert await client.dead_letters() == []
    assert (await processes.trouper("runs", "retry", runs[1].id, "--input", "6", "--wait")).out == "1\n"


async def has_dead_letters(client, count):
    return len(await client.dead_letters()) == count


async def test_a_run_is_delayed_paused_resumed_and_pruned(processes, client, serve):
    options = ("--id", "r", "--delay", "0.1s", "--deadline", "1h", "--priority", "high")
    assert (await processes.trouper("submit", "a", "Hi", *options)).out == "a:r\n"
    assert (await processes.trouper("backlog", "a")).out == "1\n"
    await processes.trouper("runs", "pause", "r")
    await serve(Agent("a", model=ScriptedModel("Done.")))
    assert (await reaches(client.run("a:r"), "paused")).priority == "high"
    await processes.trouper("runs", "resume", "r")
    await client.run("a:r").result()
    assert "has ended" in (await processes.trouper("runs", "pause", "r")).err
    assert "span like" in (await processes.trouper("prune", "--older-than", "30")).err
    assert (await processes.trouper("prune", "--older-than", "0")).out.startswith("Pruned 1 runs")


async def test_schedules_are_added_listed_and_removed(processes):
    added = await processes.trouper("schedules", "add", "brief", "0 9 * * *", "a", "Go", "--timezone", "Asia/Tokyo")
    assert ("09:00:00" in added.out, "No worker hosts 'a'" in added.err) == (True, True)
    assert [each["timezone"] for each in (await processes.trouper("schedules", "list", "--json")).lines] == [
        "Asia/Tokyo"
    ]
    await processes.trouper("schedules", "remove", "brief")
    assert (await processes.trouper("schedules", "list")).err == "No schedules.\n"


async def diagnosis(processes, *arguments):
    finished = await processes.trouper("doctor", "--json", *arguments)
    return finished.code, {(each["check"], each["level"]) for each in finished.lines}


async def test_the_doctor_warns_of_weak_settings_and_fails_on_fatal_ones(start_broker, processes, namespace, project):
    port = free_port()
    broker = start_broker(f'http: "127.0.0.1:{port}"\njetstream {{}}')
    code, found = await diagnosis(processes, "--monitor", f"127.0.0.1:{port}")
    assert (code, {("sync", "warn"), ("replicas", "warn"), ("keys", "warn"), ("space", "ok")} - found) == (0, set())

    plain = await nats.connect(broker.url)
    jetstream = plain.jetstream()
    await jetstream.update_stream((await jetstream.stream_info(f"{namespace}_journal")).config, max_age=3600)
    await plain.close()
    (project / "app.py").write_text("import trouper\nagent = trouper.Agent(model='openai:gpt-4o')")
    code, found = await diagnosis(processes, "app.py")
    assert (code, {("streams", "fail"), ("keys", "fail")} - found) == (1, set())
    broker.stop()
    assert ("broker", "fail") in (await diagnosis(processes))[1]


async def test_the_doctor_finds_the_embedded_broker_syncing(embedded, processes):
    assert {("sync", "ok"), ("disk", "ok")} <= (await diagnosis(processes))[1]
