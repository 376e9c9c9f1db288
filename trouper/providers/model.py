"""A model behind an HTTP endpoint."""

import asyncio
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import httpx
from httpx_sse import EventSource
from pydantic_core import to_json

from trouper import environment
from trouper.errors import ModelError, UsageError, explain
from trouper.providers import errors, http, openai_chat
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Reply, Request

_OPENAI = "https://api.openai.com/v1"
_SHORTEST_SECRET = 7
_KEY, _BASE_URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"


class _Endpoint(NamedTuple):
    url: httpx.URL
    headers: httpx.Headers
    secrets: list[str]
    proxy: str | None


class Model(LanguageModel):
    """`Model("openai:gpt-4o")` speaks Chat Completions, to OpenAI or to any server at `base_url`.

    The key and the address default to `OPENAI_API_KEY` and `OPENAI_BASE_URL`, and are read on first use.
    `timeout` is the longest silence, in seconds. `extra_body` is added to each request.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        stream: bool = True,
        retries: int = 2,
        timeout: float = 600,
        temperature: float | None = None,
        max_tokens: int | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        provider, _, self._model = name.partition(":")
        if provider != "openai" or not self._model:
            raise UsageError(
                f"Unknown model {name!r}. Write it as 'openai:MODEL', "
                f"and set `base_url` or {_BASE_URL} for another server that speaks Chat Completions."
            )
        self.name = name
        self.stream = stream
        self.retries = retries
        self._base_url = base_url
        self._api_key = api_key
        self._headers = dict(headers or {})
        environment.keep_secret(api_key)
        self._timeout = {"timeout": httpx.Timeout(timeout, connect=min(timeout, 10)).as_dict()}
        self._options = {"temperature": temperature, "max_tokens": max_tokens}
        self._extra_body = dict(extra_body or {})

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def check(self) -> None:
        self._endpoint  # noqa: B018

    @cached_property
    def _endpoint(self) -> _Endpoint:
        variables = environment.variables()
        base = (self._base_url or variables.get(_BASE_URL) or _OPENAI).strip().rstrip("/")
        key = (variables.get(_KEY, "") if self._api_key is None else self._api_key).strip()
        if not key and base == _OPENAI:
            raise UsageError(f"{self.name} needs a key. Set {_KEY} in the environment or in .env.")
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"The key for {self.name} holds a line break or a foreign character. Copy it again.")
        try:
            url = httpx.URL(base)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError(f"The base URL for {self.name} must look like https://HOST/v1. Check {_BASE_URL}.")
        headers = httpx.Headers({"content-type": "application/json", "user-agent": "trouper"})
        headers.update({"authorization": f"Bearer {key}"} if key else {})
        headers.update(self._headers)
        given = (key, url.password, *self._headers.values(), *url.params.values())
        secrets = [word for each in given for word in each.split() if len(word) >= _SHORTEST_SECRET]
        environment.keep_secret(*secrets)
        return _Endpoint(
            url.copy_with(path=url.path.rstrip("/") + openai_chat.PATH), headers, secrets, http.proxy_for(url)
        )

    @cached_property
    def _settings(self) -> dict[str, Any]:
        settings = {name: value for name, value in self._options.items() if value is not None}
        # OpenAI's reasoning models refuse the old name, and many other servers know no other.
        if "max_tokens" in settings and str(self._endpoint.url).startswith(_OPENAI):
            settings["max_completion_tokens"] = settings.pop("max_tokens")
        return settings | self._extra_body

    async def attempt(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        url, headers, secrets, _ = self._endpoint
        content = to_json(openai_chat.body(self._model, request, stream=self.stream) | self._settings)
        post = httpx.Request("POST", url, headers=headers, content=content, extensions=self._timeout)
        try:
            return await self._exchange(post, openai_chat.Reader(on_text))
        except ModelError as error:
            for secret in secrets:  # A server may quote one, and this message will be stored.
                error.args = (str(error).replace(secret, "[key]"),)
            raise

    async def _exchange(self, post: httpx.Request, reader: openai_chat.Reader) -> Reply:
        try:
            response = await http.send(post, self._endpoint.proxy)
            try:
                await self._read(response, reader)
            finally:
                await response.aclose()
            return reader.reply()
        except httpx.HTTPError as error:
            place = post.url.netloc.decode()
            problem = f"The connection to {self.name} at {place} failed: {explain(error)}"
            raise ModelError(problem, transient=True) from None
        except (ValueError, TypeError, AttributeError) as error:
            problem = f"{self.name} did not answer in Chat Completions ({explain(error)}). Check the base URL."
            raise ModelError(problem, transient=True) from None

    async def _read(self, response: httpx.Response, reader: openai_chat.Reader) -> None:
        if not response.is_success:
            await response.aread()
            raise errors.from_response(response, self.name, _KEY)
        if "text/event-stream" not in response.headers.get("content-type", ""):
            reader.feed(await response.aread())
            reader.is_done = True
            return
        # The last bytes are read so that the connection can be used again, but the reply does not depend on them.
        try:
            async with asyncio.timeout(None) as patience:
                async for event in EventSource(response).aiter_sse():
                    if event.data and not reader.is_done:
                        reader.feed(event.data)
                        if reader.is_done:
                            patience.reschedule(asyncio.get_running_loop().time() + 0.25)
        except (httpx.TransportError, TimeoutError):
            if not reader.is_done:
                raise
