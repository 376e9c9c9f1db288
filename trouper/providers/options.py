"""How a model is asked. A model's own options are overridden by those of a run or a call."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, TypedDict

from pydantic import BaseModel, Field, JsonValue, ValidationError, field_validator

from trouper.errors import UsageError, explain

SECRET_HEADER = re.compile("auth|(?<!idempotency-)key|token(?!s)|secret|cookie|password|credential", re.IGNORECASE)
_HOLDERS = ("generationConfig", "inferenceConfig")
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens", "n_predict")
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh"]


class ModelOptions(TypedDict, total=False):
    temperature: float | None
    max_tokens: int | None
    reasoning_effort: Effort | None
    tool_choice: str | None
    stop: str | Sequence[str] | None
    cache: bool | None
    timeout: float | None
    headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None


class Options(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    """`ModelOptions`, validated. None leaves the choice to the provider."""

    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    max_tokens: int | None = Field(default=None, gt=0, lt=2**31)
    reasoning_effort: Effort | None = None
    tool_choice: str | None = None
    """"auto", "none", "required", or a tool's name."""
    stop: list[str] | None = None
    cache: bool | None = None
    """Whether to mark the prompt for caching, where that must be asked for."""
    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    headers: dict[str, str] | None = Field(default=None, repr=False)
    extra_body: dict[str, JsonValue] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("headers")
    @classmethod
    def _sendable(cls, headers: dict[str, str] | None) -> dict[str, str] | None:
        for name, value in (headers or {}).items():
            if not (name.replace("-", "_").isidentifier() and (name + value).isascii() and value.isprintable()):
                raise ValueError(f"the header {name!r:.40} must be one line of ASCII")
        return headers and {name.lower(): value.strip() for name, value in headers.items()}

    @field_validator("extra_body")
    @classmethod
    def _one_priced_reply(cls, body: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        if "model" in (body or ()):
            raise ValueError("name the model as the model, or it would be priced as another")
        if (body or {}).get("n", 1) != 1:
            raise ValueError("only one reply is read, so `n` would pay for others in vain")
        return body

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if unknown := given.keys() - cls.model_fields.keys():
            raise UsageError(f"A model has no option {min(unknown)!r}. It has: {', '.join(cls.model_fields)}.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise UsageError(f"A model's option is not valid. {explain(error)}") from None

    def under(self, stronger: "Options") -> Self:
        if stronger is self or not stronger.model_fields_set:
            return self
        changes = {name: value for name, value in vars(stronger).items() if value is not None}
        for name in changes.keys() & {"headers", "extra_body"}:
            changes[name] = merged(getattr(self, name) or {}, changes[name])
        return self.model_copy(update=changes)

    @property
    def most_output(self) -> int | None:
        """The user's cap on a reply, however it is given."""
        if not (body := self.extra_body):
            return self.max_tokens
        holders = [body, *(each for key in _HOLDERS if isinstance(each := body.get(key), dict))]
        caps = [cap for holder in holders for key in _CAPS if isinstance(cap := holder.get(key), int | float)]
        return int(max([*caps, self.max_tokens or 0])) or None

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")


def merged(base: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged at every depth, and anything else is replaced."""
    return base | {
        key: merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in over.items()
    }
