"""A scripted Chat Completions server, cheap enough to share two cores with what is being measured.

The model `steps-N` asks for `add(k, 1)` until it has seen N results, and then says "done".
`GET /counts` tells how many requests came, and how many carried a wrong result.
"""

import asyncio
import re
import secrets
import sys

import uvloop
from pydantic_core import from_json, to_json

counts = {"requests": 0, "wrong": 0}
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def answer(request):
    steps = int(request["model"].removeprefix("steps-"))
    results = [each["content"] for each in request["messages"] if each["role"] == "tool"]
    counts["requests"] += 1
    counts["wrong"] += bool(results) and results[-1] != str(len(results))
    if len(results) < steps:
        function = {"name": "add", "arguments": to_json({"a": len(results), "b": 1}).decode()}
        call = {"index": 0, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        said, finish = {"content": None, "tool_calls": [call]}, "tool_calls"
    else:
        said, finish = {"content": "done"}, "stop"
    head = {"id": f"chatcmpl-{counts['requests']}", "created": 1, "model": request["model"]}
    usage = {"prompt_tokens": 10 * len(request["messages"]), "completion_tokens": 1}
    usage["total_tokens"] = sum(usage.values())
    if not request.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", **said}, "finish_reason": finish}
        return whole({**head, "object": "chat.completion", "choices": [choice], "usage": usage})
    head["object"] = "chat.completion.chunk"
    deltas = [({"role": "assistant"}, None), (said, None), ({}, finish)]
    events = [{**head, "choices": [{"index": 0, "delta": delta, "finish_reason": why}]} for delta, why in deltas]
    return stream([*map(to_json, [*events, {**head, "choices": [], "usage": usage}]), b"[DONE]"])


def whole(value):
    body = to_json(value)
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


def stream(events):
    chunks = b"".join(b"%x\r\ndata: %s\n\n\r\n" % (len(event) + 8, event) for event in events)
    return (
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n%s0\r\n\r\n" % chunks
    )


async def converse(reader, writer):
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            if head.startswith(b"GET"):
                writer.write(whole(counts))
            else:
                writer.write(answer(from_json(await reader.readexactly(int(LENGTH.search(head)[1])))))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def serve():
    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(serve())
