"""An actor's time on one worker: win it, step it until it has nothing to do, and let it go."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from trouper.actors.kernel.behavior import Kind, Refuse, TakenOver
from trouper.actors.kernel.dead import MailRefused
from trouper.actors.kernel.effects import Effects, current_bus
from trouper.actors.kernel.inbox import Inbox
from trouper.actors.kernel.ledger import Draft, Ledger
from trouper.actors.kernel.suspicion import Suspicion
from trouper.bus.address import Address
from trouper.bus.events import cursor_at
from trouper.bus.journal import Committed, Entry, Fenced
from trouper.bus.lanes import CONTROL, TASK, WORK
from trouper.bus.mail import WAKE, Position
from trouper.bus.roster import Answer, Offer
from trouper.errors import UsageError
from trouper.loops import within

if TYPE_CHECKING:
    from trouper.actors.kernel.host import Host

log = logging.getLogger("trouper")


class Activation:
    def __init__(self, host: "Host", kind: Kind, address: Address, deps: object) -> None:
        self.host = host
        self.bus = host.bus
        self.kind = kind
        self.address = address
        self._deps = deps
        self.inbox = Inbox(host.bus, address)
        self.inbox.unchecked.add(CONTROL)  # A cancel must not lose the race against the task that it names.
        self.owning = False
        self.is_busy = False  # It has effects whose outcomes are not yet recorded.
        self.is_taking_over = False
        self.gone = asyncio.Event()
        self._stirred = asyncio.Event()
        self._effects = Effects(self.stir)
        self._guard: Position | None = None  # A timer that stands in for the anchor when there is no mail to be one.

    def stir(self) -> None:
        self._stirred.set()

    async def live(self) -> None:
        current_bus.set(self.bus)
        while head := await self._contend():
            try:
                await self._serve(head)
            except Fenced:
                self._guard = None
                if lost := ", ".join(self._effects.unrecorded()):
                    log.warning(
                        "%s was taken over while this worker was silent, and these will not be recorded: %s. "
                        "If a tool blocks the event loop, make it a plain `def`, which runs in a thread.",
                        self.address,
                        lost,
                    )
            finally:
                self.owning = self.is_busy = False
                self.host.quarantine.look(self)
                await self._effects.abandon()

    async def _contend(self) -> Committed | None:
        """The journal's head once there is no live owner, or None once there is no reason to be here."""
        host, inbox = self.host, self.inbox
        suspicion = Suspicion(self.bus.connection, host.timing)
        while self._is_needed():
            head = await self._read_head()
            await inbox.settle(head.entry)
            if not self._is_needed():
                break
            if head.entry.owner is None or head.entry.owner == host.id:
                return head
            self.is_taking_over = True
            probed, tickets = time.monotonic(), list(inbox.tickets.values())
            answer = await self.bus.roster.offer(head.entry.owner, Offer(self.address, tickets), host.timing.beat)
            if answer is Answer.TAKEN:
                for ticket in tickets:
                    inbox.forget(ticket.position)
                await self._defer()
            elif answer is Answer.DISOWNED or suspicion.is_dead(answer, head.seq):
                return head
            else:
                await asyncio.sleep(probed + host.timing.beat - time.monotonic())
        return None

    async def _serve(self, head: Committed) -> None:
        ledger = await self.host.ledger(self.kind, head, self._deps)
        self.owning = True
        self.inbox.note_fullness(ledger.behavior.is_full())
        draft = Draft(ledger)
        if previous := ledger.head.entry.owner:
            if outbox := ledger.head.entry.outbox:
                await self.bus.mailboxes.send(self.address, outbox, ledger.head.seq)
            draft.add([TakenOver(actor=str(self.address), previous=previous, worker=self.host.id)])
            draft.add(ledger.behavior.recover())
        while True:
            self._stirred.clear()
            await self._decide(ledger, draft)
            await self._commit(ledger, draft)
            if not (any(draft.outbox) or self.inbox.has_mail(ledger.head.entry)):
                if not (ledger.head.entry.owned or self._is_held_back(ledger, draft)):
                    break
                await self._rest(ledger, draft.now)
            draft = Draft(ledger)
        await self.inbox.give_all_back()  # The anchor, if this worker leaves work for another.
        self.host.shelve(ledger)

    async def _decide(self, ledger: Ledger, draft: Draft) -> None:
        behavior = ledger.behavior
        for fact in behavior.progress():
            await self.bus.events.announce(self.address, fact.record(), draft.now, ledger.cursor, ledger.cursor)
        for decisions in self._effects.collect():
            draft.add(decisions)
        self.inbox.note_fullness(behavior.is_full())
        if self.inbox.has_mail(ledger.head.entry):
            async for position, stored in self.inbox.read(ledger.head.entry, self._open_lanes(ledger)):
                draft.take(position)
                mail, fault = await self.bus.mailboxes.open(stored)
                if fault:
                    draft.add([Refuse(mail, UsageError(fault))], stored)
                elif mail.kind == WAKE:
                    if mail.body["at"] == draft.timer:
                        draft.timer = None  # It may have come early, by this worker's clock.
                else:
                    await ledger.prepare(self.bus.journal, mail)
                    if screening := behavior.screen(mail):
                        draft.add(await screening)
                    else:
                        draft.add(behavior.receive(mail, draft.now), stored)
        while await self._hand_in(ledger, draft) or self._advance(ledger, draft):
            pass
        self.is_busy |= bool(draft.orders)
        self.is_taking_over = False
        self.inbox.note_fullness(behavior.is_full())

    async def _commit(self, ledger: Ledger, draft: Draft) -> None:
        """The order of these writes is the design. Each comment says what a crash there would do."""
        behavior, mailboxes = ledger.behavior, self.bus.mailboxes
        owned = bool(self._effects or draft.orders or any(draft.outbox)) or self._stays(ledger)
        unfinished = owned or behavior.is_due(draft.now)
        anchor = self._anchor(ledger, draft) if unfinished else None
        entry = draft.entry(self.host.id, owned=owned, anchor=anchor)
        patient = ledger.head.entry.owner == self.host.id  # Until then nothing is at stake, and a full store refuses.

        # A crash after either leaves a wake-up for an actor that has no use for it.
        if unfinished and not anchor and not self._guard:
            at = draft.now + self.host.timing.lease
            self._guard = await mailboxes.wake(self.address, behavior.lane(), at, patient=patient)
        if entry and not unfinished and (deadline := behavior.deadline(draft.now)) and deadline != entry.timer:
            await mailboxes.wake(self.address, behavior.lane(), deadline)
            entry = entry._replace(timer=deadline)

        if entry:
            await self._append(ledger, entry, patient)  # Before this, a crash only causes a redelivery.
        for order in draft.orders:  # From here on, a crash leaves these effects in doubt.
            self._effects.carry_out(order)
        self.is_busy = bool(self._effects)
        self.host.quarantine.look(self)
        if entry and entry.outbox:
            await mailboxes.send(self.address, entry.outbox, ledger.head.seq)  # The next owner sends it again.
        await self._settle(ledger, draft)  # Last, so that the anchor outlives all of the above.
        if not unfinished and self._guard:
            guard, self._guard = self._guard, None
            await mailboxes.remove(guard)

    def _anchor(self, ledger: Ledger, draft: Draft) -> Position | None:
        """The same as before, else mail just taken: any older message may have been acknowledged by anyone."""
        held = (position for position in draft.taken if position in self.inbox.tickets)
        return ledger.head.entry.anchor or next(held, None) or next(iter(draft.taken), None)

    async def _append(self, ledger: Ledger, entry: Entry, patient: bool) -> None:
        began, previous = time.monotonic(), ledger.cursor
        await _told(ledger, "before", entry)
        try:
            committed = await self.bus.journal.append(self.address, entry, ledger.head.seq, patient=patient)
        except Exception:
            await _told(ledger, "error", entry)
            raise
        await _told(ledger, "after", entry)
        ledger.move_to(committed)
        for index, record in enumerate(entry.records):
            cursor = cursor_at(committed.seq, index)
            await self.bus.events.announce(self.address, record, entry.time, cursor, previous)
            previous = cursor
        # An acknowledgement this late may have waited out a freeze, and a takeover with it.
        slow = time.monotonic() - began > self.host.timing.beat
        if slow and (await self.bus.journal.head(self.address)).seq != committed.seq:
            raise Fenced

    async def _rest(self, ledger: Ledger, now: float) -> None:
        if (deadline := ledger.behavior.deadline(now)) is None:
            await self._stirred.wait()
        else:
            await within(deadline - time.time(), self._stirred.wait())

    # A visit, which is a script hosting its own session, differs in these.

    def _is_needed(self) -> bool:
        return bool(self.inbox.tickets) and not self.host.draining

    async def _read_head(self) -> Committed:
        return await self.bus.journal.head(self.address)

    async def _defer(self) -> None:
        """A live owner has taken the tickets."""

    def _open_lanes(self, ledger: Ledger) -> tuple[str, ...]:
        if self.host.draining:
            return (CONTROL,)
        return (CONTROL, WORK) if ledger.behavior.is_full() else (CONTROL, WORK, TASK)

    async def _hand_in(self, ledger: Ledger, draft: Draft) -> bool:
        return False

    def _advance(self, ledger: Ledger, draft: Draft) -> bool:
        return self._may_advance(ledger, draft.now) and draft.add(ledger.behavior.advance(draft.now))

    def _may_advance(self, ledger: Ledger, now: float) -> bool:
        return not self.host.draining and self.host.quarantine.admits(self, ledger.behavior, now)

    def _is_held_back(self, ledger: Ledger, draft: Draft) -> bool:
        """By the quarantine, which stirs it when it may go on."""
        return not self.host.draining and ledger.behavior.is_due(draft.now)

    def _stays(self, ledger: Ledger) -> bool:
        """Whether to remain the owner even with nothing in flight."""
        return False

    async def _settle(self, ledger: Ledger, draft: Draft) -> None:
        await self.inbox.settle(ledger.head.entry)
        self.host.recount(self)
        if trouble := ledger.behavior.trouble():
            self.host.note_trouble(self.kind.name, *trouble)
        for type, _, data in draft.records if draft.outbox.notes else ():
            if type == MailRefused.type:
                log.warning("%s has a dead letter, %s. %s", self.address, data["dead_letter"], data["error"])


async def _told(ledger: Ledger, when: str, entry: Entry) -> None:
    if hearing := ledger.behavior.on_commit(when, entry.records):
        await hearing
