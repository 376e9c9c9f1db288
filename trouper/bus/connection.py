"""One connection to NATS that comes back for ever.

nats-py gives up for good after some server errors, and replays a stale buffer when it does reconnect.
So each attempt here is a fresh client that buffers nothing: while it is down, a publish is dropped
and a request fails at once. Whoever needs delivery asks for an acknowledgement and tries again.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription as NatsSubscription

from trouper.bus.access import Access, Server
from trouper.bus.address import new_id
from trouper.bus.dialing import Link, first_to_open
from trouper.errors import BrokerError, UsageError
from trouper.loops import cancel, within

log = logging.getLogger("trouper")
RECONNECT_PAUSE = 0.1
REQUEST_TIMEOUT = 5.0
_QUIET_FOR = 5
_MOST_ADVERTISED = 16
_DOWN = (nats.errors.ConnectionClosedError, nats.errors.OutboundBufferLimitError)


class Unavailable(Exception):
    """No answer came. The request may or may not have arrived."""


class NoResponders(Unavailable):
    """The broker knows of nobody who listens there."""


@dataclass(eq=False)
class Subscription:
    connection: "Connection"
    subject: str
    handler: Callable[[Msg], Awaitable[None]]
    on_gap: Callable[[], None] | None
    current: NatsSubscription | None = None

    async def close(self) -> None:
        self.connection.subscriptions.discard(self)
        if self.current:
            with suppress(*_DOWN, nats.errors.BadSubscriptionError):
                await self.current.unsubscribe()


class Connection:
    def __init__(self, access: Access) -> None:
        self.url = str(access)  # Fit to show: no credentials.
        self._access = access
        self._advertised: list[Server] = []
        self.client = Link(access, access.servers()[0])
        self.subscriptions: set[Subscription] = set()
        self.reconnects = 0
        self.connected_at = 0.0
        self.up = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._inbox = f"_INBOX.{new_id()}."
        self._numbers = itertools.count()
        self._requests: dict[str, asyncio.Future[Msg | None]] = {}
        self._keeper: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> None:
        """Connect, or say why not. Only this first attempt can fail."""
        self._access.check_files()
        await self.subscribe(self._inbox + "*", self._on_reply)
        await self._connect(self._access.servers())
        self._keeper.append(asyncio.create_task(self._keep(), name="trouper-connection"))

    async def close(self) -> None:
        await cancel(self._keeper)
        await self.client.hang_up(flush=True)

    @property
    def heard(self) -> int:
        """Changes whenever a message arrives."""
        return int(self.client.stats["in_msgs"])

    @property
    def server_version(self) -> tuple[int, int, int]:
        version = self.client.connected_server_version
        return version.major, version.minor, version.patch

    @property
    def is_clustered(self) -> bool:
        return self.client.is_clustered

    @property
    def servers_listed(self) -> int:
        return len(self._access.servers())

    def new_inbox(self) -> str:
        return f"{self._inbox}own.{next(self._numbers)}"

    async def subscribe(
        self,
        subject: str,
        handler: Callable[[Msg], Awaitable[None]],
        on_gap: Callable[[], None] | None = None,
    ) -> Subscription:
        """Listen, across reconnects. `on_gap` is called whenever messages may have been missed."""
        subscription = Subscription(self, subject, handler, on_gap)
        self.subscriptions.add(subscription)
        if self.up.is_set():
            with suppress(*_DOWN):
                subscription.current = await self.client.subscribe(subject, cb=handler)
        return subscription

    async def publish(
        self, subject: str, payload: bytes = b"", reply: str = "", headers: dict[str, str] | None = None
    ) -> bool:
        """At most once. Never suspends, so what is published in one go is sent in one write."""
        try:
            await self.client.publish(subject, payload, reply, headers)
        except _DOWN:
            return False
        return True

    async def request(
        self,
        subject: str | None,
        payload: bytes = b"",
        headers: dict[str, str] | None = None,
        timeout: float = REQUEST_TIMEOUT,
    ) -> bytes:
        """Ask once. With no subject the request comes straight back, behind all that was sent before."""
        inbox = f"{self._inbox}{next(self._numbers)}"
        answer = self._requests[inbox] = self._loop.create_future()
        timer = self._loop.call_later(timeout, self._answer, inbox, None)
        try:
            message = await answer if await self.publish(subject or inbox, payload, inbox, headers) else None
        finally:
            timer.cancel()
            del self._requests[inbox]
        if message is None:
            raise Unavailable
        if message.headers and message.headers.get("Status") == "503":
            raise NoResponders
        return bytes(message.data)

    async def _on_reply(self, message: Msg) -> None:
        self._answer(message.subject, message)

    def _answer(self, inbox: str, message: Msg | None) -> None:
        if (answer := self._requests.get(inbox)) and not answer.done():
            answer.set_result(message)

    async def _connect(self, servers: list[Server]) -> None:
        links = [Link(self._access, server) for server in servers]
        if not (link := await first_to_open(links)):
            raise self._refusal(links)
        try:
            renewed: set[Subscription] = set()
            while missing := self.subscriptions - renewed:  # More may come meanwhile.
                for each in missing:
                    with suppress(*_DOWN):  # Lost already, which `_keep` will see.
                        each.current = await link.subscribe(each.subject, cb=each.handler)
                renewed |= missing
        except BaseException:
            await link.hang_up()
            raise
        link.on_trouble = self._on_trouble
        self.client, self.connected_at = link, self._loop.time()
        self.up.set()

    def _refusal(self, links: list[Link]) -> BrokerError:
        for link in links:
            if objection := link.objection():
                return BrokerError(f"The broker at {link.server} {objection}")
        tried = " or ".join(f"{link.server} ({link.why_unreachable()})" for link in links)
        return BrokerError(
            f"Cannot reach a broker at {tried}. "
            "Start one with `trouper broker`, correct NATS_URL, or unset it to use the embedded broker."
        )

    def _on_trouble(self, error: Exception) -> None:
        log.warning("The broker connection reports: %s", error)
        self._report_gap()

    async def _keep(self) -> None:
        while True:
            lost = self.client
            while lost.is_connected:  # Its callback never comes if the socket will not close.
                await within(1, lost.lost.wait())
            self.up.clear()
            log.warning("Lost the broker at %s. Reconnecting.", lost.server)
            for inbox in list(self._requests):
                self._answer(inbox, None)
            self._report_gap()
            await lost.hang_up()
            await self._reconnect(lost)
            self.reconnects += 1
            log.warning("Reconnected to the broker at %s.", self.client.server)
            self._report_gap()

    async def _reconnect(self, lost: Link) -> None:
        # A server that has lost its peers advertises none of them, and they may be the first to come back.
        self._advertised = list(dict.fromkeys([*lost.advertised(), *self._advertised]))[:_MOST_ADVERTISED]
        known = dict.fromkeys([*self._access.servers(), *self._advertised])
        servers = sorted(known, key=lambda server: server == lost.server)
        said, complain_at = "", self._loop.time() + _QUIET_FOR
        while True:
            await asyncio.sleep(RECONNECT_PAUSE)
            try:
                return await self._connect(servers)
            except (BrokerError, UsageError) as error:  # A file of credentials may be half written.
                if self._loop.time() > complain_at and str(error) != said:
                    log.warning("%s", said := str(error))

    def _report_gap(self) -> None:
        for each in list(self.subscriptions):
            if each.on_gap:
                each.on_gap()
