"""Hosting budgets' accounts for the scripts of one process, since there may be no worker to do it."""

import asyncio
import time
from collections.abc import Iterable
from typing import Self

from trouper.actors.budgets.account import ACCOUNTS, Account
from trouper.actors.kernel.host import Host
from trouper.actors.kernel.visit import Visit
from trouper.bus.address import Address
from trouper.loops import cancel


class _Teller:
    """The errand of keeping one account for as long as runs here wait for it, or it has a move to make."""

    def __init__(self, host: Host, address: Address) -> None:
        self.waiting = 0
        self.is_calm = asyncio.Event()  # It has finished, or has a run that keeps the process alive.
        self._host = host
        self._address = address
        self._visit: Visit | None = None
        self._has_news = True

    def stir(self) -> None:
        self._has_news = True
        (self.is_calm.set if self.waiting else self.is_calm.clear)()
        if self._visit:
            self._visit.stir()

    async def work(self) -> None:
        try:
            while self._has_news:
                self._has_news = False
                self._visit = _Call(self._host, ACCOUNTS, self._address, None, self)
                await self._host.visit(self._visit)
        finally:
            self.is_calm.set()

    def mail(self, account: Account) -> None:
        return None

    def is_over(self, account: Account) -> bool:
        return not (self.waiting or account.is_due(time.time()))

    def watch(self, account: Account) -> None:
        pass


class _Call(Visit):
    async def _defer(self) -> None:
        """The owner reads the mail, so only a run that waits need see to it that there still is one."""
        if isinstance(self._errand, _Teller) and self._errand.waiting:
            await super()._defer()
        else:
            self.leave()


class Tellers:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._at_work: dict[Address, tuple[_Teller, asyncio.Task[None]]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(task for _, task in self._at_work.values())

    def stir(self, address: Address) -> tuple[_Teller, asyncio.Task[None]]:
        """The account has mail. If it cannot be read now, it is kept, and the next run to wait hears why."""
        if address not in self._at_work or self._at_work[address][1].done():
            teller = _Teller(self._host, address)
            self._at_work[address] = teller, (task := asyncio.create_task(teller.work()))
            task.add_done_callback(lambda _: self._forget(address, task))
        self._at_work[address][0].stir()
        return self._at_work[address]

    def _forget(self, address: Address, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()
        if address in self._at_work and self._at_work[address][1] is task:
            del self._at_work[address]

    async def attend(self, address: Address) -> None:
        """Until cancelled."""
        teller, task = self.stir(address)
        teller.waiting += 1
        teller.stir()
        try:
            await asyncio.shield(task)
        finally:
            teller.waiting -= 1
            teller.stir()

    async def calm(self, addresses: Iterable[Address]) -> None:
        """A process that ends in the middle of a visit would make the next one wait to take over."""
        for teller, _ in [self._at_work[each] for each in addresses if each in self._at_work]:
            await teller.is_calm.wait()
