"""One request and its response, whatever the protocol."""

import asyncio
from collections.abc import Callable

import httpx
from httpx_sse import EventSource
from pydantic_core import to_json

from trouper.errors import TransientError, explain
from trouper.providers import failures
from trouper.providers.endpoint import Endpoint
from trouper.providers.messages import Reply, Request
from trouper.providers.options import merged
from trouper.providers.protocols.wire import Reader, Target, Wire


async def exchange(
    name: str, endpoint: Endpoint, wire: Wire, target: Target, request: Request, on_text: Callable[[str], None] | None
) -> Reply:
    """Raises `ModelError`, whose message may quote a key."""
    options = request.options
    path, body = wire.write(target, request)
    content, reader = to_json(merged(body, options.extra_body or {})), wire.Reader(target, on_text)
    try:
        response = await endpoint.post(path, content, options.headers or {}, options.timeout)
        try:
            if not response.is_success:
                await response.aread()
                raise failures.from_response(response, name, endpoint.key_advice)
            await _read(response, reader)
        finally:
            await response.aclose()
        return reader.reply()
    except httpx.HTTPError as error:
        problem = f"The connection to {name} at {endpoint.url.netloc.decode()} failed: {explain(error)}"
        raise TransientError(problem, unsent=isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)) from None
    except (ValueError, TypeError, AttributeError) as error:
        raise TransientError(f"{name} did not answer in its protocol ({explain(error)}). Check the base URL.") from None


async def _read(response: httpx.Response, reader: Reader) -> None:
    if "text/event-stream" not in response.headers.get("content-type", ""):
        reader.feed(await response.aread())
        reader.is_done = True
        return
    # The last bytes are read so that the connection can be used again, but the reply does not depend on them.
    try:
        async with asyncio.timeout(None) as patience:
            async for event in EventSource(response).aiter_sse():
                if event.data and not reader.is_done:
                    reader.feed(event.data)
                    if reader.is_done:
                        patience.reschedule(asyncio.get_running_loop().time() + 0.25)
    except (httpx.TransportError, TimeoutError):
        if not reader.is_done:
            raise
