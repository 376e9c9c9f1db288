"""Answering a request for approval, and learning whether that answer was the one that stood."""

from trouper.actors.agent import facts
from trouper.actors.agent.calls import Verdict
from trouper.actors.agent.task import DECIDE
from trouper.bus.address import new_id
from trouper.bus.bus import Bus
from trouper.bus.lanes import CONTROL
from trouper.bus.mail import Letter, Mail
from trouper.errors import Conflict, NotFound, UsageError
from trouper.loops import within
from trouper.runtime.patience import patience
from trouper.runtime.run import Run

_WAIT = 5


async def decide(bus: Bus, verdict: Verdict) -> None:
    id, mail = verdict.request_id, Mail(DECIDE, new_id(), verdict.model_dump())
    try:
        run = Run(bus, id.rpartition("/")[0], "")
        events = await run.events()
        asked = next(each for each in events if each.data.get("request_id") == id)
    except (UsageError, StopIteration):
        raise NotFound(f"There is no approval request {id}. `trouper approvals list` shows them.") from None
    settled = Conflict(f"The request {id} has already been settled.")
    if any(each.cursor > asked.cursor and each.data.get("id") == asked.data["id"] for each in events):
        raise settled
    async with patience(bus):
        await bus.mailboxes.post(Letter(run.address, CONTROL, mail))

    async def see_which_stood() -> None:
        async for event in run.stream(asked.cursor):
            if event.type == facts.ApprovalGiven.type and event.data["request_id"] == id:
                if event.data["decision_id"] == mail.id:
                    return
                break
        raise settled

    if await bus.roster.is_hosted(run.address.name):
        await within(_WAIT, see_which_stood())
