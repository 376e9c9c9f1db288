"""A model behind an HTTP endpoint."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Unpack

from trouper import environment
from trouper.errors import AuthError, ModelError
from trouper.providers import catalog
from trouper.providers.base import LanguageModel
from trouper.providers.endpoint import Endpoint
from trouper.providers.exchange import exchange
from trouper.providers.messages import Reply, Request
from trouper.providers.options import ModelOptions, Options
from trouper.providers.protocols import wire_of
from trouper.providers.protocols.wire import Target


class Model(LanguageModel):
    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        stream: bool = True,
        retries: int = 2,
        **options: Unpack[ModelOptions],
    ) -> None:
        self._provider, self._model = catalog.find(name)
        self.name = f"{self._provider.name}:{self._model}"
        self.stream = stream
        self.retries = retries
        self.options = Options.of(options)
        self._base_url = base_url
        self._api_key = api_key
        environment.keep_secret(api_key)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def check(self) -> None:
        self._endpoint  # noqa: B018

    @cached_property
    def _endpoint(self) -> Endpoint:
        return Endpoint(self._provider, self._model, self._base_url, self._api_key, self.options.headers or {})

    @cached_property
    def _target(self) -> Target:
        host = self._endpoint.url.host
        return Target(self._model, self.stream, self._provider.dialect, host, tag=f"{self.name}@{host}")

    async def attempt(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        request, wire = replace(request, options=self.options.under(request.options)), wire_of(self._provider.protocol)
        try:
            return await exchange(self.name, self._endpoint, wire, self._target, request, on_text)
        except ModelError as error:
            if isinstance(error, AuthError):
                self._endpoint.forget_key()
            error.args = (self._endpoint.redact(str(error)),)  # A server may quote a key, and this will be stored.
            raise
