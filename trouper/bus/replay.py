"""Reading a stream in order, with no gap or repeat, whatever happens to the connection."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime

from trouper.bus.pull import MAX_BATCH, PullBroken, Puller
from trouper.bus.streams import Stored, Streams

_WORTH_A_CONSUMER = 16


async def read(streams: Streams, stream: str, subject: str, after: int = 0) -> AsyncGenerator[Stored]:
    """What is stored now, by single reads alone: the only way to look into a work queue."""
    while stored := await streams.next(stream, subject, after):
        yield stored
        after = stored.seq


async def read_backwards(
    streams: Streams, stream: str, subject: str, after: int = 0, until: int | None = None
) -> AsyncGenerator[Stored]:
    """Newest first. The broker only reads forwards, so this halves the range until it is empty."""
    until = (await streams.state(stream))["last_seq"] if until is None else until
    oldest = await streams.next(stream, subject, after) if after < until else None
    if oldest and oldest.seq <= until:
        middle = (oldest.seq + until) // 2
        for low, high in ((middle, until), (oldest.seq, middle)):
            async for stored in read_backwards(streams, stream, subject, low, high):
                yield stored
        yield oldest


async def scan(streams: Streams, stream: str, subject: str, after: int = 0) -> AsyncGenerator[Stored]:
    """What is stored now. Most journals are short, so a consumer is made only for those that are not."""
    last = await streams.last(stream, subject)  # Much cheaper for the broker than a search that finds nothing.
    for _ in range(_WORTH_A_CONSUMER):
        if last is None or after >= last.seq or not (stored := await streams.next(stream, subject, after)):
            return
        yield stored
        after = stored.seq
    async with aclosing(replay(streams, stream, subject, after)) as rest:
        async for stored in rest:
            yield stored


async def replay(
    streams: Streams, stream: str, subject: str, start: int | datetime, *, follow: bool = False
) -> AsyncGenerator[Stored]:
    """Messages after a sequence or from a time. With `follow`, it goes on for ever.

    The position is kept here and not in the broker: at any doubt, a new consumer starts from it. On a cluster,
    a consumer may sit on a replica that is behind. It then starts too early, and runs dry too soon.
    """
    connection = streams.connection
    while True:
        last = None if follow else await streams.last(stream, subject)  # From the leader.
        if not (follow or _comes_after(last, start)):
            return
        config = {"filter_subject": subject, "ack_policy": "none", **_starting(start)}
        config |= {"mem_storage": True, "num_replicas": 1, "inactive_threshold": 30 * 10**9}
        made = await streams.api(
            f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config}, hasty=connection.is_clustered
        )
        try:
            async with Puller(connection, stream, made["name"]) as puller:
                count = 0
                while batch := await (puller.wait if follow else puller.fetch)(MAX_BATCH):
                    for count, pulled in enumerate(batch, count + 1):  # noqa: B020
                        if pulled.number != count:
                            raise PullBroken
                        if _comes_after(pulled.stored, start):
                            start = pulled.stored.seq
                            yield pulled.stored
                    if not follow and not batch[-1].behind:
                        break
                if not _comes_after(last, start):
                    return
        except PullBroken:
            pass
        finally:
            await connection.publish(f"$JS.API.CONSUMER.DELETE.{stream}.{made['name']}", reply="_INBOX.none")
        await asyncio.sleep(0.05)


def _comes_after(stored: Stored | None, start: int | datetime) -> bool:
    if stored is None:
        return False
    return stored.time >= start.timestamp() if isinstance(start, datetime) else stored.seq > start


def _starting(start: int | datetime) -> dict[str, object]:
    if isinstance(start, datetime):
        return {"deliver_policy": "by_start_time", "opt_start_time": start.astimezone().isoformat()}
    return {"deliver_policy": "by_start_sequence", "opt_start_seq": start + 1}
