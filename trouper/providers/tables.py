"""The tables of the catalog and of `trouper.toml`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator, model_validator

from trouper.providers import references
from trouper.providers.protocols import ProtocolName
from trouper.providers.protocols.wire import Dialect


def _listed(value: object) -> object:
    return [each.strip() for each in value.split(",") if each.strip()] if isinstance(value, str) else value


def _key(text: str) -> str:
    return text if references.STORED.fullmatch(text) else references.well_formed(text)


Text = Annotated[str, AfterValidator(references.well_formed)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Header = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$"), AfterValidator(str.lower)]
Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]


class Table(BaseModel, frozen=True, extra="forbid", str_strip_whitespace=True, hide_input_in_errors=True):
    pass


class OAuth(Table, frozen=True):
    client_id: Text
    client_secret: Text = Field(default="", repr=False)
    token_url: Text
    device_url: Text = ""
    authorize_url: Text = ""
    scopes: Names = []
    params: dict[str, str] = {}
    """Sent when the flow starts, such as an audience."""
    redirect_port: int = Field(default=0, ge=0, le=65535)

    @model_validator(mode="after")
    def _has_one_flow(self) -> Self:
        if bool(self.device_url) == bool(self.authorize_url):
            raise ValueError("Give either device_url or authorize_url")
        return self


class Provider(Table, frozen=True):
    name: str
    protocol: ProtocolName = "openai-chat"
    platform: Literal["aws", "azure", "ollama"] | None = None
    """For those whose addresses or credentials have rules of their own."""
    base_url: Text = Field(default="", repr=False)
    default_url: str = ""
    """The vendor's own."""
    url_variables: Names = []
    region: Text = ""
    api_version: Text = ""
    api_key: Annotated[str, AfterValidator(_key)] | None = Field(default=None, repr=False)
    key_variables: Names = []
    key_header: Header | None = None
    """By default, the one that is usual for its protocol and platform."""
    ambient: bool = False
    """Whether its key variable is often set for other purposes."""
    oauth: OAuth | None = None
    headers: dict[Header, Text] = Field(default={}, repr=False)
    shares: str | None = None
    """The provider whose login, address and key are this one's too."""
    aliases: Names = []
    priced_as: str | None = None
    """Its name in the price table."""
    tiers: Names = []
    """Its ablest model, its usual one and its cheapest."""
    dialect: Dialect = Dialect()
    files: dict[str, Path] = Field(default={}, repr=False)
    """Where each field was set."""

    @field_validator("tiers")
    @classmethod
    def _three(cls, models: list[str]) -> list[str]:
        if len(models) not in (0, 1, 3) or not all(models):
            raise ValueError("Give three models, the ablest first, or one for all tiers")
        return models * 3 if len(models) == 1 else models

    @property
    def account(self) -> str:
        return self.shares or self.name

    def place(self, key: str) -> str:
        return f"`providers.{self.name}.{key}` in {self.files.get(key, 'trouper.toml')}"

    def expanded(self, key: str, variables: Mapping[str, str]) -> str:
        return references.expand(getattr(self, key), variables, self.place(key))

    def __reduce__(self) -> tuple[Any, ...]:
        from trouper.providers.config import provider_named

        return provider_named, (self.name,)  # Its fields may hold keys.


class Models(Table, frozen=True):
    default: Names = []
    tier1: Names = []
    tier2: Names = []
    tier3: Names = []


class Price(Table, frozen=True):
    input: Dollars
    output: Dollars
    cached: Dollars | None = None
    cache_write: Dollars | None = None
