"""`isolation="process"`."""

import asyncio
import os
import signal
import threading

import psutil
import pytest
from pydantic import BaseModel

from tests.apps.isolated import spin, spinner
from tests.support.effects import effects
from tests.support.waiting import the_dead_letter, until
from trouper import Agent, Context, Model, tool
from trouper.testing import ScriptedModel, call


def agent_of(function, arguments=None, **options):
    made = tool(function, name="it", isolation="process", **options)
    return Agent("a", model=ScriptedModel(call("it", **arguments or {}), lambda r: r.messages[-1].text), tools=[made])


async def told(function, arguments=None, **options):
    return (await agent_of(function, arguments, **options).arun("Go", user="ada", deps=threading.Lock())).output


async def all_gone():
    def is_gone(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(effects()) == 2
    await until(lambda: all(map(is_gone, effects())))


class Point(BaseModel):
    x: int


async def test_a_call_runs_elsewhere_without_secrets_and_its_process_is_reused(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("OTHER_KEY", "gsk-secret")
    Model("openai:other", api_key=os.environ["OTHER_KEY"])
    monkeypatch.setenv("MY_SETTING", "kept")

    async def where(point: Point, ctx: Context) -> str:
        names = [each for each in ("OPENAI_API_KEY", "OTHER_KEY", "NATS_URL", "MY_SETTING") if os.environ[each]]
        return f"{os.getpid()} {point.x} {ctx.user} {ctx.deps} {names}"

    (pid, rest), again = (await told(where, {"point": {"x": 1}})).split(" ", 1), await told(os.getpid)
    assert (int(pid) != os.getpid(), rest, again) == (True, "1 ada None ['MY_SETTING']", pid)
    assert (await told(lambda: 1 / 0)).startswith("Error: ZeroDivisionError")
    assert "ran, but its result cannot be stored" in await told(lambda: object())
    assert (await told(lambda: "x" * 5_000_000)).endswith("of 5,000,000 characters.]")
    lock = threading.Lock()
    assert "top level of a module" in await told(lambda: lock.locked())


async def test_a_timeout_kills_the_call_and_all_that_it_started():
    assert "timed out after 1 s and was stopped" in await told(spin, timeout=1)
    await all_gone()


async def test_a_cancel_kills_it():
    running = asyncio.create_task(spinner.arun("Go"))
    await until(effects)
    running.cancel()
    await all_gone()
    with pytest.raises(asyncio.CancelledError):
        await running


async def test_it_dies_with_its_worker(client, processes):
    worker = await processes.worker("isolated.py")
    await client.submit("spinner", "Go")
    await until(effects)
    worker.signal(signal.SIGKILL)
    await all_gone()


async def test_a_crash_spares_the_worker_and_follows_the_tools_policy(client, serve):
    def crash():
        if os.fork() == 0:  # This one keeps the socket open.
            signal.pause()
        os.kill(os.getpid(), signal.SIGKILL)

    assert "was killed by SIGKILL while this call ran, so its outcome is unknown" in await told(crash)
    await serve(agent_of(crash, idempotent=True))
    assert "died 5 times" in (await (await client.submit("a", "Go")).result()).error
    assert (await the_dead_letter(client)).attempts == 5


async def test_a_module_that_runs_its_agent_on_import_is_told_to_guard_it(processes, project):
    (project / "eager.py").write_text(
        "from trouper import Agent, tool\nfrom trouper.testing import ScriptedModel, call\n"
        "@tool(isolation='process')\ndef it(): return 1\n"
        "print(Agent(model=ScriptedModel(call('it'), lambda r: r.messages[-1].text), tools=[it]).run('Go').output)"
    )
    assert (await (await processes.python("eager.py")).finished()).out == "1\n"
    assert "__main__" in (await (await processes.python("-c", "import eager")).finished()).out
