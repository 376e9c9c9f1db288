"""Answering requests for approval. The first answer in the actor's control lane is the one that stands."""

import getpass
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from trouper.actors.agent import facts
from trouper.actors.agent.approvals import DECIDE, Verdict
from trouper.actors.tools.person import question_in
from trouper.bus.address import Address, new_id
from trouper.bus.bus import Bus
from trouper.bus.lanes import CONTROL
from trouper.bus.mail import Letter, Mail
from trouper.errors import Conflict, NotFound, UsageError, explain
from trouper.runtime import summary
from trouper.runtime.patience import patience
from trouper.runtime.run import Run
from trouper.runtime.summary import Approval
from trouper.schemas import checker
from trouper.values import storable


async def unread_answers(bus: Bus, address: Address) -> dict[str, str]:
    """For each request that has an answer in the mailbox, the id of its first."""
    answers: dict[str, str] = {}
    async for stored in bus.mailboxes.waiting(address, CONTROL):
        mail, _ = await bus.mailboxes.open(stored)
        if mail.kind == DECIDE:
            answers.setdefault(mail.body["request_id"], mail.id)
    return answers


async def waiting(bus: Bus, user: str | None, labels: Mapping[str, str]) -> list[Approval]:
    requests: list[Approval] = []
    for run in reversed(await summary.newest(bus, Address("*", "*"), ("waiting", "paused"), None)):
        if run.approvals and user in (None, run.user) and labels.items() <= run.labels.items():
            answered = await unread_answers(bus, Address.of_run(run.id))
            requests += [e for e in run.approvals.values() if e.id not in answered and not _has_expired(e.expires)]
    return requests


def _has_expired(expires: float | None) -> bool:
    return expires is not None and expires <= time.time()


async def decide(bus: Bus, id: str, by: str | None, *, as_result: bool = False, **fields: Any) -> None:
    try:
        verdict = Verdict(request_id=id, by=by or _login(), **storable(fields, "The decision"))
    except ValidationError as error:
        raise UsageError(f"The decision is not valid. {explain(error)}") from None
    async with patience(bus):
        await _decide(bus, verdict, as_result)


def _login() -> str | None:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return None


async def _decide(bus: Bus, verdict: Verdict, as_result: bool) -> None:
    id, mail = verdict.request_id, Mail(DECIDE, new_id(), verdict.model_dump())
    try:
        run = Run(bus, id.rpartition("/")[0], "")
    except UsageError:
        raise _unknown(id) from None
    asked, settled_by = await _standing(bus, run, id)
    if settled_by is None:
        if verdict.answer is not None and not as_result and question_in(asked.tool, asked.arguments) is None:
            raise UsageError(
                f"The request {id} is no question, but a call of {asked.tool}. Approve it or deny it. "
                "To give its result in place of making it, add `as_result=True`, or `--as-result`."
            )
        check_edit(asked, verdict.arguments)
        await bus.mailboxes.post(Letter(run.address, CONTROL, mail))
        _, settled_by = await _standing(bus, run, id)
    if settled_by != mail.id:
        raise Conflict(f"The request {id} has already been settled, or has expired.")


def check_edit(asked: facts.ApprovalAsked, arguments: dict[str, Any] | None) -> None:
    if arguments is not None and asked.parameters and (problem := checker(asked.parameters, asked.tool)(arguments)):
        raise UsageError(f"These arguments do not fit {asked.tool} ({problem}). They replace all the model's.")


async def _standing(bus: Bus, run: Run, id: str) -> tuple[facts.ApprovalAsked, str | None]:
    """With the id of the answer that stands, or "" if the run stopped, or the time ran out, without one."""
    unread = await unread_answers(bus, run.address)  # First: mail leaves only once the journal has it.
    events = iter(await run.events())
    if (data := next((each.data for each in events if each.data.get("request_id") == id), None)) is None:
        raise _unknown(id)
    asked = facts.ApprovalAsked(run_id=run.id, **data)
    for later in events:
        if later.data.get("id") == asked.id:
            return asked, str(later.data["decision_id"]) if later.type == facts.ApprovalGiven.type else ""
    return asked, unread.get(id, "" if _has_expired(asked.expires) else None)


def _unknown(id: str) -> NotFound:
    return NotFound(f"There is no approval request {id}. `trouper approvals list` shows them.")
