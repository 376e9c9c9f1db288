"""Looking at budgets, and raising them."""

import time
from dataclasses import dataclass

from trouper.actors.budgets import account
from trouper.actors.budgets.account import ACCOUNTS, Account
from trouper.actors.budgets.budget import Amount, Budget, scope_of
from trouper.actors.budgets.facts import RAISE
from trouper.bus.address import new_id
from trouper.bus.bus import Bus
from trouper.errors import NotFound, UsageError
from trouper.loops import each_of
from trouper.runtime.peeking import addresses, peek


@dataclass(frozen=True, slots=True)
class BudgetInfo:
    id: str
    cap: Amount
    spent: Amount
    """In this period, or this window."""
    held: Amount
    """For calls in flight."""
    renews: float | None
    waiting: int
    parked: int


async def listed(bus: Bus) -> list[BudgetInfo]:
    """Those of single runs are as many as the runs, and are left out."""
    ids = [id for each in await addresses(bus, ACCOUNTS) if scope_of(id := each.session or "") != "run"]
    found: dict[str, BudgetInfo | None] = dict.fromkeys(ids)

    async def look(id: str) -> None:
        found[id] = await _find(bus, id)

    await each_of(ids, look, 16)
    return [*filter(None, found.values())]


async def one(bus: Bus, id: str) -> BudgetInfo:
    if info := await _find(bus, id):
        return info
    raise NotFound(f"There is no budget {id}. `trouper budgets list` shows those that have been used.")


async def raise_to(bus: Bus, id: str, usd: float | None, tokens: int | None, requests: int | None) -> BudgetInfo:
    if usd is None and tokens is None and requests is None:
        raise UsageError("Give the new cap: --usd, --tokens or --requests.")
    cap, known = Budget(usd=usd, tokens=tokens, requests=requests).cap, await one(bus, id)
    if strays := cap.keys() - known.cap.keys():
        raise UsageError(f"The budget {id} caps {' and '.join(known.cap)}, and not {min(strays)}.")
    await bus.mailboxes.post(account.letter(id, RAISE, new_id(), cap))
    raised = await one(bus, id)
    if low := next((metric for metric in cap if cap[metric] < raised.cap[metric]), None):
        raise UsageError(f"The code gives {id} {account.shown(low, raised.cap[low])}, and that is now its cap.")
    return raised


async def _find(bus: Bus, id: str) -> BudgetInfo | None:
    seen = await peek(bus, ACCOUNTS, account.address_of(id))
    if not (isinstance(seen, Account) and seen.terms):
        return None
    for fact in seen.renew(time.time()):
        seen.apply(fact)
    cap, meter = seen.cap(seen.terms), seen.meter
    spent, held = ({metric: amount[metric] for metric in cap} for amount in (meter.spent, meter.held))
    return BudgetInfo(id, cap, spent, held, meter.renews_at(), len(seen.lines) - seen.lines.parked, seen.lines.parked)
