"""The catalog, under the `[providers]`, `[models]` and `[prices]` of the user's and the project's `trouper.toml`."""

import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from trouper import environment
from trouper.errors import UsageError
from trouper.providers import references
from trouper.providers.options import merged
from trouper.providers.protocols.wire import Dialect
from trouper.providers.tables import Models, OAuth, Price, Provider, Table

SECTIONS = ("providers", "models", "prices")
_SHARED = ("base_url", "url_variables", "api_key", "key_variables", "headers", "oauth")
_OTHER_SECRETS = ("VAULT_TOKEN", "VAULT_SECRET_ID", "ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_AD_TOKEN")
_UNLISTED = ("name", "files", "default_url", "ambient", "shares")  # Only the catalog has a use for them.
_LONGEST_NAME = 24


T = TypeVar("T", bound=Table)


@dataclass
class Config:
    providers: dict[str, Provider]
    models: dict[str, tuple[list[str], str]] = field(default_factory=dict)
    """For the default and each tier: the names, and where they were set."""
    prices: dict[str, Mapping[str, float]] = field(default_factory=dict)
    """The strongest first."""

    def canonical(self, name: str) -> str:
        """The name of a provider or a model, without aliases."""
        provider, colon, model = (each.strip() for each in name.partition(":"))
        own = (each.name for each in self.providers.values() if provider.lower() in each.aliases)
        return f"{next(own, provider.lower())}{colon}{model}"


@cache
def built_in() -> dict[str, Provider]:
    table = tomllib.loads((files(__package__) / "catalog.toml").read_text())
    dialects = tomllib.loads((files(__package__) / "protocols" / "dialects.toml").read_text())
    return {name: Provider(name=name, dialect=dialects.get(name, {}), **fields) for name, fields in table.items()}


def load() -> Config:
    return _parse(environment.config_files())


def provider_named(name: str) -> Provider:
    config = load()
    if provider := config.providers.get(config.canonical(name)):
        return provider
    named = f" {name!r}" if len(name) <= _LONGEST_NAME else ""  # A longer one may be a key, typed by mistake.
    known = ", ".join(sorted(config.providers))
    raise UsageError(
        f"Unknown provider{named}.{_close_to(name, config.providers.values())} There are {known}. "
        "Add others to trouper.toml, under [providers.NAME]."
    )


def _close_to(name: str, providers: Iterable[Provider]) -> str:
    names = {word: each.name for each in reversed([*providers]) for word in (each.priced_as, *each.aliases, each.name)}
    close = get_close_matches(name.lower(), filter(None, names), 1, cutoff=0.7)
    return f" Did you mean {names[close[0]]!r}?" if close else ""


@lru_cache(maxsize=8)
def _parse(sources: tuple[environment.ConfigFile, ...]) -> Config:
    config = Config(dict(built_in()))
    for source in sources:
        document, file = source.parse(), source.path
        for name, table in _tables(document, "providers", file):
            _override(config, name, table, file)
        models = _valid(Models, document.get("models", {}), "models", file)
        config.models |= {key: (names, f"`models.{key}` in {file}") for key, names in models if names}
        prices = {
            config.canonical(name): _valid(Price, table, f'prices."{name}"', file).model_dump(exclude_none=True)
            for name, table in sorted(_tables(document, "prices", file), key=lambda each: -len(each[0]))
        }
        for name in prices:
            _check_priced(config, name, file)
        config.prices = prices | {name: price for name, price in config.prices.items() if name not in prices}
    for name, provider in config.providers.items():
        if provider.shares in config.providers:
            config.providers[name] = _sharing(provider, config.providers[provider.shares])
        elif not (provider.base_url or provider.default_url or provider.url_variables or provider.platform):
            close = _close_to(name, built_in().values())
            raise UsageError(f"`providers.{name}` in {provider.files['name']} needs a base_url.{close}")
    return config


def _check_priced(config: Config, name: str, file: Path) -> None:
    provider, colon, _ = name.partition(":")
    is_users = file.parent == environment.user_folder()  # The provider may be another project's.
    if not ((colon and (is_users or provider in config.providers)) or {*provider} & {*"*?["}):
        close = _close_to(provider, config.providers.values()) if colon else ""
        raise UsageError(f'`prices."{name}"` in {file} must be PROVIDER:MODEL, of a known provider.{close}')


def _tables(document: dict[str, Any], section: str, file: Path) -> Iterable[tuple[str, dict[str, Any]]]:
    tables = document.get(section, {})
    if not (isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())):
        heading = '[prices."PROVIDER:MODEL"]' if section == "prices" else "[providers.NAME]"
        raise UsageError(f"`{section}` in {file} must hold only tables, each headed {heading}.")
    return tables.items()


def _override(config: Config, written: str, table: dict[str, Any], file: Path) -> None:
    name = config.canonical(written)
    if not re.fullmatch(r"[a-z0-9][\w.-]*", name):
        raise UsageError(f"The provider {written!r} in {file} needs a name of letters, digits, dots and dashes.")
    own = _valid(Provider, {**table, "name": name}, f"providers.{written}", file)
    before = config.providers.get(name, own)
    changes = {key: getattr(own, key) for key in own.model_fields_set} | {
        "headers": before.headers | own.headers,
        "dialect": Dialect(**merged(before.dialect.model_dump(exclude_unset=True), table.get("dialect", {}))),
        "files": before.files | dict.fromkeys(own.model_fields_set, file),
    }
    if own.base_url and own.api_key is not None:  # They go together, and the vendor's variables go with neither.
        changes = {"key_variables": [], "url_variables": []} | changes
    after = before.model_copy(update=changes)
    # A provider that someone took the trouble to add comes before the built-in ones.
    config.providers = {name: after} | config.providers if before is own else config.providers
    config.providers[name] = after


def _sharing(provider: Provider, owner: Provider) -> Provider:
    if "base_url" in provider.files:  # The other's key is not for this address.
        return provider.model_copy(update={"shares": None})
    taken = {key: getattr(owner, key) for key in _SHARED if key not in provider.files}
    return provider.model_copy(update=taken | {"files": owner.files | provider.files})


def _valid(kind: type[T], table: object, heading: str, file: Path) -> T:
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        # A misspelt key is also a missing one, and is the better one to name.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place, why = [str(each) for each in problem["loc"]], problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        holder: type[BaseModel] = kind if len(place) == 1 else OAuth if place[0] == "oauth" else Dialect
        why = f"The keys there are {', '.join(key for key in holder.model_fields if key not in _UNLISTED)}"
    elif problem["type"] == "model_type":
        why = "It must be a table"
    raise UsageError(f"`{'.'.join([heading, *place])}` in {file} is not valid. {why}.")


def _secret_variables() -> Iterator[str]:
    yield from _OTHER_SECRETS
    for provider in (*built_in().values(), *load().providers.values()):
        yield from () if provider.ambient else provider.key_variables
        texts = [
            provider.api_key or "",
            *provider.headers.values(),
            provider.oauth.client_secret if provider.oauth else "",
        ]
        if re.search("[@?]", provider.base_url):
            texts.append(provider.base_url)
        yield from references.VARIABLE.findall(" ".join(texts))


environment.keep_variables_secret(_secret_variables)  # Whatever runs tools has loaded settings, and so this.
