"""`Model`, against a scripted server on loopback."""

import asyncio
import shutil
import ssl
import subprocess

import pytest
from aiohttp import web

from tests.support.broker import free_port
from tests.support.provider import Provider, answers, chunk, says, sse
from tests.support.waiting import first
from trouper import Agent, Attachment, Model, ModelError, RunFailed, UsageError, tool
from trouper.providers.messages import AssistantMessage, ToolCall, ToolMessage, UserMessage
from trouper.testing import ScriptedModel

KEY = "sk-a-secret-that-must-not-leak"
USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 4,
    "prompt_tokens_details": {"cached_tokens": 3},
    "completion_tokens_details": {"reasoning_tokens": 2},
}


@pytest.fixture
def model(provider):
    return Model("openai:small:7b", base_url=provider.url, api_key=KEY)


def piece(index, id=None, name=None, arguments=""):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def busy(status=429, **headers):
    return answers({"error": {"message": "Slow down"}}, status, retry_after_ms="1", **headers)


@pytest.mark.parametrize("size", [1, 7, None])
async def test_a_stream_is_put_together_however_its_bytes_are_split(provider, model, size):
    events = [
        {"choices": []},
        chunk(reasoning_content="Hm."),
        chunk(content="Grüß\u2028"),
        chunk(content="dich"),
        chunk(tool_calls=[piece(0, "a", "add", '{"a"'), piece(1, "b", "now")]),
        chunk(tool_calls=[piece(0, arguments=": 1}")]),
        chunk("tool_calls"),
        {"choices": [], "usage": USAGE},
        "[DONE]",
    ]
    provider.script = [sse(*events, piece=size)]
    reply = await model.complete("Hi")
    assert (reply.text, reply.thinking, reply.finish) == ("Grüß\u2028dich", "Hm.", "tool_calls")
    assert [(each.id, each.name, each.arguments) for each in reply.tool_calls] == [
        ("a", "add", {"a": 1}),
        ("b", "now", {}),
    ]
    assert list(reply.usage.model_dump().values()) == [1, 9, 4, 3, 0, 2, None]
    assert provider.bodies[0] == {
        "model": "small:7b",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (provider.requests[0].path, provider.requests[0].headers["authorization"]) == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
    )


async def test_a_large_request_is_sent_whole_with_its_length(provider, model):
    provider.script = [says("Hello")]
    await model.complete(text := "é" * 2**20)
    assert (provider.bodies[0]["messages"][0]["content"], provider.requests[0].content_length > 2**21) == (text, True)


async def test_calls_that_come_whole_under_one_index_stay_apart(provider, model):
    provider.script = [sse(*(chunk(tool_calls=[piece(0, id, "add", "{}")]) for id in "ab"), chunk("stop"))]
    assert [each.id for each in (await model.complete("Hi")).tool_calls] == ["a", "b"]


