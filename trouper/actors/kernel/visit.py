"""A script hosting one actor for as long as it needs to, without pulling from any queue."""

import asyncio
from typing import TYPE_CHECKING, Any, Protocol

from trouper.actors.kernel.activation import Activation
from trouper.actors.kernel.behavior import Decisions, Kind, Refuse
from trouper.actors.kernel.ledger import Draft, Ledger
from trouper.bus.address import Address
from trouper.bus.journal import Committed, blank
from trouper.bus.lanes import CONTROL, TASK, WORK, WORK_LANES
from trouper.bus.mail import Mail, Position

if TYPE_CHECKING:
    from trouper.actors.kernel.host import Host

_RECHECK = 5.0


class Errand(Protocol):
    """What a visit is for."""

    def mail(self, behavior: Any) -> Mail | None:
        """What to hand the actor, if anything. Asked until it gives a task, and again after a takeover."""

    def is_over(self, behavior: Any) -> bool: ...

    def watch(self, behavior: Any) -> None:
        """Sees each state once it is committed."""


class Visit(Activation):
    """Pass `is_new` only for an address that nobody else can know yet. It saves the first reads."""

    def __init__(
        self,
        host: "Host",
        kind: Kind,
        address: Address,
        deps: object,
        errand: Errand,
        *,
        is_new: bool = False,
    ) -> None:
        super().__init__(host, kind, address, deps)
        self.has_delivered = False  # The errand's mail may be in the journal.
        self._errand = errand
        self._pause = 0.01
        self._is_new = is_new
        self._has_looked = self._has_handed_in = self.has_left = False
        self._refusal: Exception | None = None
        self._unticketed: set[Position] = set()

    async def live(self) -> None:
        bells = await self.bus.mailboxes.listen(self.address, self._ring, self._ring)
        self._recheck = asyncio.get_running_loop().call_later(_RECHECK, self._look_unrung)
        try:
            await super().live()
        finally:
            self._recheck.cancel()
            await bells.close()
        if self._refusal:
            raise self._refusal

    def leave(self) -> None:
        """Start nothing more, and end once what is in flight is recorded."""
        self.has_left = True
        self.stir()

    def _ring(self, *lanes: str) -> None:
        self.inbox.unchecked.update(lanes or (CONTROL, *WORK_LANES))
        self.stir()

    def _look_unrung(self) -> None:
        """A bell comes at most once, so look now and then without one."""
        self._ring()
        self._recheck = asyncio.get_running_loop().call_later(_RECHECK, self._look_unrung)

    def _is_needed(self) -> bool:
        return not self.has_left

    async def _read_head(self) -> Committed:
        self.inbox.unchecked = set() if self._is_new else {CONTROL}
        return blank(self.address) if self._is_new else await super()._read_head()

    async def _defer(self) -> None:
        await asyncio.sleep(self._pause)
        self._pause = min(1.5 * self._pause, 0.5)

    async def _serve(self, head: Committed) -> None:
        self._has_handed_in = False
        self._has_looked, self._is_new = self._is_new, False
        self._unticketed = {head.entry.anchor} if head.entry.anchor else set()
        await super()._serve(head)
        self.has_left = True

    async def _decide(self, ledger: Ledger, draft: Draft) -> None:
        if not self._has_looked:  # For answers that came while nobody was here.
            self._has_looked = True
            self.inbox.unchecked.add(ledger.behavior.lane())
        await super()._decide(ledger, draft)

    def _open_lanes(self, ledger: Ledger) -> tuple[str, ...]:
        return (CONTROL, WORK)

    async def _hand_in(self, ledger: Ledger, draft: Draft) -> bool:
        behavior = ledger.behavior
        if self._has_handed_in or self.has_left or not (mail := self._errand.mail(behavior)):
            return False
        if mail.kind == TASK:
            self._has_handed_in = self.has_delivered = True
        await ledger.prepare(self.bus.journal, mail)
        screening = behavior.screen(mail)
        draft.add(self._unless_refused(await screening if screening else behavior.receive(mail, draft.now)))
        return True

    def _unless_refused(self, decisions: Decisions) -> Decisions:
        """The sender is right here, so it gets an error and there is no dead letter."""
        for decision in decisions:
            if isinstance(decision, Refuse):
                self._refusal = decision.error
                return
            yield decision

    def _may_advance(self, ledger: Ledger, now: float) -> bool:
        return self._stays(ledger)

    def _is_held_back(self, ledger: Ledger, draft: Draft) -> bool:
        return False

    def _stays(self, ledger: Ledger) -> bool:
        return not (self.has_left or self._refusal or self._errand.is_over(ledger.behavior))

    async def _settle(self, ledger: Ledger, draft: Draft) -> None:
        """There may be no worker to acknowledge what was read without a ticket, so it is deleted here."""
        self._unticketed.update(draft.taken)
        self._unticketed -= self.inbox.tickets.keys()
        await self.inbox.settle(ledger.head.entry)
        self._errand.watch(ledger.behavior)
        for position in self._unticketed - {ledger.head.entry.anchor}:
            self._unticketed.remove(position)
            await self.bus.mailboxes.remove(position)
