"""Answering requests for approval. The first answer in the actor's control lane is the one that stands."""

from trouper.actors.agent import facts
from trouper.actors.agent.calls import DECIDE, Verdict
from trouper.bus.address import Address, new_id
from trouper.bus.bus import Bus
from trouper.bus.lanes import CONTROL
from trouper.bus.mail import Letter, Mail
from trouper.errors import Conflict, NotFound, UsageError
from trouper.runtime.run import Run


async def unread_answers(bus: Bus, address: Address) -> dict[str, str]:
    """For each request that has an answer in the mailbox, the id of its first."""
    answers: dict[str, str] = {}
    async for stored in bus.mailboxes.waiting(address, CONTROL):
        mail, _ = await bus.mailboxes.open(stored)
        if mail.kind == DECIDE:
            answers.setdefault(mail.body["request_id"], mail.id)
    return answers


async def decide(bus: Bus, verdict: Verdict) -> None:
    id, mail = verdict.request_id, Mail(DECIDE, new_id(), verdict.model_dump())
    try:
        run = Run(bus, id.rpartition("/")[0], "")
    except UsageError:
        raise _unknown(id) from None
    if await _settled_by(bus, run, id) is None:
        await bus.mailboxes.post(Letter(run.address, CONTROL, mail))
    if await _settled_by(bus, run, id) != mail.id:
        raise Conflict(f"The request {id} has already been settled.")


async def _settled_by(bus: Bus, run: Run, id: str) -> str | None:
    """The id of the answer that stands, or "" if the run stopped without one."""
    unread = await unread_answers(bus, run.address)  # First: mail leaves only once the journal has it.
    events = iter(await run.events())
    asked = next((each for each in events if each.data.get("request_id") == id), None)
    if asked is None:
        raise _unknown(id)
    for later in events:
        if later.data.get("id") == asked.data["id"]:
            return str(later.data["decision_id"]) if later.type == facts.ApprovalGiven.type else ""
    return unread.get(id)


def _unknown(id: str) -> NotFound:
    return NotFound(f"There is no approval request {id}. `trouper approvals list` shows them.")
