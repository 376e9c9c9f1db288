"""Which address and which credentials a provider is used with. Deciding that makes no network call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import httpx

from trouper.errors import UsageError
from trouper.providers import addresses, config, references
from trouper.providers.credentials import aws, logins, vault
from trouper.providers.credentials.keys import Keeper, Lease, shared
from trouper.providers.credentials.saved import Saved
from trouper.providers.tables import Provider

_ARGUMENT = "the api_key argument"


class Hint(IntEnum):
    """Of the user's wish to use a provider. The strongest is first."""

    KEY = 0
    ADDRESS = 1
    AMBIENT = 2
    NONE = 3


@dataclass(frozen=True, slots=True)
class Access:
    url: httpx.URL = field(repr=False)
    keeper: Keeper
    source: str
    advice: str
    """For when the key is refused."""
    hint: Hint = Hint.KEY


def find(
    provider: Provider,
    variables: Mapping[str, str],
    base_url: str | None = None,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Access:
    """Raises `UsageError` if something is missing."""
    key = _configured_key(provider, variables, api_key)
    address = (base_url, "the base_url argument") if base_url else addresses.configured(provider, variables)
    # A login's address goes with its key, so it is for another key only where there is no other address.
    login = logins.read().get(provider.account) if not key or not (address or provider.default_url) else None
    if not address and login and login.base_url:
        address = login.base_url, f"`trouper login {provider.name}`"
    url = addresses.parse(provider, *(address or (addresses.default(provider, variables), "its default_url")))
    has_header = bool({key_header(provider), "authorization"} & {*map(str.lower, headers or ()), *provider.headers})
    needs_key = not has_header and _needs_key(provider, url)

    if key:
        keeper, source, hint = key
        if needs_key and keeper.lease and not keeper.lease.key:
            raise UsageError(f"{provider.name} needs a key, and {source} is empty.")
        suspects = [*provider.key_variables[:1], source] if source == _ARGUMENT else [source]
        return Access(url, keeper, source, f"Check {' or '.join(suspects)}.", hint)
    saved = Saved(provider, addresses.origin(url), variables, needs_key)
    lease = saved.lease_of(login)
    if lease.key:
        return Access(url, Keeper(saved, lease), "login", f"Run `trouper login {provider.name}` again.")
    if provider.platform == "aws" and not has_header:
        source, is_seen = aws.chain_source(variables, f"{provider.name} needs a key. {_how_to_give_a_key(provider)}")
        keeper = shared(aws.Chain(aws.Account.of(variables, aws.region_of(provider, variables, url.host))))
        return Access(url, keeper, source, f"Check {source}.", Hint.AMBIENT if is_seen else Hint.NONE)
    if needs_key:
        elsewhere = f" Its login is for {login.origin}." if login and login.origin and login.key else ""
        raise UsageError(f"{provider.name} needs a key.{elsewhere} {_how_to_give_a_key(provider)}")
    hint = Hint.KEY if has_header else Hint.ADDRESS if address or login else Hint.NONE
    return Access(url, Keeper(saved, lease), "a header" if has_header else "no key", _how_to_give_a_key(provider), hint)


def new_login(
    provider: Provider, variables: Mapping[str, str], model: str | None, base_url: str | None
) -> tuple[logins.Login, bool]:
    """One that still lacks its key, and whether it needs one."""
    prefix, _, rest = (model or "").partition(":")
    model = (rest if config.load().canonical(prefix) == provider.name else model or "").strip() or None
    address = (base_url, "--base-url") if base_url else addresses.configured(provider, variables)
    if not (address or provider.default_url or provider.platform == "aws"):
        raise UsageError(f"{provider.name} needs an address. Pass --base-url.")
    url = addresses.parse(provider, *address) if address else httpx.URL(provider.default_url)
    origin = addresses.origin(url) if address and (base_url or not addresses.is_vendors(provider, url)) else None
    login = logins.Login(provider=provider.name, model=model, base_url=base_url, origin=origin)
    return login, provider.platform != "aws" and _needs_key(provider, url)


def key_header(provider: Provider) -> str:
    usual = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}.get(provider.protocol)
    return provider.key_header or usual or ("api-key" if provider.platform == "azure" else "authorization")


def _configured_key(
    provider: Provider, variables: Mapping[str, str], api_key: str | None
) -> tuple[Keeper, str, Hint] | None:
    if api_key is not None:
        return _given(api_key, variables, _ARGUMENT), _ARGUMENT, Hint.KEY
    if name := addresses.first_set(provider.key_variables, variables):
        return _fixed(variables[name]), name, Hint.AMBIENT if provider.ambient else Hint.KEY
    if provider.api_key is None:
        return None
    place = provider.place("api_key")
    if references.STORED.fullmatch(provider.api_key):
        return _given(provider.api_key, variables, place), provider.api_key, Hint.KEY
    source = " and ".join(references.VARIABLE.findall(provider.api_key)) or place
    return _fixed(provider.expanded("api_key", variables)), source, Hint.KEY if provider.api_key else Hint.ADDRESS


def _given(key: str, variables: Mapping[str, str], place: str) -> Keeper:
    if not (stored := references.STORED.fullmatch(key.strip())):
        return _fixed(key)
    store, path, name = stored.groups()
    return shared({"vault": vault.secret, "aws": aws.secret}[store](path, name, variables, place))


def _fixed(key: str) -> Keeper:
    return Keeper(None, Lease(key.strip()))


def _needs_key(provider: Provider, url: httpx.URL) -> bool:
    """At another address than the vendor's there may be a server that asks for none."""
    if provider.oauth or provider.platform == "azure":
        return True
    return url.host == "ollama.com" if provider.platform == "ollama" else addresses.is_vendors(provider, url)


def _how_to_give_a_key(provider: Provider) -> str:
    if provider.key_variables and not provider.oauth:
        return f"Set {provider.key_variables[0]} in the environment or in .env, or run `trouper login {provider.name}`."
    return f"Run `trouper login {provider.name}`."
