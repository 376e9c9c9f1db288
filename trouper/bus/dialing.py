"""One attempt at a connection: to whichever server lets us in first, or else the reason why none does."""

import asyncio
import os
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import DEFAULT_BUFFER_SIZE, Client
from nats.aio.msg import Msg
from nats.aio.transport import TcpTransport
from pydantic_core import from_json

from trouper.bus.access import Access, Server
from trouper.errors import UsageError
from trouper.loops import cancel, within

PING_INTERVAL = 3  # A server that leaves two pings unanswered is given up at the third.
CONNECT_TIMEOUT = 3  # For each step of the handshake.
_HEAD_START = 0.25  # How long one server has before the next is tried beside it.
_CLOSE_TIMEOUT = 2
_WRONG_NAME = (62, 64)  # OpenSSL's codes for a certificate that is for another host name, or address.


class _Wire(TcpTransport):
    greeting = b""

    async def readline(self) -> bytes:
        line: bytes = await super().readline()  # type: ignore[no-untyped-call]
        self.greeting = self.greeting or line
        return line

    async def connect_tls(self, *arguments: Any, **options: Any) -> None:
        await super().connect_tls(*arguments, **options)
        # nats-py leaves this out, so asyncio would read without bound, and log a warning at each close.
        if self._io_writer and not (tls := self._io_writer.transport).is_closing():
            tls.get_protocol().connection_made(tls)

    def cut(self) -> None:
        """Closing would wait for a server that may never read again."""
        tcp = self._bare_io_writer.transport if self._bare_io_writer else None
        if tcp and (not tcp.is_closing() or tcp.get_write_buffer_size()):
            tcp.abort()


