"""Where a model is served, and with which credentials."""

from collections.abc import Mapping

import httpx

from trouper import environment
from trouper.errors import UsageError
from trouper.providers import http
from trouper.providers.catalog import Provider

_SHORTEST_SECRET = 7
_TIMEOUT = 600


class Endpoint:
    """Raises `UsageError` if no request could succeed, for want of a key, say."""

    def __init__(
        self, provider: Provider, model: str, base_url: str | None, api_key: str | None, headers: Mapping[str, str]
    ) -> None:
        name, variables = f"{provider.name}:{model}", environment.variables()
        own = next(filter(None, map(variables.get, provider.url_variables)), None)
        base = (base_url or own or provider.base_url).strip().rstrip("/")
        found = next(filter(None, map(variables.get, provider.key_variables)), "")
        key = (found if api_key is None else api_key).strip()
        self.key_advice = f"Check {provider.key_variables[0]}."
        if not key and base == provider.base_url:
            raise UsageError(f"{name} needs a key. Set {provider.key_variables[0]} in the environment or in .env.")
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"The key for {name} holds a line break or a foreign character. Copy it again.")
        try:
            url = httpx.URL(base)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError(f"The base URL for {name} must look like https://HOST/v1.")
        self.url, self._proxy = url, http.proxy_for(url)
        self._headers = {"content-type": "application/json", "user-agent": "trouper", **provider.headers}
        if key:
            self._headers[provider.key_header] = f"Bearer {key}" if provider.key_header == "authorization" else key
        given = (key, url.password, *headers.values(), *url.params.values())
        self._secrets = [word for each in given for word in each.split() if len(word) >= _SHORTEST_SECRET]
        environment.keep_secret(*self._secrets)

    async def post(
        self, path: str, content: bytes, headers: Mapping[str, str], timeout: float | None
    ) -> httpx.Response:
        """The body of the response is left unread. `path` is encoded already, and may have a query."""
        path, _, query = path.partition("?")
        base, _, own_query = self.url.raw_path.decode().partition("?")
        query = "&".join(filter(None, (own_query, query)))
        url = self.url.copy_with(raw_path=f"{base.rstrip('/')}{path}{'?' * bool(query)}{query}".encode())
        timeout = timeout or _TIMEOUT
        extensions = {"timeout": httpx.Timeout(timeout, connect=min(timeout, 10)).as_dict()}
        post = httpx.Request("POST", url, headers={**self._headers, **headers}, content=content, extensions=extensions)
        return await http.send(post, self._proxy)

    def forget_key(self) -> None:
        """The provider has refused it, and its source may have a newer one."""

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text
