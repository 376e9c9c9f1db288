"""Payloads too large for one message, kept in the NATS object store."""

import asyncio
from typing import NamedTuple

import nats.errors
from nats.js import api
from nats.js.errors import APIError, BucketNotFoundError

from trouper.bus.address import new_id
from trouper.bus.replay import scan
from trouper.bus.streams import Streams, refusal
from trouper.errors import Unreadable

_HEADROOM = 8 * 1024  # The broker counts headers towards its limit, and hangs up on whoever passes it.


class Blob(NamedTuple):
    name: str
    chunks: str
    size: int


class Blobs:
    def __init__(self, streams: Streams, bucket: str) -> None:
        self._streams = streams
        self._bucket = bucket

    @property
    def largest_message(self) -> int:
        return self._streams.connection.client.max_payload - _HEADROOM

    @property
    def threshold(self) -> int:
        """Anything larger goes here."""
        return min(256 * 1024, self.largest_message)

    async def put(self, data: bytes) -> Blob:
        connection = self._streams.connection
        options = api.ObjectMetaOptions(max_chunk_size=self.threshold)
        while True:
            await connection.up.wait()
            jetstream = connection.client.jetstream()
            try:
                try:
                    store = await jetstream.object_store(self._bucket)
                except BucketNotFoundError:
                    store = await jetstream.create_object_store(self._bucket)
                name = new_id()  # New for each attempt: two puts of one name damage each other.
                stored = await store.put(name, data, api.ObjectMeta(name=name, options=options))
                return Blob(name, stored.nuid, len(data))
            except APIError as error:
                if error.err_code != 10008:
                    raise refusal(error.err_code, error.description) from None
            except nats.errors.Error:
                pass
            await asyncio.sleep(0.2)

    async def get(self, blob: Blob) -> bytes:
        # nats-py's own `get` waits without end if the connection drops or a chunk is gone.
        subject = f"$O.{self._bucket}.C.{blob.chunks}"
        data = b"".join([chunk.data async for chunk in scan(self._streams, f"OBJ_{self._bucket}", subject)])
        if len(data) != blob.size:
            raise Unreadable(
                f"Object {blob.name} in {self._bucket} holds {len(data):,} of its {blob.size:,} bytes. "
                "Restore it from a backup."
            )
        return data
