"""Where the broker is, and how to be let in. Nothing here shows a secret, in an error or a repr."""

import re
import ssl
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn
from urllib.parse import unquote, urlsplit

from trouper.environment import keep_secret
from trouper.errors import UsageError

_DEFAULT_PORT = 4222
_CREDS = re.compile(rb"BEGIN NATS USER JWT-+\s+([\w.=-]+)\s.*BEGIN USER NKEY SEED-+\s+(SU[A-Z2-7]{56})\s", re.DOTALL)


@dataclass(frozen=True)
class Server:
    """One server, and what to tell it. As text, it is a URL without credentials."""

    host: str
    port: int
    tls: bool = field(default=False, compare=False)
    tls_name: str | None = field(default=None, compare=False)  # What its certificate must say, if not `host`.
    token: str | None = field(default=None, compare=False, repr=False)
    user: str | None = field(default=None, compare=False, repr=False)
    password: str | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{'tls' if self.tls else 'nats'}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


class Signer(NamedTuple):
    """What a credentials file can do."""

    jwt: Callable[[], bytes]
    sign: Callable[[str], bytes]


@dataclass(frozen=True, repr=False)
class Access:
    """The files are read at each connect, so they may be replaced while a worker runs."""

    url: str  # One, or several with commas between.
    token: str | None = None
    user: str | None = None
    password: str | None = None
    creds: Path | None = None
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None

    def __repr__(self) -> str:
        return f"<Access to {self}>"

    def __str__(self) -> str:
        return ",".join(map(str, self.servers()))

    def __post_init__(self) -> None:
        self.servers()
        keep_secret(self.token, self.password, self.url if "@" in self.url else None)
        if self.key and not self.cert:
            raise UsageError("NATS_KEY is set without NATS_CERT. Set that to the client certificate's file.")

    def check_files(self) -> None:
        self.signer()
        if self.ca or self.cert:
            self.tls_context()

    def servers(self) -> list[Server]:
        urls = [each.strip() for each in self.url.split(",") if each.strip()]
        # The second half of a secret that holds a comma would pass for a URL, and its first half for a host.
        if not urls or any("@" in each and "://" not in each for each in urls[1:]):
            raise _bad_url()
        tls = bool(self.ca or self.cert) or any(each.lower().startswith("tls://") for each in urls)
        return [self._server(each, tls) for each in urls]

    def _server(self, url: str, tls: bool) -> Server:
        try:
            parts = urlsplit(url if "://" in url else f"nats://{url}")
            host, port = parts.hostname or "", parts.port or _DEFAULT_PORT
            host.encode("idna")
        except ValueError:
            raise _bad_url() from None
        has_more = parts.path.strip("/") or parts.query or parts.fragment
        if parts.scheme not in ("nats", "tls") or not re.fullmatch(r"[\w.:%-]+", host) or has_more:
            raise _bad_url()
        name = unquote(parts.username or "")
        if name and parts.password:
            return Server(host, port, tls, user=name, password=unquote(parts.password))
        if name and self.password and not self.user:
            return Server(host, port, tls, user=name, password=self.password)
        if name:
            return Server(host, port, tls, token=name)
        if bool(self.user) != bool(self.password):
            raise UsageError("Only one of NATS_USER and NATS_PASSWORD is set. Set both, or use NATS_TOKEN for a token.")
        if self.user and self.token:
            raise UsageError("Both NATS_TOKEN and NATS_USER are set. Unset the one that this broker does not use.")
        return Server(host, port, tls, token=self.token, user=self.user, password=self.password)

    def signer(self) -> Signer | None:
        """nats-py's own reader never returns from a file that holds no JWT, and misreads CRLF."""
        if not self.creds:
            return None
        import nkeys

        try:
            if not (found := _CREDS.search(_read(self.creds, "NATS_CREDS"))):
                raise nkeys.ErrInvalidSeed
            jwt, keys = found[1], nkeys.from_seed(found[2])
        except nkeys.NkeysError:
            raise UsageError(
                f"{self.creds} (NATS_CREDS) does not hold a user JWT and a seed. Make one with `nsc generate creds`."
            ) from None
        return Signer(lambda: jwt, lambda nonce: b64encode(keys.sign(nonce.encode())))

    def tls_context(self) -> ssl.SSLContext:
        # The ssl module's errors do not say which file they are about.
        for file, setting in ((self.ca, "NATS_CA"), (self.cert, "NATS_CERT"), (self.key, "NATS_KEY")):
            if file:
                _read(file, setting)
        context = _trusting(self.ca, "NATS_CA")
        if self.cert:
            _trusting(self.cert, "NATS_CERT")
            try:
                context.load_cert_chain(self.cert, self.key, password=self._refuse_passphrase)
            except ssl.SSLError:
                raise UsageError(
                    f"{self.key or self.cert} does not hold the private key of the client certificate {self.cert}. "
                    "Set NATS_KEY to that key's file, in PEM."
                ) from None
        return context

    def _refuse_passphrase(self) -> NoReturn:
        raise UsageError(f"The key in {self.key or self.cert} has a passphrase. Set NATS_KEY to a copy without one.")


def _bad_url() -> UsageError:
    return UsageError(
        "NATS_URL is not valid. Write nats://HOST:PORT or tls://HOST:PORT, with commas between several. "
        "Percent-encode any TOKEN@ or USER:PASSWORD@ before the host."
    )


def _read(file: Path, setting: str) -> bytes:
    if "-----" in str(file):
        raise UsageError(f"{setting} holds a file's contents. Save them, and set it to that file's path.")
    try:
        return file.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Correct {setting}.") from None


def _trusting(file: Path | None, setting: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=file)
    except OSError:
        raise UsageError(f"{file} ({setting}) does not hold a certificate. It must be in PEM.") from None
