"""Asking an actor, and hearing its answer even across a lost connection."""

from contextlib import aclosing
from typing import Any

from trouper.actors.custom.actor import Actor, handlers_of, mail_for
from trouper.actors.custom.behavior import Failed, Handled
from trouper.bus.address import Address, new_id
from trouper.bus.bus import Bus
from trouper.bus.lanes import TASK
from trouper.bus.mail import Letter
from trouper.errors import ActorError
from trouper.values import typed


async def ask(bus: Bus, actor: type[Actor] | str, address: Address, message: object) -> Any:
    id = new_id()
    await bus.room.check()
    async with bus.replies.expect(id) as expected:
        await bus.mailboxes.post(Letter(address, TASK, mail_for(actor, message, id, expected.subject)))
        while (answer := await expected.next()) is None:
            if answer := await _journaled(bus, address, id):
                break
    if answer.get("error") is not None:
        raise ActorError(f"{address} could not handle {type(message).__name__}. {answer['error']}")
    if isinstance(actor, str):
        return answer["output"]
    return typed(handlers_of(actor)[type(message).__name__].answer_type, answer["output"])


async def _journaled(bus: Bus, address: Address, id: str) -> dict[str, Any] | None:
    async with aclosing(bus.events.stored(address)) as events:
        async for event in events:
            if event.type in (Handled.type, Failed.type) and event.data["id"] == id:
                return {"output": event.data.get("answer"), "error": event.data.get("error")}
    return None