async def test_a_whole_conversation_is_sent_and_a_whole_reply_is_read(provider):
    message = {"content": None, "tool_calls": [{"id": "", "function": {"name": "add", "arguments": "[1]"}}]}
    provider.script = [answers({"choices": [{"message": message, "finish_reason": None}], "usage": USAGE})]
    files = [Attachment.from_bytes(b"a", kind, "f") for kind in ("image/png", "application/pdf", "text/csv")]
    history = [
        UserMessage("Look", [*files, Attachment.load("https://example.com/cat.jpg")]),
        AssistantMessage(
            "",
            [ToolCall(id="c", name="add", arguments={"a": 1})],
            echo={"openai:m@127.0.0.1": {"reasoning_content": "Hm"}},
        ),
        ToolMessage("c", "add", "2"),
    ]
    model = Model("openai:m", base_url=provider.url, stream=False, max_tokens=5, temperature=0, extra_body={"seed": 1})
    reply = await model.complete(history, instructions="Be brief.", tools=[tool(lambda a: a, name="add")])
    assert provider.bodies[0].pop("tools")[0]["function"]["parameters"]["required"] == ["a"]
    assert (reply.tool_calls[0].arguments, reply.finish, reply.usage.total_tokens) == ("[1]", "tool_calls", 13)
    system, user, assistant, result = provider.bodies[0].pop("messages")
    assert provider.bodies[0] == {"model": "m", "max_tokens": 5, "temperature": 0, "seed": 1}
    assert "authorization" not in provider.requests[0].headers
    assert (system, result) == (
        {"role": "system", "content": "Be brief."},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    )
    assert user["content"] == [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,YQ=="}},
        {"type": "file", "file": {"filename": "f", "file_data": "data:application/pdf;base64,YQ=="}},
        {"type": "text", "text": "Attachment f:\na"},
        {"type": "image_url", "image_url": {"url": "https://example.com/cat.jpg"}},
    ]
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
    assert assistant == {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm"}


@pytest.mark.parametrize(
    "failure",
    [
        busy(),
        busy(503),
        sse(chunk(content="Ha")),
        sse(chunk(content="Ha"), {"error": {"message": "Overloaded"}}),
        sse(chunk("error", content="Ha"), "[DONE]"),
        sse("[DONE]"),
    ],
    ids=["rate limit", "outage", "early end", "error in the stream", "error as the finish", "no choice"],
)
async def test_a_transient_failure_is_tried_again(provider, model, failure):
    provider.script = [failure, says("Hello")]
    assert (await model.complete("Hi")).text == "Hello"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([busy()] * 3, "answered 429: Slow down"),
        ([busy(500, x_should_retry="false")], "answered 500"),
        ([answers({"error": "wait"}, 429, retry_after="3600")], "answered 429: wait"),
        ([answers({"error": {"message": "Pay", "code": "insufficient_quota"}}, 429)], "Pay"),
        ([answers({"detail": f"Bad key {KEY}"}, 401)], r"Bad key \[key\]. Check OPENAI_API_KEY"),
        ([answers({"message": "No such model"}, 404)], "No such model. Check the model's name"),
    ],
)
async def test_a_failure_that_stands_is_raised_with_its_cause(provider, model, script, message):
    provider.script = list(script)
    with pytest.raises(ModelError, match=message):
        await model.complete("Hi")
    assert len(provider.requests) == len(script)


async def test_a_server_that_is_absent_silent_or_no_model_is_named(provider):
    async def page(_):
        return web.Response(text="<html>")

    async def silence(request):
        await done.wait()
        return web.Response()

    done, provider.script = asyncio.Event(), [page, silence]
    for url, message in ((f"http://127.0.0.1:{free_port()}", "at 127.0.0.1"), (provider.url, "Check the base URL")):
        with pytest.raises(ModelError, match=message):
            await Model("openai:m", base_url=url, retries=0).complete("Hi")
    with pytest.raises(ModelError, match="Timeout"):
        await Model("openai:m", base_url=provider.url, retries=0, timeout=0.05).complete("Hi")
    done.set()


async def test_a_missing_key_is_named_before_anything_is_stored(client, serve):
    agent = Agent("a", model="openai:gpt-4o")
    for start in (agent.arun("Hi"), serve(agent)):
        with pytest.raises(UsageError, match="Set OPENAI_API_KEY"):
            await start
    assert await client.runs() == []


async def test_the_key_and_the_address_come_from_dot_env_and_stay_out_of_the_store(
    provider, project, client, processes
):
    (project / ".env").write_text(f"\ufeffOPENAI_API_KEY={KEY}\r\nexport OPENAI_BASE_URL='{provider.url}/'\r\n")
    provider.script = [answers({"error": f"{KEY} is wrong"}, 401)]
    with pytest.raises(RunFailed, match="is wrong"):
        await Agent("a", model="openai:m").arun("Hi")
    assert provider.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in repr([event async for event in client.tap(follow=False)])
    assert KEY not in (await (await processes.python("-c", "import os; print(os.environ)")).finished()).out


