"""What the checker goes by: the driver's notes, the app's files and the broker's streams. Trouper has no part in it."""

import asyncio
import json
from dataclasses import dataclass
from typing import NamedTuple

import msgpack
import nats

INLINE, RECORDS = 0, 5  # The envelope's third byte, and a place in an entry.


class Event(NamedTuple):
    actor: str
    type: str
    run: str | None
    data: dict


@dataclass
class Evidence:
    submitted: list[dict]  # Acknowledged tasks. Those of a session are in order.
    told: list[dict]  # Acknowledged messages. Those for an actor are in order.
    effects: list[dict]
    bought: list[dict]
    events: list[Event]
    queued: dict[str, int]
    dead_letters: int


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


async def queued(jetstream, namespace):
    return {name: (await jetstream.stream_info(f"{namespace}_{name}")).state.messages for name in ("tasks", "mail")}


async def journal(jetstream, namespace):
    """Each entry is asked for by its number, so none can be passed over."""
    stream, events = f"{namespace}_journal", []
    numbers = range(1, (await jetstream.stream_info(stream)).state.last_seq + 1)
    for start in range(0, len(numbers), 200):
        for entry in await asyncio.gather(*(jetstream.get_msg(stream, seq) for seq in numbers[start : start + 200])):
            assert entry.data[2] == INLINE, f"Entry {entry.seq} is in a blob, which the workload never needs."
            actor = entry.subject.split(".", 2)[2]
            events += [Event(actor, *record[:3]) for record in msgpack.unpackb(entry.data[3:])[RECORDS]]
    return events


async def gather(url, namespace, folder):
    connection = await nats.connect(url.split(","))
    try:
        jetstream = connection.jetstream(timeout=30)
        events = await journal(jetstream, namespace)
        left = await queued(jetstream, namespace)
        notes = await jetstream.stream_info(f"{namespace}_notes", subjects_filter=f"{namespace}.note.dead.>")
        dead = len(notes.state.subjects or ())
    finally:
        await connection.close()
    return Evidence(*(lines(folder / name) for name in ("submitted", "told", "effects", "bought")), events, left, dead)
