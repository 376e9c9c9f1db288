"""Where a model is served, and with which credentials."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from typing import NoReturn

import httpx
from cachetools import FIFOCache

from trouper import environment
from trouper.errors import UsageError
from trouper.providers import access, addresses, http, references
from trouper.providers.credentials import aws
from trouper.providers.credentials.keys import Lease, is_sendable, redact
from trouper.providers.options import SECRET_HEADER
from trouper.providers.tables import Provider

_TIMEOUT = 600
_HEADERS = {"content-type": "application/json", "user-agent": "trouper"}
_MOST_REMEMBERED = 4096


class Endpoint:
    """Raises `UsageError` if no request could succeed, for want of a key, say."""

    def __init__(
        self, provider: Provider, model: str, base_url: str | None, api_key: str | None, headers: Mapping[str, str]
    ) -> None:
        variables = environment.variables()
        found = access.find(provider, variables, base_url, api_key, headers)
        self.url = addresses.for_model(provider, found.url, model, variables, is_own=bool(base_url))
        self.is_vendors = provider.platform != "ollama" and addresses.is_vendors(provider, self.url)
        self.source, self.key_advice = found.source, found.advice
        self._keeper = found.keeper
        self._key_header = access.key_header(provider)
        self._proxy = http.proxy_for(self.url)
        self._lease = self._keeper.lease or Lease("")  # The one last answered.
        if not is_sendable(self._lease.key):
            raise UsageError(
                f"The key for {provider.name} holds a line break or a foreign character. Copy it again. {found.advice}"
            )
        if self.url.userinfo and self._lease.key and self._key_header == "authorization":
            raise UsageError(
                f"The base URL for {provider.name} has a password, so no key can be sent. Pass api_key=''."
            )
        place = provider.place("headers")
        own = {name: references.expand(value, variables, place) for name, value in provider.headers.items()}
        if not all(map(is_sendable, own.values())):
            raise UsageError(f"Each of {place} must be one line of ASCII.")
        self._urls: dict[str, httpx.URL] = {}  # A model has one path.
        self._headers = _HEADERS | own
        self._secrets = _words(
            *self._keeper.secrets,
            *headers.values(),
            *(value for name, value in own.items() if SECRET_HEADER.search(name)),
            *(variables[name] for value in provider.headers.values() for name in references.VARIABLE.findall(value)),
            *(value for name, value in self.url.params.items() if name != "api-version"),
            *((self.url.password, _basic(self.url)) if self.url.password else ()),
        )
        self._later_secrets: FIFOCache[str, None] = FIFOCache(_MOST_REMEMBERED)
        environment.keep_secret(*self._secrets)

    def __reduce__(self) -> NoReturn:
        raise UsageError("A model that is in use holds its key, so it cannot be copied or sent to another process.")

    async def post(
        self, path: str, content: bytes, headers: Mapping[str, str], timeout: float | None
    ) -> httpx.Response:
        """The body of the response is left unread. `path` is encoded already, and may have a query.

        Raises `ModelError` if the key cannot be fetched. After a 401, a newer key is tried at once.
        """
        url = self._urls.get(path) or self._urls.setdefault(path, self._url_of(path))  # Parsing one is slow.
        self._remember(value for name, value in headers.items() if SECRET_HEADER.search(name))
        lease = await self._keeper.get()
        response = await self._send(url, content, headers, timeout or _TIMEOUT, lease)
        if response.status_code != 401:
            return response
        try:
            self._keeper.forget(lease)
            if (newer := await self._keeper.get()).key == lease.key:
                return response
        except BaseException:
            await response.aclose()
            raise
        await response.aclose()
        return await self._send(url, content, headers, timeout or _TIMEOUT, newer)

    def _url_of(self, path: str) -> httpx.URL:
        path, _, query = path.partition("?")
        base, _, own_query = self.url.raw_path.decode().partition("?")
        query = "&".join(filter(None, (own_query, query)))
        return self.url.copy_with(raw_path=f"{base.rstrip('/')}{path}{'?' * bool(query)}{query}".encode())

    async def _send(
        self, url: httpx.URL, content: bytes, headers: Mapping[str, str], timeout: float, lease: Lease
    ) -> httpx.Response:
        if lease is not self._lease:
            self._remember(lease.secrets)
        sent = self._headers | self._proof(url, content, lease) | {name.lower(): headers[name] for name in headers}
        response = await http.post(url, sent, content, timeout, self._proxy)
        self._lease = lease
        return response

    def _proof(self, url: httpx.URL, content: bytes, lease: Lease) -> dict[str, str]:
        if isinstance(lease, aws.Signer):
            return lease.sign(str(url), content)
        if not lease.key:
            return {}
        if lease.is_token or self._key_header == "authorization":
            return {"authorization": f"Bearer {lease.key}"}
        return {self._key_header: lease.key}

    def forget_key(self) -> None:
        """The provider has refused it, and its source may have a newer one."""
        self._keeper.forget(self._lease)

    def _remember(self, secrets: Iterable[str]) -> None:
        for word in _words(*secrets):
            self._later_secrets[word] = None

    def redact(self, text: str) -> str:
        return redact(text, [*self._secrets, *self._later_secrets, *self._lease.secrets])


def _words(*texts: str) -> list[str]:
    return [word for each in texts for word in each.split()]


def _basic(url: httpx.URL) -> str:
    return b64encode(f"{url.username}:{url.password}".encode()).decode()
