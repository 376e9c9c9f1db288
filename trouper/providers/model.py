"""A model behind an HTTP endpoint."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, Unpack

from cachetools import LRUCache
from pydantic_core import to_json

from trouper import environment
from trouper.errors import AuthError, BadRequest, ModelError, UsageError
from trouper.providers import catalog
from trouper.providers.base import LanguageModel, OnText
from trouper.providers.credentials.keys import require
from trouper.providers.endpoint import Endpoint
from trouper.providers.exchange import exchange
from trouper.providers.messages import Reply, Request, Usage
from trouper.providers.options import ModelOptions, Options
from trouper.providers.prices import Price, listed_cost, listed_window
from trouper.providers.protocols import wire_of
from trouper.providers.protocols.wire import Target

_ABOUT_OUTPUT = re.compile(r"schema|response.?format|output.?(config|format)|text.?format|json.mode|structured", re.I)
_TOOL_PREAMBLE = {"anthropic": 550, "bedrock-converse": 550, "cohere": 1200}  # Tokens that the provider adds.


class Model(LanguageModel):
    """`Model("anthropic:claude-sonnet-4-6")`: a provider of the catalog, and its name for a model.

    Args:
        base_url, api_key: by default the provider's own, which are looked up on first use.
        retries: further attempts after a failure that may pass.
        price: by default the one in `trouper.toml`, or else in the price table.
        context_window: in tokens. By default the one in the price table.
        options: temperature, max_tokens, reasoning_effort, tool_choice, stop, cache, timeout, headers, extra_body.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        stream: bool = True,
        retries: int = 2,
        price: Price | None = None,
        context_window: int | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        environment.keep_secret(api_key)
        if name in catalog.TIERS:
            raise UsageError(f"A tier is several models. Write Router({name!r}), or Agent(model={name!r}).")
        if not isinstance(price, Price | None):
            raise UsageError("A model's `price` must be a Price, such as Price(input=2.5, output=10).")
        self._provider, self._model = catalog.find(name)
        self.name = f"{self._provider.name}:{self._model}"
        self.stream = stream
        self.retries = retries
        self.options = Options.of(options)
        self.price = price or (Price(**rates) if (rates := catalog.user_price(self.name)) else None)
        if context_window is not None:
            self.context_window = context_window
        self._base_url = base_url
        self._api_key = api_key
        self._refused_outputs: LRUCache[bytes, bool] = LRUCache(256)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """An isolated tool may be pickled with a model that it refers to, and its process is to have no key."""
        kept = {name: value for name, value in vars(self).items() if name != "_endpoint"}
        return kept | {"_api_key": None, "options": self.options.model_copy(update={"headers": None})}

    def check(self) -> None:
        self._endpoint  # noqa: B018

    @cached_property
    def _endpoint(self) -> Endpoint:
        if self.stream and self._provider.protocol == "bedrock-converse":
            require("botocore", "aws", "Streaming from Bedrock")
        return Endpoint(self._provider, self._model, self._base_url, self._api_key, self.options.headers or {})

    @cached_property
    def _target(self) -> Target:
        host = self._endpoint.url.host
        return Target(self._model, self.stream, self._provider.dialect, host, tag=f"{self.name}@{host}")

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        return listed_window(self._provider.priced_as, self._model)

    def cost_of(self, usage: Usage) -> float | None:
        return self.price.of(usage) if self.price else listed_cost(self._provider.priced_as, self._model, usage)

    def tokens_in(self, request: Request) -> int:
        preamble = _TOOL_PREAMBLE.get(self._provider.protocol, 0) if request.tools or request.output else 0
        return preamble + super().tokens_in(request)

    def enforces_output(self, request: Request) -> bool:
        """Another server than the vendor's may take a schema and ignore it, or hold to it without showing it."""
        wire = wire_of(self._provider.protocol)
        return (
            self._endpoint.is_vendors and not self._has_refused(request) and wire.enforces_output(self._target, request)
        )

    def _has_refused(self, request: Request) -> bool:
        return bool(request.output and self._refused_outputs.get(to_json(request.output)))

    async def attempt(self, request: Request, on_text: OnText = None) -> Reply:
        output = None if self._has_refused(request) else request.output
        if output is not request.output or self.options.model_fields_set:
            request = replace(request, options=self.options.under(request.options), output=output)
        endpoint, wire = self._endpoint, wire_of(self._provider.protocol)
        try:
            return await exchange(self.name, endpoint, wire, self._target, request, on_text)
        except ModelError as error:
            error.args = (endpoint.redact(str(error)),)  # A server may quote a key, and this will be stored.
            if isinstance(error, AuthError):
                endpoint.forget_key()
            elif type(error) is BadRequest and not error.transient and output and _ABOUT_OUTPUT.search(str(error)):
                # No provider says which of its models take which schemas. The next attempt asks in words.
                self._refused_outputs[to_json(request.output)] = True
                error.transient, error.retry_after = True, 0
            raise
