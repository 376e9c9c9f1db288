"""An actor that this code cannot run is parked. Its journal stays untouched, so the reason is kept beside it."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.journal import Record
from trouper.bus.mail import Note
from trouper.errors import BrokerError, TrouperError, explain

log = logging.getLogger("trouper")


class Parked(NamedTuple):
    address: Address
    reason: str
    at_entry: int  # Any later entry shows that it has moved on.


def _topic(address: Address) -> str:
    return f"parked.{address.name}.{address.key}"


async def _last_entry(bus: Bus, address: Address) -> int:
    stored = await bus.streams.last(bus.subjects.journal_stream, bus.subjects.journal(address))
    return stored.seq if stored else 0


async def park(bus: Bus, address: Address, error: Exception) -> None:
    problem = f"{address} is parked, with its mail and journal intact: {explain(error)}"
    log.error("%s", problem, exc_info=None if isinstance(error, TrouperError) else error)
    with suppress(BrokerError):  # The store may be the trouble. The actor is tried again, and so is this.
        await bus.notes.put(Note(_topic(address), Parked(address, explain(error), await _last_entry(bus, address))))
    await bus.events.announce(address, Record("actor.error", None, {"error": problem}), time.time(), "", "")


async def why_parked(bus: Bus, address: Address) -> str | None:
    noted = await bus.notes.get(Parked, _topic(address))
    return noted.value.reason if noted and noted.value.at_entry == await _last_entry(bus, address) else None


async def all_parked(bus: Bus) -> AsyncIterator[Parked]:
    """Notes that no longer hold are dropped on the way."""
    async for noted in bus.notes.read(Parked, _topic(Address("*", "*"))):
        if noted.value.at_entry == await _last_entry(bus, noted.value.address):
            yield noted.value
        else:
            await bus.notes.drop(noted)