async def test_a_proxy_is_used_unless_no_proxy_says_otherwise(provider, monkeypatch):
    proxy = await Provider().start()
    proxy.script, provider.script = [says("proxy")], [says("direct")]
    monkeypatch.setenv("HTTP_PROXY", proxy.origin)
    monkeypatch.setenv("NO_PROXY", "localhost")
    direct = provider.url.replace("127.0.0.1", "localhost")
    texts = [(await Model("openai:m", base_url=url).complete("Hi")).text for url in (provider.url, direct)]
    await proxy.close()
    assert texts == ["proxy", "direct"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
@pytest.mark.parametrize("trusted", [True, False])
async def test_a_private_certificate_is_trusted_only_when_configured(monkeypatch, trusted):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=t"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain("cert", "key")
    server = await Provider().start(context)
    server.script = [says("Hello")]
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
    (outcome,) = await asyncio.gather(
        Model("openai:m", base_url=server.url, retries=0).complete("Hi"), return_exceptions=True
    )
    await server.close()
    assert outcome.text == "Hello" if trusted else "certificate verify failed" in str(outcome)


async def test_text_from_a_failed_attempt_is_withdrawn_from_readers(provider, model):
    provider.script = [sse(chunk(content="Wrong")), says("Right")]
    events = [(each.type, each.data.get("text")) async for each in Agent(model=model).astream("Hi")]
    assert [each for each in events if each[0] in ("llm.call.delta", "llm.call.error")] == [
        ("llm.call.delta", "Wrong"),
        ("llm.call.error", None),
        ("llm.call.delta", "Right"),
    ]


async def test_thinking_that_a_cancel_cut_short_is_not_sent_back(provider, model, client, serve):
    async def thinks(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b'data: {"choices": [{"delta": {"reasoning_content": "Let me"}}]}\n\n')
        thinking.set()
        await done.wait()
        return response

    thinking, done, provider.script = asyncio.Event(), asyncio.Event(), [thinks, says("Hello")]
    await serve(Agent("a", model=model))
    run = await client.submit("a", "One", session="s")
    await thinking.wait()
    await run.cancel()
    await first(run.stream(), "agent.run.after", status="cancelled")
    done.set()
    assert (await (await client.submit("a", "Two", session="s")).result()).output == "Hello"
    assert [list(each.values()) for each in provider.bodies[1]["messages"]] == [
        ["user", "One"],
        ["assistant", "[This request was cancelled.]"],
        ["user", "Two"],
    ]


ASKS = AssistantMessage("", [ToolCall(id="c", name="f", arguments={})])
HI, RESULT = UserMessage("Hi"), ToolMessage("c", "f", "ok")


@pytest.mark.parametrize(
    "history",
    [
        [],
        [HI, ASKS],
        [HI, ASKS, HI],
        [HI, RESULT],
        [HI, ASKS, RESULT, RESULT],
        [HI, ASKS, RESULT, ASKS, RESULT],
        [HI, AssistantMessage(""), HI],
        [HI, AssistantMessage("Hello")],
    ],
)
async def test_the_scripted_model_refuses_what_a_provider_would(history):
    with pytest.raises(ModelError, match="history is not valid"):
        await ScriptedModel(lambda _: "Fine").complete(history)


@pytest.mark.parametrize("finish", ["length", "content_filter"])
async def test_a_call_that_was_cut_off_does_not_run_on_its_defaults(provider, model, finish):
    purged = []
    provider.script = [sse(chunk(tool_calls=[piece(0, "a", "purge")]), chunk(finish), "[DONE]"), says("Sorry")]
    agent = Agent(model=model, tools=[tool(lambda only="*": purged.append(only), name="purge")])
    (outcome,) = await asyncio.gather(agent.arun("Tidy up"), return_exceptions=True)
    assert (purged, isinstance(outcome, RunFailed)) == ([], finish == "content_filter")


async def test_a_reply_is_whole_once_it_says_so_whatever_the_connection_does(provider, model):
    async def lingers(request):
        response = await says("Hello")(request)
        await done.wait()
        return response

    done, provider.script = asyncio.Event(), [lingers]
    assert (await model.complete("Hi")).text == "Hello"
    done.set()


async def test_secrets_in_headers_and_queries_stay_out_of_errors(provider, monkeypatch):
    async def garbage(request):
        request.transport.write(b"not http\r\n\r\n")
        request.transport.close()
        return web.Response()

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider.script = [answers({"error": "header-secret query-secret"}, 401), garbage]
    url, headers = f"{provider.url}?key=query-secret", {"api-key": "header-secret"}
    for _ in range(2):
        with pytest.raises(ModelError) as raised:
            await Model("openai:m", base_url=url, api_key="", headers=headers, retries=0).complete("Hi")
        assert "secret" not in str(raised.value)
    assert "authorization" not in provider.requests[0].headers