class Link(Client):
    """A client for one server, once. It buffers nothing, and when it is lost it stays lost."""

    def __init__(self, access: Access, server: Server) -> None:
        super().__init__()
        self.server = server
        self.lost = asyncio.Event()
        self.on_trouble: Callable[[Exception], None] = lambda _: None
        self.failure: Exception | None = None
        self._access = access
        self._wire = _Wire()  # type: ignore[no-untyped-call]
        self._peers: list[str] | None = None

    async def open(self) -> None:
        """If the server cannot be used, `failure` says why."""

        async def on_error(error: Exception) -> None:
            if not isinstance(error, OSError | nats.errors.StaleConnectionError):
                self.on_trouble(error)

        async def on_closed() -> None:
            self.lost.set()

        server, signer = self.server, self._access.signer()
        try:
            await self.connect(
                str(server),  # With tls://, nats-py sends nothing at all to a server that does not offer TLS.
                tls_hostname=server.tls_name,
                token=server.token,
                user=server.user,
                password=server.password,
                user_jwt_cb=signer.jwt if signer else None,
                signature_cb=signer.sign if signer else None,
                name="trouper",
                allow_reconnect=False,
                pending_size=0,
                ping_interval=PING_INTERVAL,
                connect_timeout=CONNECT_TIMEOUT,
                error_cb=on_error,
                closed_cb=on_closed,
                skip_subject_validation=True,  # Every token is checked or encoded where it enters.
            )
            if not self.is_connected:
                raise ConnectionResetError("it hung up")
        except UsageError:
            raise
        except (OSError, ValueError, nats.errors.Error) as error:
            self.failure = error

    async def hang_up(self, *, flush: bool = False) -> None:
        try:
            if flush:
                with suppress(OSError):
                    await within(_CLOSE_TIMEOUT, self.close())
        finally:
            self._drop()
        await self.close()
        await asyncio.sleep(0)  # nats-py cancels its tasks, and does not wait for them.

    @property
    def is_clustered(self) -> bool:
        """Whether the server runs JetStream, and names a cluster."""
        return bool(self._server_info.get("jetstream") and self._server_info.get("cluster"))

    def advertised(self) -> list[Server]:
        """The servers of this one's cluster.

        The greeting comes before TLS, so anyone on the path could have written it, and nats-py ignores its list.
        It is safe to use, because each of them must show a certificate for the name that the user gave.
        """
        server, found = self.server, []
        tls = server.tls or bool(self._server_info.get("tls_required"))
        with suppress(ValueError):
            greeting = from_json(self._wire.greeting.removeprefix(b"INFO"))
            for each in (urlsplit(f"//{peer}") for peer in self._peers or greeting.get("connect_urls") or ()):
                if each.hostname and each.port:
                    name = server.tls_name or server.host
                    found.append(replace(server, host=each.hostname, port=each.port, tls=tls, tls_name=name))
        return found

    def objection(self) -> str | None:
        """Why a server that is there cannot be used, and the fix. None if it could not be reached."""
        error, info, access, server = self.failure, self._server_info, self._access, self.server
        if not info or isinstance(error, TimeoutError):
            return None
        if isinstance(error, nats.errors.SecureConnWantedError):
            return (
                "does not offer TLS, so nothing was sent to it. "
                "Turn TLS on there, or use nats:// in NATS_URL and unset NATS_CA and NATS_CERT."
            )
        if isinstance(error, ssl.SSLCertVerificationError):
            if error.verify_code in _WRONG_NAME:
                name = server.tls_name or server.host
                return f"has a certificate that is not for {name}. Use a name in NATS_URL that it is for."
            return (
                f"{'has' if server.tls else 'needs TLS, and has'} a certificate that is not trusted "
                f"({error.verify_message}). Set NATS_CA to the file of the authority that signed it, or renew it."
            )
        said = str(error).removeprefix("nats: ").strip("'") if type(error) is nats.errors.Error else ""
        if said and "Authorization" not in said:
            return f"refused the connection ({said}). See its log."
        # A server that refuses may hang up before its reason can be read.
        if not said and info.get("tls_verify"):
            if access.cert:
                return f"refused the client certificate {access.cert}. Set NATS_CERT to one that it trusts."
            return "needs a client certificate. Set NATS_CERT and NATS_KEY."
        if said or (info.get("auth_required") and not isinstance(error, ssl.SSLError)):
            return self._login_objection()
        return None

    def why_unreachable(self) -> str:
        error = self.failure
        if isinstance(error, TimeoutError):
            return f"no answer in {CONNECT_TIMEOUT} s"
        if isinstance(error, ConnectionError) and error.errno:
            return os.strerror(error.errno)
        return "it is not a NATS server" if self._wire.greeting and not self._server_info else str(error)

    def _login_objection(self) -> str:
        if self._access.creds:
            return f"refused the credentials in {self._access.creds}. Set NATS_CREDS to a file that it accepts."
        if self.server.user:
            return "refused the user or the password. Correct NATS_USER and NATS_PASSWORD, or those in NATS_URL."
        if "nonce" in self._server_info:
            return "needs a credentials file. Set NATS_CREDS."
        return (
            "refused the token, or needs one. Set NATS_URL to nats://TOKEN@HOST:PORT, as `trouper broker` prints it, "
            "or set NATS_TOKEN, or NATS_USER and NATS_PASSWORD."
        )

    def _drop(self) -> None:
        # nats-py would flush this to the broken socket, fail, and leave the client half closed.
        self._pending, self._pending_data_size = [], 0
        self._wire.cut()

    # The rest overrides nats-py.

    @property
    def ssl_context(self) -> ssl.SSLContext:
        return self._access.tls_context()  # Slow, so it is made only once a server has answered.

    async def _select_next_server(self) -> None:
        self._current_server, self._transport = self._server_pool[0], self._wire
        await self._wire.connect(self._current_server.uri, DEFAULT_BUFFER_SIZE, CONNECT_TIMEOUT)

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        self._peers = info.get("connect_urls")

    def _build_message(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: Any) -> Msg:
        self._pings_outstanding = 0  # On a slow link, the answer to a ping may be far behind other messages.
        # Anyone may publish to a subject that is not UTF-8, and nats-py would stop reading for good.
        text, reply_to = subject.decode(errors="replace"), reply.decode(errors="replace")
        return Msg(subject=text, reply=reply_to, data=data, headers=headers, _client=self, _sid=sid)

    async def _flush_pending(self, force_flush: bool = False) -> None:
        # Between a socket's loss and noticing it, nats-py would raise this in whichever task published next.
        with suppress(OSError, RuntimeError):
            await super()._flush_pending(force_flush)

    async def _process_op_err(self, e: Exception) -> None:
        self._drop()
        await super()._process_op_err(e)


async def first_to_open(links: Sequence[Link]) -> Link | None:
    """Try them in order. One that is slow to answer does not hold up the next."""
    untried, winner = list(links), None
    trying: dict[asyncio.Task[None], Link] = {}
    try:
        while (untried or trying) and not winner:
            if untried:
                link = untried.pop(0)
                trying[asyncio.create_task(link.open())] = link
            done, _ = await asyncio.wait(
                trying, timeout=_HEAD_START if untried else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                task.result()
            winner = next((link for link in [trying.pop(task) for task in done] if not link.failure), None)
    finally:
        await cancel(trying)
        try:
            await asyncio.gather(*(link.hang_up() for link in links if link is not winner))
        except asyncio.CancelledError:
            if winner:
                await winner.hang_up()
            raise
    return winner
