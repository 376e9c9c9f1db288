"""AWS's binary event streams, read as if they were server-sent events."""

from collections.abc import AsyncIterator

import httpx
from httpx_sse import ServerSentEvent

from trouper.providers.failures import Failed

MEDIA_TYPE = "application/vnd.amazon.eventstream"


async def read(response: httpx.Response) -> AsyncIterator[ServerSentEvent]:
    from botocore import eventstream  # An extra.

    buffer = eventstream.EventStreamBuffer()
    async for data in response.aiter_bytes():
        buffer.add_data(data)
        try:
            for frame in buffer:
                headers = frame.headers
                if headers.get(":message-type") == "error":
                    raise Failed({"type": headers.get(":error-code"), "message": headers.get(":error-message")})
                name = headers.get(":exception-type") or headers.get(":event-type")
                yield ServerSentEvent(name, frame.payload.decode())
        except eventstream.ParserError as error:
            raise ValueError(error) from None
