"""The providers that a model's name can begin with."""

import tomllib
from functools import cache
from importlib.resources import files

from pydantic import BaseModel

from trouper.errors import UsageError
from trouper.providers.protocols import ProtocolName
from trouper.providers.protocols.wire import Dialect

TIERS = ("tier1", "tier2", "tier3")


class Provider(BaseModel, frozen=True, extra="forbid"):
    name: str
    protocol: ProtocolName = "openai-chat"
    base_url: str = ""
    url_variables: list[str] = []
    key_variables: list[str] = []
    key_header: str = "authorization"
    headers: dict[str, str] = {}
    aliases: list[str] = []
    priced_as: str | None = None
    """Its name in the price table."""
    tiers: list[str] = []
    """Its ablest model, its usual one and its cheapest."""
    dialect: Dialect = Dialect()


@cache
def _built_in() -> dict[str, Provider]:
    table = tomllib.loads((files(__package__) / "catalog.toml").read_text())
    dialects = tomllib.loads((files(__package__) / "protocols" / "dialects.toml").read_text())
    providers = [Provider(name=name, dialect=dialects.get(name, {}), **fields) for name, fields in table.items()]
    return {name: each for each in providers for name in (each.name, *each.aliases)}


def find(name: str) -> tuple[Provider, str]:
    """The provider of a model such as "openai:gpt-4o", and the model's name there."""
    provider, _, model = name.strip().partition(":")
    if provider not in _built_in() or not model:
        raise UsageError(f"Unknown model {name!r}. Write it as PROVIDER:MODEL, such as 'openai:gpt-4o'.")
    return _built_in()[provider], model


def default_models() -> list[str]:
    """For an agent that names none: models or tiers, to be tried in order. Raises `UsageError` if there is none."""
    return ["openai:gpt-4o"]


def tier_models(tier: str) -> list[str]:
    """The models of that tier alone."""
    return []


def user_price(name: str) -> dict[str, float] | None:
    return None
