"""Reading a stream in order, with no gap or repeat, whatever happens to the connection."""

import asyncio
from collections.abc import AsyncGenerator
from datetime import datetime

from trouper.bus.pull import MAX_BATCH, PullBroken, Puller
from trouper.bus.streams import Stored, Streams

_WORTH_A_CONSUMER = 16


async def read(streams: Streams, stream: str, subject: str, after: int = 0) -> AsyncGenerator[Stored]:
    """What is stored now, by single reads alone: the only way to look into a work queue."""
    while stored := await streams.next(stream, subject, after):
        yield stored
        after = stored.seq


async def scan(streams: Streams, stream: str, subject: str, after: int = 0) -> AsyncGenerator[Stored]:
    """What is stored now. Most journals are short, so a consumer is made only for those that are not."""
    for _ in range(_WORTH_A_CONSUMER):
        if not (stored := await streams.next(stream, subject, after)):
            return
        yield stored
        after = stored.seq
    async for stored in replay(streams, stream, subject, after):
        yield stored


async def replay(
    streams: Streams, stream: str, subject: str, start: int | datetime, *, follow: bool = False
) -> AsyncGenerator[Stored]:
    """Messages after a sequence or from a time. With `follow`, it goes on for ever.

    The position is kept here and not in the broker: at any doubt, a new consumer starts from it.
    """
    connection = streams.connection
    while True:
        config = {"filter_subject": subject, "ack_policy": "none", **_starting(start)}
        config |= {"mem_storage": True, "num_replicas": 1, "inactive_threshold": 30 * 10**9}
        made = await streams.api(f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
        try:
            async with Puller(connection, stream, made["name"]) as puller:
                count = 0
                while batch := await (puller.wait if follow else puller.fetch)(MAX_BATCH):
                    for count, pulled in enumerate(batch, count + 1):  # noqa: B020
                        if pulled.number != count:
                            raise PullBroken
                        start = pulled.stored.seq
                        yield pulled.stored
                    if not follow and not batch[-1].behind:
                        break
                return
        except PullBroken:
            await asyncio.sleep(0.05)
        finally:
            await connection.publish(f"$JS.API.CONSUMER.DELETE.{stream}.{made['name']}", reply="_INBOX.none")


def _starting(start: int | datetime) -> dict[str, object]:
    if isinstance(start, datetime):
        return {"deliver_policy": "by_start_time", "opt_start_time": start.astimezone().isoformat()}
    return {"deliver_policy": "by_start_sequence", "opt_start_seq": start + 1}
