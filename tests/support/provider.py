"""A scripted Chat Completions server on loopback, for testing the wire."""

import json

from aiohttp import web


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def sse(*events, piece=None):
    """An event stream, written `piece` bytes at a time."""
    body = "".join(
        f"data: {each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)}\n\n" for each in events
    )

    async def respond(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        data = body.encode()
        for at in range(0, len(data), piece or len(data)):
            await response.write(data[at : at + (piece or len(data))])
        return response

    return respond


def says(text):
    return sse(chunk(content=text), chunk("stop"), "[DONE]")


def answers(body, status=200, **headers):
    async def respond(request):
        return web.json_response(body, status=status, headers={k.replace("_", "-"): v for k, v in headers.items()})

    return respond


class Provider:
    def __init__(self):
        self.script = []
        self.requests = []
        self.bodies = []

    async def start(self, ssl=None):
        async def handle(request):
            self.requests.append(request := request.clone(client_max_size=2**27))
            self.bodies.append(await request.json())
            return await self.script.pop(0)(request)

        self._runner = web.ServerRunner(web.Server(handle))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=ssl).start()
        self.origin = f"{'https' if ssl else 'http'}://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.origin}/v1"
        return self

    async def close(self):
        await self._runner.cleanup()
