"""Deciding what may go, and deleting it. An actor's journal goes whole or not at all, behind a fenced tombstone."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field

from cachetools import LRUCache

from trouper.actors.budgets.account import ends_with_its_runs
from trouper.actors.custom.behavior import Received
from trouper.actors.kernel.dead import DeadLetter
from trouper.actors.kernel.parking import all_parked
from trouper.actors.subscriptions import is_delivery
from trouper.bus.address import SYSTEM, Address
from trouper.bus.bus import Bus
from trouper.bus.journal import TOMBSTONE, Committed, Entry, Fenced
from trouper.bus.orphans import sweep
from trouper.errors import StoreFull, Unreadable
from trouper.loops import each_of
from trouper.runtime import groups
from trouper.runtime.pruning.contents import Contents
from trouper.values import digest

log = logging.getLogger("trouper")
_EVERYONE = Address("*", "*")
_AT_ONCE = 16
_USAGE_LAG = 2  # A cluster takes a moment to notice that there is room.


@dataclass(slots=True)
class Pruned:
    runs: int = 0
    groups: int = 0
    bytes: int = 0
    before: float = field(default=0, compare=False)
    held_back_by: list[str] = field(default_factory=list)
    """Subscriptions that have yet to read some of what was old enough."""


class _Pruner:
    def __init__(self, bus: Bus, cutoff: float, dry_run: bool) -> None:
        self.pruned = Pruned(before=cutoff)
        self._bus = bus
        self._cutoff = cutoff
        self._dry_run = dry_run
        self._spared: set[Address | str] = set()  # What has gone, though a dry run has left it there.
        self._has_deferred = self._has_pruned = self._is_full = False

    async def run(self) -> None:
        self._watches = await self._bus.watches.all()
        while True:  # What a run refers to can go only after it, and may have been looked at before.
            self._has_deferred = self._has_pruned = self._is_full = False
            await self._prune_groups()
            await each_of(self._old_actors(), self._prune_actor, _AT_ONCE)
            if not ((self._has_deferred or self._is_full) and self._has_pruned):
                break
            await asyncio.sleep(_USAGE_LAG if self._is_full else 0)
        if not self._dry_run:
            await sweep(self._bus, self._cutoff)
            async for _ in all_parked(self._bus):
                pass
        if self._is_full:
            raise StoreFull("The store is too full even to prune all that has ended. Raise the broker's limit.")

    async def _prune_groups(self) -> None:
        try:
            async for topic in groups.prune(self._bus, self._cutoff, dry_run=self._dry_run):
                self.pruned.groups += topic not in self._spared
                self._spared.add(topic)
        except StoreFull:
            self._is_full = True

    async def _old_actors(self) -> AsyncIterator[Address]:
        """Each that has an old entry. On the way, system actors lose the old entries that a snapshot stands in for."""
        journal, seen = self._bus.journal, LRUCache[Address, None](10_000)
        end, last_old = await journal.end(), dict[Address, int]()
        async with aclosing(journal.replay(_EVERYONE, 0)) as entries:
            async for address, seq, entry, _, stored_at, _ in entries:
                if stored_at >= self._cutoff or seq > end:
                    break
                if address.name.startswith(SYSTEM) and not ends_with_its_runs(address):
                    last_old[address] = entry.base
                elif not (entry.is_tombstone or address in seen or address in self._spared):
                    seen[address] = None
                    yield address
        for address, base in last_old.items():
            if base and self._is_read(base):
                await self._forget_until(address, base)

    async def _forget_until(self, address: Address, last: int) -> None:
        async with aclosing(self._bus.journal.read(address)) as entries:
            async for committed in entries:
                if committed.seq > last or self._dry_run:
                    break
                await self._bus.journal.forget([committed.seq])

    async def _prune_actor(self, address: Address) -> None:
        journal = self._bus.journal
        try:
            head = await journal.head(address)
            if head.entry.is_tombstone:  # Another has just pruned it, or was cut short.
                await self._forget_until(address, head.entry.base)
                return
            contents = await self._prunable(head)
        except Unreadable as error:
            log.warning("Not pruned: %s", error)
            return
        if contents and (self._dry_run or await self._bury(head, contents)):
            if self._dry_run:
                self._spared.add(address)
            self._has_pruned = True
            self.pruned.runs += len(contents.runs)
            self.pruned.bytes += contents.size

    async def _prunable(self, head: Committed) -> Contents | None:
        address, contents = head.address, Contents()
        if head.stored_at >= self._cutoff or head.entry.owned or head.entry.anchor:
            return None
        async with aclosing(self._bus.journal.read(address)) as entries:
            async for committed in entries:
                if committed.seq > head.seq:
                    return None
                contents.add(committed)
                if contents.types[Received.type] and not is_delivery(address):
                    return None  # A user's actor never ends: its journal is its state.
        if not contents.is_finished or not self._is_read(head.seq):
            return None
        for topic in contents.topics:
            if await self._bus.notes.get(DeadLetter, topic):
                return None
        for topic in contents.groups_in_need() - self._spared:
            if await groups.is_kept(self._bus, topic):
                return None
        for keeper in contents.keepers - self._spared:
            if not await self._is_pruned_since(keeper, head.seq):
                self._has_deferred = True
                return None
        may_have_tasks = address.session is not None or not all(contents.ended.values())
        return None if may_have_tasks and await self._bus.mailboxes.has_tasks(address, head.entry.cursors) else contents

    def _is_read(self, seq: int) -> bool:
        behind = [each.name for each in self._watches if each.done_until < seq]
        self.pruned.held_back_by = sorted({*self.pruned.held_back_by, *behind})
        return not behind

    async def _is_pruned_since(self, address: Address, seq: int) -> bool:
        async with aclosing(self._bus.journal.read(address)) as entries:
            first = await anext(entries, None)
        return first is None or (first.entry.is_tombstone and first.seq > seq)

    async def _bury(self, head: Committed, contents: Contents) -> bool:
        """The tombstone comes first. If the actor has woken since it was read, that fails and nothing is deleted."""
        address, ids = head.address, sorted(contents.pruned_before | set(map(digest, contents.runs)))
        tombstone = Entry(TOMBSTONE, head.stored_at, False, None, head.entry.cursors, [], None)
        tombstone = tombstone._replace(base=head.seq, origin=head.seq, snapshot={"runs": ids})
        try:
            await self._bus.journal.append(address, tombstone, head.seq, patient=False)
        except Fenced:
            return False
        except StoreFull:
            self._is_full = True
            # A lone run's ending keeps its id taken by itself, so what came before can go, and make room.
            if len(ids) <= 1 and not contents.pruned_before and contents.last_ending:
                await self._delete(contents, slice(contents.last_ending))
                self._has_pruned = True
            return False
        await self._delete(contents, slice(None))
        return True

    async def _delete(self, contents: Contents, entries: slice) -> None:
        await self._bus.journal.forget(contents.seqs[entries])
        for blob in filter(None, contents.blobs[entries]):
            await self._bus.blobs.delete(blob)


async def prune(bus: Bus, older_than: float, *, dry_run: bool = False) -> Pruned:
    pruner = _Pruner(bus, time.time() - older_than, dry_run)
    await pruner.run()
    return pruner.pruned
