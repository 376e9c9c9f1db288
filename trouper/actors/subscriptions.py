"""Durable subscriptions: a handler for the events that match a glob, shared between the workers that host it.

An event is handled straight from the journal, which writes nothing. Only if that fails, or its worker dies, is it
mailed to an actor of its own, where it has the retries, the quarantine and the dead letter of any other message.
"""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any, ClassVar

from trouper.actors.custom.actor import Actor, ActorContext, handler, mail_for
from trouper.actors.custom.behavior import Custom, backoff
from trouper.actors.kernel.behavior import fact_types
from trouper.actors.kernel.dead import MailRefused
from trouper.actors.kernel.host import Host
from trouper.actors.kernel.intake import Pump
from trouper.bus.address import Address, check_name
from trouper.bus.events import Event, events_in
from trouper.bus.journal import Committed
from trouper.bus.lanes import WORK
from trouper.bus.mail import Letter
from trouper.bus.pull import Pulled, deliveries
from trouper.bus.streams import wait_for_room
from trouper.errors import Unreadable, UsageError, explain, trace
from trouper.loops import cancel, in_thread, is_being_cancelled
from trouper.values import accepts

log = logging.getLogger("trouper")
# How the keys begin, as no encoded id can. An echo is the event of another event's dead letter.
_EVENT, _ECHO = "=+event-", "=+echo-"


class Subscription:
    """Made by `@subscribe`. Still callable as the function that it wraps."""

    kind: ClassVar = "subscription"

    def __init__(
        self, function: Callable[..., Any], glob: str, name: str | None, replay: bool, retries: int, concurrency: int
    ) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.glob = glob
        self.name = check_name(name or getattr(function, "__name__", None), "subscription name")
        self.replay = replay
        self.retries = retries
        self.concurrency = concurrency
        self._takes_deps = accepts(function, 2)
        if not (self._takes_deps or accepts(function, 1)):
            raise UsageError(f"The subscription {self.name!r} must take an event, and may take `deps` after it.")
        if not (isinstance(concurrency, int) and concurrency > 0):
            raise UsageError(f"The `concurrency` of {self.name!r} must be a whole number above zero.")

        class Delivery(Actor):
            @handler(retries=retries)
            async def deliver(_, event: Event, context: ActorContext) -> None:
                await self.handle(event, context.deps)

        self._delivery = Delivery

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __repr__(self) -> str:
        return f"Subscription({self.name!r}, {self.glob!r})"

    def check(self) -> None:
        if not any(fnmatchcase(each, self.glob) for each in fact_types()):
            raise UsageError(
                f"No type of stored event matches {self.glob!r}, so {self.name!r} would never be called. "
                "Try a glob such as 'tool.call.*' or '*.error'."
            )

    def activate(self, address: Address, deps: object) -> Custom:
        return Custom(self._delivery, address, deps)

    async def handle(self, event: Event, deps: object) -> None:
        invoke = partial(self.function, event, *[deps] * self._takes_deps)
        result = invoke() if inspect.iscoroutinefunction(self.function) else await in_thread(invoke)
        if inspect.isawaitable(result):
            await result

    def events_in(self, committed: Committed) -> list[Event]:
        """Of what deliveries write, only others' dead letters count, or failures would feed on each other."""
        name, key = committed.address
        if key.startswith(_ECHO) or name == self.name:
            return []
        events = (each for each in events_in(committed) if fnmatchcase(each.type, self.glob))
        return [each for each in events if not key.startswith(_EVENT) or each.type == MailRefused.type]


def subscribe(
    glob: str, *, name: str | None = None, replay: bool = False, retries: int = 8, concurrency: int = 8
) -> Callable[[Callable[..., Any]], Subscription]:
    """Call a function at least once for each stored event whose type matches a shell glob.

    Args:
        name: by default the function's. It keeps the subscription's place while no worker runs.
        replay: begin with the oldest stored event, instead of when a worker first hosts it.
        retries: further attempts after an exception, with backoff. Then the event becomes a dead letter.
        concurrency: how many events each worker handles at once.
    """
    if not isinstance(glob, str):
        raise UsageError('Say which events to handle: @subscribe("agent.run.*").')
    return lambda function: Subscription(function, glob, name, replay, retries, concurrency)


class Subscriber(Pump):
    def __init__(self, host: Host, subscription: Subscription) -> None:
        super().__init__(host, subscription.name)
        self._subscription = subscription
        self._handling: set[asyncio.Task[None]] = set()

    async def prepare(self) -> None:
        await self._bus.watches.create(self._name, self._host.timing.lease, replay=self._subscription.replay)

    async def _pull(self) -> None:
        async with self._bus.watches.pull(self._name) as puller:
            while True:
                while (room := self._subscription.concurrency - self._reap()) <= 0:
                    await asyncio.wait(self._handling, return_when=asyncio.FIRST_COMPLETED)
                for pulled in await puller.wait(room):
                    self._host.kept.add(pulled.ack_subject)
                    self._handling.add(asyncio.create_task(self._serve(pulled)))

    def _reap(self) -> int:
        """How many are still being handled. Raises if one could not be passed on."""
        for task in [each for each in self._handling if each.done()]:
            self._handling.remove(task)
            task.result()
        return len(self._handling)

    async def drain(self) -> None:
        if self._handling:
            await asyncio.wait(self._handling)

    async def close(self) -> None:
        await cancel(self._handling)

    async def _serve(self, pulled: Pulled) -> None:
        try:
            committed = await self._bus.journal.open(pulled.stored)
            for event in self._subscription.events_in(committed):
                if deliveries(pulled.ack_subject) > 1:  # It may be what killed the last worker.
                    await self._mail(committed.address, event, {})
                elif error := await self._handle(event):
                    last = {} if self._subscription.retries else {"gave_up": (explain(error), trace(error))}
                    await self._mail(committed.address, event, {"failures": 1, **last})
            await self._bus.tickets.ack(pulled.ack_subject)
        except Unreadable as error:
            log.error("%s leaves an entry for newer code. %s", self._name, error)
            await self._bus.tickets.give_back(pulled.ack_subject, self._host.timing.grace)
        finally:
            self._host.kept.discard(pulled.ack_subject)

    async def _handle(self, event: Event) -> BaseException | None:
        await self._host.quarantine.is_lifted.wait()
        try:
            await self._subscription.handle(event, self._host.deps)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if is_being_cancelled():
                raise
            log.debug("%s failed on the event %s.", self._name, event.cursor, exc_info=True)
            return error
        return None

    async def _mail(self, source: Address, event: Event, so_far: dict[str, Any]) -> None:
        to = Address(self._name, (_ECHO if source.key.startswith(_EVENT) else _EVENT) + event.cursor)
        mail = mail_for(self._name, event, event.cursor)
        letter = Letter(to, WORK, mail._replace(body=mail.body | so_far))
        letter = letter.at(time.time() + backoff(1)) if so_far else letter
        await wait_for_room(to, partial(self._bus.mailboxes.post, letter))


def is_delivery(address: Address) -> bool:
    return address.key.startswith((_EVENT, _ECHO))
