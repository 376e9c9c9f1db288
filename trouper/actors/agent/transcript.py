"""A session's whole conversation, whatever its model is shown of it."""

from trouper.actors.agent.state import SessionState
from trouper.actors.kernel.behavior import Fact
from trouper.bus.address import Address
from trouper.bus.bus import Bus
from trouper.providers.messages import Message


async def transcript(bus: Bus, address: Address) -> list[Message]:
    state = SessionState(result_chars=None)
    async for committed in bus.journal.read(address):
        for record in committed.entry.records:
            state.apply(Fact.of(record))
    return state.messages
