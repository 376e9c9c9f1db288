"""One connection to NATS that comes back for ever.

nats-py gives up for good after some server errors, and replays a stale buffer when it does reconnect.
So each attempt here is a fresh client that buffers nothing: while it is down, a publish is dropped
and a request fails at once. Whoever needs delivery asks for an acknowledgement and tries again.
"""

import asyncio
import itertools
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription as NatsSubscription

from trouper.bus.address import new_id
from trouper.errors import BrokerError
from trouper.loops import cancel, within

log = logging.getLogger("trouper")
RECONNECT_PAUSE = 0.1
REQUEST_TIMEOUT = 5.0
_DOWN = (nats.errors.ConnectionClosedError, nats.errors.OutboundBufferLimitError)


class Unavailable(Exception):
    """No answer came. The request may or may not have arrived."""


class NoResponders(Unavailable):
    """The broker knows of nobody who listens there."""


class _Client(Client):
    @property
    def was_turned_away(self) -> bool:
        """A server that refuses the token may hang up before its reason can be read."""
        return bool(self._server_info.get("auth_required")) and not isinstance(self.last_error, TimeoutError)

    def _build_message(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: Any) -> Msg:
        # Anyone may publish to a subject that is not UTF-8, and nats-py would stop reading for good.
        text, reply_to = subject.decode(errors="replace"), reply.decode(errors="replace")
        return Msg(subject=text, reply=reply_to, data=data, headers=headers, _client=self, _sid=sid)

    async def _flush_pending(self, force_flush: bool = False) -> None:
        # Between a socket's loss and noticing it, nats-py would raise this in whichever task published next.
        with suppress(OSError, RuntimeError):
            await super()._flush_pending(force_flush)

    async def _process_op_err(self, e: Exception) -> None:
        # nats-py would flush this to the broken socket, fail, and leave the client half closed.
        self._pending, self._pending_data_size = [], 0
        await super()._process_op_err(e)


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
    def __init__(self, url: str, token: str | None = None) -> None:
        self.url = re.sub(r"(^|,\s*|//)[^/,]*@", r"\1", url)  # Fit to show: no credentials.
        self.client = Client()
        self.subscriptions: set[Subscription] = set()
        self.reconnects = 0
        self.connected_at = 0.0
        self.up = asyncio.Event()
        self._servers = [each if "://" in each else f"nats://{each}" for each in re.split(r"\s*,\s*", url)]
        self._token = None if "@" in url else token
        self._lost = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._inbox = f"_INBOX.{new_id()}."
        self._numbers = itertools.count()
        self._requests: dict[str, asyncio.Future[Msg | None]] = {}
        self._keeper: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        """Connect, or say why not. Only this first attempt can fail."""
        await self.subscribe(self._inbox + "*", self._on_reply)
        try:
            await self._connect()
        except BrokerError:
            # nats-py passes over a server that is down, but not one that accepts and then stalls or hangs up.
            for server in self._servers if len(self._servers) > 1 else ():
                with suppress(BrokerError):
                    await self._connect([server])
                    break
            else:
                raise
        self._keeper.append(asyncio.create_task(self._keep(), name="trouper-connection"))

    async def close(self) -> None:
        await cancel(self._keeper)
        with suppress(OSError):
            await self.client.close()
        await asyncio.sleep(0)  # nats-py cancels its tasks, and does not wait for them.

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
        """Whether the server runs JetStream, and names a cluster."""
        info = self.client._server_info
        return bool(info.get("jetstream") and info.get("cluster"))

    @property
    def servers_listed(self) -> int:
        return len(self._servers)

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

    async def _connect(self, servers: list[str] | None = None) -> None:
        client, lost = _Client(), asyncio.Event()
        cause: Exception | None = None

        async def on_error(error: Exception) -> None:
            nonlocal cause
            cause = error
            if client is self.client and not isinstance(error, OSError | nats.errors.StaleConnectionError):
                log.warning("The broker connection reports: %s", error)
                self._report_gap()

        async def on_closed() -> None:
            lost.set()

        try:
            await client.connect(
                list(servers or self._servers),
                token=self._token,
                name="trouper",
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                pending_size=0,
                ping_interval=10,
                error_cb=on_error,
                closed_cb=on_closed,
                skip_subject_validation=True,  # Every token is checked or encoded where it enters.
            )
            if not client.is_connected:
                raise ConnectionResetError("it hung up")
            for each in list(self.subscriptions):
                each.current = await client.subscribe(each.subject, cb=each.handler)
        except BaseException as error:
            with suppress(OSError, AssertionError):
                await client.close()
            if isinstance(error, OSError | ValueError | nats.errors.Error):
                raise self._refusal(client, cause or error) from None
            raise
        self.client, self._lost, self.connected_at = client, lost, self._loop.time()
        self.up.set()

    def _refusal(self, client: _Client, cause: Exception) -> BrokerError:
        if client.was_turned_away:
            return BrokerError(
                f"The broker at {self.url} refused the token, or needs one. "
                "Set NATS_URL to nats://TOKEN@HOST:PORT, as `trouper broker` prints it."
            )
        return BrokerError(
            f"Cannot reach a broker at {self.url} ({str(cause) or type(cause).__name__}). "
            "Start one with `trouper broker`, correct NATS_URL, or unset it to use the embedded broker."
        )

    async def _keep(self) -> None:
        while True:
            while self.client.is_connected:  # Its callback never comes if the socket will not close.
                await within(1, self._lost.wait())
            self.up.clear()
            log.warning("Lost the broker at %s. Reconnecting.", self.url)
            for inbox in list(self._requests):
                self._answer(inbox, None)
            self._report_gap()
            said = ""
            for attempt in itertools.count():
                await asyncio.sleep(RECONNECT_PAUSE)
                try:
                    await self._connect()
                    break
                except BrokerError as error:
                    if attempt > 50 and str(error) != said:
                        log.warning("%s", said := str(error))
            self.reconnects += 1
            log.warning("Reconnected to the broker at %s.", self.url)
            self._report_gap()

    def _report_gap(self) -> None:
        for each in list(self.subscriptions):
            if each.on_gap:
                each.on_gap()
