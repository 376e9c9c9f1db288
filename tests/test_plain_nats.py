"""The public subjects, as a program that imports nothing of Trouper's sees them."""

import asyncio
import json
import os
from urllib.parse import urlsplit

import pytest
from pydantic import BaseModel

from tests.support.waiting import first, take
from trouper import Agent, Toolset
from trouper.testing import ScriptedModel


class Order(BaseModel):
    number: int


@pytest.fixture
async def post(plain, namespace, serve):
    model = ScriptedModel(lambda request: "+".join(m.text for m in request.messages if m.role == "user"))
    await serve(Agent("echo", model=model), Agent("typed", model=model, input=Order), Toolset("box", []))
    await serve(Agent("big", model=ScriptedModel("x" * 2_000_000)))
    answers = await plain.subscribe(f"answers.{namespace}")

    async def post(to, task):
        """A dict is sent with a `reply_to`, and gives the answer."""
        data = json.dumps({"reply_to": answers.subject, **task}).encode() if isinstance(task, dict) else task
        ack = json.loads((await plain.request(f"{namespace}.task.{to}", data, timeout=30)).data)
        assert ack["stream"] == f"{namespace}_tasks"
        return json.loads((await answers.next_msg(60)).data) if isinstance(task, dict) else None

    return post


async def test_a_json_task_is_answered_and_a_repeat_is_answered_without_running(post, client):
    for _ in range(2):
        answer = await post("echo", {"input": "Hi", "id": "t-1", "user": "ada"})
        assert [answer[key] for key in ("id", "status", "output", "run_id")] == ["t-1", "completed", "Hi", "echo:t-1"]
    (run,) = await client.runs()
    assert (run.user, run.usage.requests) == ("ada", 1)
    assert (await post("typed", {"input": {"number": 7}, "id": 7}))["output"] == '{"number":7}'


async def test_tasks_without_ids_are_runs_of_their_own(post):
    one, two = [await post("echo", {"input": "Hi"}) for _ in range(2)]
    assert (one["output"], two["output"], one["id"] != two["id"]) == ("Hi", "Hi", True)


@pytest.mark.parametrize(("token", "session"), [("ada", "ada"), ("a@b.com", "a@b.com"), ("a%20b", "a b")])
async def test_text_tasks_continue_the_session_in_their_subject(post, client, token, session):
    await post(f"echo.{token}", b"\xef\xbb\xbfOne")
    assert (await post(f"echo.{token}", {"input": "Two"}))["output"] == "One+Two"
    assert (await (await client.submit("echo", "Three", session=session)).result()).output == "One+Two+Three"


async def test_live_events_are_json_on_subjects_that_take_wildcards(post, plain, namespace):
    subscription = await plain.subscribe(f"{namespace}.event.echo.*.llm.>")
    await post("echo.ada", {"input": "Hi", "id": "t"})
    messages = [await subscription.next_msg(60) for _ in range(3)]
    assert [each.subject.split(".", 3)[3] for each in messages] == [
        f"ada.llm.call.{t}" for t in ("before", "delta", "after")
    ]
    event = json.loads(messages[1].data)
    assert (event["run_id"], event["session"], event["data"]) == ("echo:ada:t", "ada", {"text": "Hi", "offset": 0})


