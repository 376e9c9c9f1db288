"""`Worker`: hosts agents, workflows, toolsets and actors, and takes their work from the broker."""

import asyncio
import inspect
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import Any, Self, TypeAlias, Unpack

from trouper.actors.agent.spec import AgentSpec
from trouper.actors.budgets.account import ACCOUNTS
from trouper.actors.custom.actor import Actor
from trouper.actors.custom.behavior import ActorKind
from trouper.actors.kernel.behavior import Kind
from trouper.actors.kernel.host import Host
from trouper.actors.kernel.intake import Intake, Pump
from trouper.actors.runs.limiter import LIMITERS, Line
from trouper.actors.schedules import SCHEDULES
from trouper.actors.subscriptions import Subscriber, Subscription
from trouper.actors.supervisor.spec import Supervisor
from trouper.actors.tools.executor import wait_for_unstoppable
from trouper.actors.tools.toolset import Toolset
from trouper.actors.workflow.spec import Workflow
from trouper.bus.roster import WorkerInfo
from trouper.errors import UsageError
from trouper.loops import cancel, each_of, within
from trouper.runtime.broker import open_bus
from trouper.runtime.pruning.retention import keep_pruning
from trouper.runtime.settings import BrokerOptions, Settings, Urls
from trouper.times import seconds
from trouper.values import accepts

log = logging.getLogger("trouper")
_version = cache(partial(version, "trouper"))
Hosted: TypeAlias = AgentSpec | Toolset | Supervisor | Workflow | Subscription
Hostable: TypeAlias = Hosted | type[Actor]


def kind_of(thing: object) -> Kind | None:
    if isinstance(thing, type) and issubclass(thing, Actor):
        return ActorKind(thing)
    return thing if isinstance(thing, Hosted) else None


class Worker:
    """Works while its `async with` block lasts, and drains on leaving it.

    It changes no signal handler, loop policy or collector setting, so it can live inside any application.

    Args:
        hosted: agents, workflows, toolsets, supervisors, subscriptions and `Actor` classes.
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
                raise UsageError(
                    "A worker hosts agents, workflows, toolsets, supervisors, subscriptions and Actor classes, "
                    f"not {thing!r:.80}."
                )
            if self.kinds.setdefault(kind.name, kind) is not kind:
                raise UsageError(f"Two things are named {kind.name!r}. Names are addresses: rename one.")
        if not self.kinds:
            raise UsageError("A worker needs something to host: an agent, a toolset or an Actor class.")
        if lifespan is not None and not accepts(lifespan, 0):
            raise UsageError("`lifespan` must be a function of no arguments that makes an async context manager.")
        self._host: Host | None = None
        self._lifespan = asynccontextmanager(lifespan) if inspect.isasyncgenfunction(lifespan) else lifespan
        self._settings = Settings.load(url=url, concurrency=concurrency, drain_timeout=drain_timeout, **options)

    @property
    def id(self) -> str:
        """Different for each start of each worker."""
        return self._host.id if self._host else ""

    @property
    def is_ready(self) -> bool:
        """Whether it is connected and takes work: what a readiness probe should answer."""
        host = self._host
        return host is not None and host.bus.connection.up.is_set() and not host.draining

    async def __aenter__(self) -> Self:
        subscriptions = [each for each in self.kinds.values() if isinstance(each, Subscription)]
        for kind in self.kinds.values():  # Now, and not by failing every task in the queue.
            if isinstance(kind, AgentSpec | Subscription):
                kind.check()
        settings, self._started = self._settings, time.time()
        retention = None if settings.retention is None else seconds(settings.retention, "The setting `retention`")
        async with AsyncExitStack() as stack:
            deps = await stack.enter_async_context(self._lifespan()) if self._lifespan else None
            bus = await stack.enter_async_context(open_bus(settings))
            host = Host(bus, settings.timing, concurrency=settings.concurrency, deps=deps)
            await stack.enter_async_context(host)
            self._subscribers = [Subscriber(host, each) for each in subscriptions]
            pumps: list[Pump] = [*self._subscribers]
            for kind in (*self.kinds.values(), LIMITERS, SCHEDULES, ACCOUNTS):
                is_limited = isinstance(kind, AgentSpec) and kind.limits.concurrency
                gate = Line(bus.journal, kind.name).has_room if is_limited else None
                pumps += [Intake(host, kind, queue, gate) for queue in bus.tickets.queues(kind.name, settings.lease)]
            await bus.roster.enrol(partial(self._describe, host))
            await each_of(pumps, lambda pump: pump.prepare())
            self._tasks = [asyncio.create_task(pump.run()) for pump in pumps]
            if retention is not None:
                self._tasks.append(asyncio.create_task(keep_pruning(bus, retention, host.problems)))
            for subscriber in self._subscribers:
                stack.push_async_callback(subscriber.close)
            stack.push_async_callback(self._drain, host)
            self._host, self._stack = host, stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _drain(self, host: Host) -> None:
        async def finish() -> None:
            await host.drain()
            for subscriber in self._subscribers:
                await subscriber.drain()
            await wait_for_unstoppable()

        await cancel(self._tasks)
        if not await within(self._settings.drain_timeout, finish()):
            log.warning("The drain timed out. Calls that are still in flight are abandoned.")

    def _describe(self, host: Host) -> WorkerInfo:
        return WorkerInfo(
            id=host.id,
            host=socket.gethostname(),
            pid=os.getpid(),
            started=self._started,
            version=_version(),
            hosts={name: kind.kind for name, kind in self.kinds.items()},
            problems=host.all_problems(),
            concurrency=self._settings.concurrency,
            active=len(host.active),
            draining=host.draining,
        )
