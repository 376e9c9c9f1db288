"""One request and its response, whatever the protocol."""

import asyncio
from collections.abc import Callable

import aiohttp
import httpx
from httpx_sse import EventSource
from pydantic_core import PydanticSerializationError, from_json, to_json

from trouper.errors import BadRequest, TransientError, explain
from trouper.providers import failures
from trouper.providers.endpoint import Endpoint
from trouper.providers.messages import Reply, Request
from trouper.providers.options import merged
from trouper.providers.protocols import aws_events
from trouper.providers.protocols.reader import BaseReader
from trouper.providers.protocols.stops import Stopper
from trouper.providers.protocols.wire import Target, Wire


async def exchange(
    name: str, endpoint: Endpoint, wire: Wire, target: Target, request: Request, on_text: Callable[[str], None] | None
) -> Reply:
    """Raises `ModelError`, whose message may quote a key."""
    options = request.options
    try:
        path, body = wire.write(target, request)
        content, headers = to_json(merged(body, options.extra_body or {})), wire.headers(body) | (options.headers or {})
    except PydanticSerializationError as error:
        raise BadRequest(f"The request cannot be written as JSON: {error}", unsent=True) from None
    stopper = Stopper(options.stop, on_text) if options.stop and any(options.stop) else None
    reader = wire.Reader(target, stopper.hear if stopper else on_text)
    try:
        try:
            response = await endpoint.post(path, content, headers, options.timeout)
        except httpx.ConnectError as error:
            if not _is_unwritten(error):
                raise
            # Some servers, llama.cpp's for one, close a connection that they promised to keep. Take another.
            response = await endpoint.post(path, content, headers, options.timeout)
        try:
            if not response.is_success:
                await response.aread()
                raise failures.from_response(response, name, endpoint)
            await _read(response, reader, target.stream)
        finally:
            await response.aclose()
        return stopper.cut(reader.reply()) if stopper else reader.reply()
    except failures.Failed as failed:
        raise failures.from_body(failed.body, name, endpoint) from None
    except httpx.HTTPError as error:
        problem = f"The connection to {name} at {endpoint.url.netloc.decode()} failed: {explain(error)}"
        raise TransientError(problem, unsent=_is_unsent(error)) from None
    except (ValueError, TypeError, AttributeError, LookupError, OverflowError) as error:
        raise TransientError(f"{name} did not answer in its protocol ({explain(error)}). Check the base URL.") from None


def _is_unsent(error: httpx.HTTPError) -> bool:
    """The transport's `ConnectError` does not tell: it is also raised when a server hangs up on a request."""
    never_connected = isinstance(error, httpx.ConnectTimeout) or isinstance(
        error.__cause__, aiohttp.ClientConnectorError
    )
    return never_connected or _is_unwritten(error)


def _is_unwritten(error: httpx.HTTPError) -> bool:
    return "Can not write request body" in str(error)  # aiohttp has no class for it.


async def _read(response: httpx.Response, reader: BaseReader, is_streamed: bool) -> None:
    kind = response.headers.setdefault("content-type", "text/event-stream" if is_streamed else "")  # Codex names none.
    if "text/event-stream" not in kind and aws_events.MEDIA_TYPE not in kind:
        reader.read_whole(from_json(await response.aread()))
        return
    # The last bytes are read so that the connection can be used again, but the reply does not depend on them.
    events = aws_events.read(response) if aws_events.MEDIA_TYPE in kind else EventSource(response).aiter_sse()
    try:
        async with asyncio.timeout(None) as patience:
            async for event in events:
                if not reader.is_done and (data := event.data):
                    reader.feed(event.event, data)
                    if reader.is_done:
                        patience.reschedule(asyncio.get_running_loop().time() + 0.25)
    except (httpx.TransportError, TimeoutError):
        if not reader.is_done:
            raise
