"""A session's whole conversation, whatever its model is shown of it."""

from collections.abc import AsyncGenerator

from trouper.actors.agent.state import SessionState
from trouper.actors.kernel.behavior import Fact
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.bus.events import cursor_at
from trouper.providers.messages import Message


async def story(bus: Bus, address: Address) -> AsyncGenerator[tuple[str, float, Fact]]:
    """Each fact since the last prune, with its cursor and its time."""
    async for committed in bus.journal.read_to(await bus.journal.head(address)):
        for index, record in enumerate(committed.entry.records):
            yield cursor_at(committed.seq, index), committed.entry.time, Fact.of(record)


async def transcript(bus: Bus, address: Address) -> list[Message]:
    state = SessionState(result_chars=None)
    async for _, _, fact in story(bus, address):
        state.apply(fact)
    return state.messages
