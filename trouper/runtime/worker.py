"""`Worker`: hosts agents, toolsets and actors, and takes their work from the broker."""

import asyncio
import inspect
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self, TypeAlias, Unpack

from trouper.actors.agent.spec import AgentSpec
from trouper.actors.custom.actor import Actor
from trouper.actors.custom.behavior import ActorKind
from trouper.actors.kernel.behavior import Kind
from trouper.actors.kernel.host import Host
from trouper.actors.kernel.intake import Intake
from trouper.actors.tools.executor import wait_for_unstoppable
from trouper.actors.tools.toolset import Toolset
from trouper.bus.roster import WorkerInfo
from trouper.errors import UsageError
from trouper.loops import cancel, within
from trouper.runtime.broker import open_bus
from trouper.runtime.settings import BrokerOptions, Settings, Urls
from trouper.values import accepts

log = logging.getLogger("trouper")
Hostable: TypeAlias = AgentSpec | Toolset | type[Actor]


def kind_of(thing: object) -> Kind | None:
    if isinstance(thing, type) and issubclass(thing, Actor):
        return ActorKind(thing)
    return thing if isinstance(thing, AgentSpec | Toolset) else None


class Worker:
    """Works while its `async with` block lasts, and drains on leaving it.

    It changes no signal handler, loop policy or collector setting, so it can live inside any application.

    Args:
        hosted: agents, toolsets and `Actor` classes.
        lifespan: makes an async context manager, whose value tools get as `ctx.deps`.
        concurrency: how many actors may be at work at once.
        drain_timeout: how long calls in flight get to finish. After that they count as crashed.
    """

    def __init__(
        self,
        *hosted: Hostable,
        lifespan: Callable[[], Any] | None = None,
        concurrency: int | None = None,
        drain_timeout: float | None = None,
        url: Urls | None = None,
        **options: Unpack[BrokerOptions],
    ) -> None:
        self.kinds: dict[str, Kind] = {}
        for thing in {id(each): each for each in hosted}.values():
            if (kind := kind_of(thing)) is None:
                raise UsageError(f"A worker hosts agents, toolsets and Actor classes, not {thing!r:.80}.")
            if self.kinds.setdefault(kind.name, kind) is not kind:
                raise UsageError(f"Two things are named {kind.name!r}. Names are addresses: rename one.")
        if not self.kinds:
            raise UsageError("A worker needs something to host: an agent, a toolset or an Actor class.")
        if lifespan is not None and not accepts(lifespan, 0):
            raise UsageError("`lifespan` must be a function of no arguments that makes an async context manager.")
        self._lifespan = asynccontextmanager(lifespan) if inspect.isasyncgenfunction(lifespan) else lifespan
        self._settings = Settings.load(url=url, concurrency=concurrency, drain_timeout=drain_timeout, **options)

    @property
    def id(self) -> str:
        """Different for each start of each worker."""
        return self._host.id

    async def __aenter__(self) -> Self:
        for kind in self.kinds.values():
            if isinstance(kind, AgentSpec):
                kind.model.check()  # Now, and not by failing every task in the queue.
        settings, self._started = self._settings, time.time()
        async with AsyncExitStack() as stack:
            deps = await stack.enter_async_context(self._lifespan()) if self._lifespan else None
            bus = await stack.enter_async_context(open_bus(settings))
            host = Host(bus, settings.timing, concurrency=settings.concurrency, deps=deps)
            self._host = await stack.enter_async_context(host)
            queues = [(kind, q) for kind in self.kinds.values() for q in bus.tickets.queues(kind.name, settings.lease)]
            await bus.roster.enrol(self._describe)
            for _, queue in queues:
                await bus.tickets.create(queue)
            self._intakes = [asyncio.create_task(Intake(host, kind, queue).run()) for kind, queue in queues]
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._stack:
            await cancel(self._intakes)
            if not await within(self._settings.drain_timeout, self._drain()):
                log.warning("The drain timed out. Calls that are still in flight are abandoned.")

    async def _drain(self) -> None:
        await self._host.drain()
        await wait_for_unstoppable()

    def _describe(self) -> WorkerInfo:
        return WorkerInfo(
            id=self.id,
            host=socket.gethostname(),
            pid=os.getpid(),
            started=self._started,
            hosts={name: kind.kind for name, kind in self.kinds.items()},
            concurrency=self._settings.concurrency,
            active=len(self._host.active),
            draining=self._host.draining,
        )