@pytest.mark.parametrize(
    ("to", "task", "cause"),
    [
        ("echo", {"text": "Hi"}, "input: Field required"),
        ("echo", {"input": "Hi", "session": "s"}, "session: Extra inputs"),
        ("echo.s", {"input": 7}, "takes text as input"),
        ("echo", {"input": " "}, "is empty"),
        ("echo", {"input": "Hi", "id": ["a"]}, "The id must be text"),
        ("echo", {"input": "Hi", "attachments": [{"media_type": "image/png", "data": "!"}]}, "attachments.0.data"),
        ("echo." + "s" * 1001, {"input": "Hi"}, "at most 1,000 bytes"),
        ("echo.=s", {"input": "Hi"}, "leading '='"),
        ("typed", {"input": {"number": "x"}}, "must be a valid Order. number: Input should be a valid integer"),
        ("box", {"input": "Hi"}, "is a toolset"),
        ("box", {"caller": ["echo", "s"]}, "is a toolset"),
        ("echo", b'{"input": "Hi"', "not valid JSON"),
        ("echo.s", b"\xff\xfe", "not UTF-8"),
        ("echo", b"", "is empty"),
        ("echo", b"\xc1\x09\x00", "format 9"),
        ("echo", b'{"input": "Hi", "reply_to": "a b"}', "`reply_to` must be"),
        ("echo", b'{"input": "Hi", "reply_to": "$JS.API.INFO"}', "`reply_to` must be"),
    ],
    ids=lambda value: repr(value)[:30],
)
async def test_a_malformed_task_becomes_a_dead_letter_and_its_sender_hears_why(post, client, to, task, cause):
    if answer := await post(to, task):
        assert (answer["status"], answer["output"], cause in answer["error"]) == ("failed", None, True)
    assert cause in (await first(client.tap("*.error", since="1m"), "mail.error")).data["error"]
    assert (await post("echo.s", {"input": "Next"}))["output"] == "Next"
    (dead,) = await client.dead_letters()
    assert cause in dead.cause
    assert dead.original == task if isinstance(task, bytes) else task.items() <= json.loads(dead.original).items()


async def test_a_reply_cannot_be_aimed_at_a_journal(post, client, namespace):
    await post("echo", json.dumps({"input": "Hi", "reply_to": f"{namespace}.journal.echo.s"}).encode())
    await first(client.tap(since="1m"), "mail.error")
    assert (await post("echo.s", {"input": "Hi"}))["output"] == "Hi"


async def test_a_conflicting_task_is_refused_and_reveals_nothing(post, client):
    await post("echo.s", {"input": "Secret", "id": "t", "user": "ada"})
    for task, cause in (({"id": "t", "user": "bo"}, "another user"), ({"id": "u", "user": "bo"}, "belongs to another")):
        answer = await post("echo.s", {"input": "Secret", **task})
        assert (answer["status"], answer["output"], cause in answer["error"]) == ("failed", None, True)
    assert [(await client.run(f"echo:s:{id}").result()).status for id in "tu"] == ["completed", "failed"]


async def test_an_answer_too_large_for_a_message_says_so(post, client):
    answer = await post("big", {"input": "Go"})
    assert (answer["status"], answer["output"], answer["oversize"]) == ("completed", None, True)
    assert len((await client.run(answer["run_id"]).result()).output) == 2_000_000


async def test_a_task_that_fills_a_whole_message_works(post, client, plain):
    await post("echo.s", b"x" * (plain.max_payload - 5))
    ended = await first(client.tap(since="1m"), "agent.run.after")
    assert len(ended.data["output"]) == plain.max_payload - 5


async def test_a_session_that_looks_like_a_lane_loses_no_task(plain, namespace, client, serve):
    for n in range(10):
        await plain.request(f"{namespace}.task.echo.ticket#881", str(n).encode())
    await serve(Agent("echo", model=ScriptedModel("Hi")))
    await take(client.tap("agent.run.after", since="1m"), 10)
    assert [each.text for each in await client.history("echo", "ticket#881")][::2] == list("0123456789")


@pytest.mark.parametrize("key", [b"*", b"a.>", b"Jos\xe9", b"a\x7f"])
async def test_a_subject_that_cannot_be_read_by_is_refused_and_harms_no_other(post, client, namespace, key):
    where = urlsplit(os.environ["NATS_URL"])
    reader, writer = await asyncio.open_connection(where.hostname, where.port)
    subject = f"{namespace}.task.echo.".encode()
    writer.write(
        b'CONNECT {"verbose":false}\r\nPUB %sada 2\r\nHi\r\nPUB %s%s 2\r\nHo\r\nPING\r\n' % (subject, subject, key)
    )
    await reader.readuntil(b"PONG")
    writer.close()
    await writer.wait_closed()
    assert "Percent-encode" in (await first(client.tap(since="1m"), "mail.error")).data["error"]
    assert (await post("echo.ada", {"input": "Next"}))["output"] == "Hi+Next"
    assert len(await client.runs()) == 2
