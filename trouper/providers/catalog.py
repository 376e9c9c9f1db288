"""What a model's name means, and which models are used when none is named."""

import re
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from trouper import environment
from trouper.errors import UsageError
from trouper.providers import access, config, references
from trouper.providers.access import Hint
from trouper.providers.credentials import logins
from trouper.providers.tables import Provider as Provider

TIERS = ("tier1", "tier2", "tier3")
NO_DEFAULT = (
    "No model is named, and no key is at hand to choose one by. Set a key such as OPENAI_API_KEY or ANTHROPIC_API_KEY, "
    "run `trouper login`, or set TROUPER_MODEL=PROVIDER:MODEL. `trouper providers` lists the choices."
)
_USUAL = TIERS.index("tier2")
_VARIABLES = {"default": "TROUPER_MODEL"} | {tier: f"{tier.upper()}_MODELS" for tier in TIERS}


def find(name: str) -> tuple[Provider, str]:
    """The provider of a model such as "openai:gpt-4o", and the model's name there."""
    provider, _, model = (each.strip() for each in name.partition(":"))
    if not (provider and model):
        raise UsageError(f"Unknown model {name!r}. Write it as PROVIDER:MODEL, such as {_likely(provider or model)!r}.")
    return config.provider_named(provider), model


def _likely(bare: str) -> str:
    """What was probably meant by a name that lacks its provider or its model."""
    loaded, (head, _, rest) = config.load(), bare.partition("/")
    if provider := loaded.providers.get(loaded.canonical(head)):
        return f"{provider.name}:{rest or (provider.tiers[_USUAL] if provider.tiers else 'MODEL')}"
    family = re.split("[^a-z]", bare.lower())[0]
    makers = (each for each in loaded.providers.values() if family and any(m.startswith(family) for m in each.tiers))
    return next((f"{each.name}:{bare}" for each in makers), "openai:gpt-4o")


def default_models() -> list[str]:
    """For an agent that names none: models or tiers, to be tried in order. Raises `UsageError` if there is none."""
    if models := _default():
        return models
    raise UsageError(NO_DEFAULT)


def tier_models(tier: str) -> list[str]:
    """The models of that tier alone."""
    at = TIERS.index(tier)
    return _configured(tier) or [f"{each.name}:{each.tiers[at]}" for each in at_hand()]


def chosen_models() -> dict[str, list[str]]:
    """Those of the default, if there is one, and of each tier."""
    tiers = {tier: tier_models(tier) for tier in TIERS}
    return {"default": [model for each in _default() for model in tiers.get(each, [each])]} | tiers


def user_price(name: str) -> Mapping[str, float] | None:
    """From `trouper.toml`, in US dollars for a million tokens."""
    loaded = config.load()
    name = loaded.canonical(name)
    globbed = (price for pattern, price in loaded.prices.items() if fnmatchcase(name, pattern))
    return loaded.prices.get(name) or next(globbed, None)


def at_hand() -> list[Provider]:
    """The providers with tiers that the user seems to want, the last login first.

    Only the strongest hint counts: with a model key at hand, no prompt goes to AWS just because it has credentials.
    """
    variables, saved = environment.variables(), logins.read()
    recency = {login.provider: -at for at, login in enumerate(saved.values(), 1)}
    found: dict[str, tuple[Provider, Hint]] = {}
    for provider in sorted(config.load().providers.values(), key=lambda each: recency.get(each.name, 0)):
        if provider.tiers and provider.account not in found:
            with suppress(UsageError):
                found[provider.account] = provider, access.find(provider, variables).hint
    strongest = min([Hint.AMBIENT, *(hint for _, hint in found.values())])
    return [provider for provider, hint in found.values() if hint == strongest]


def _default() -> list[str]:
    if models := _configured("default"):
        return models
    providers = config.load().providers
    for login in reversed(logins.read().values()):
        provider = providers.get(login.provider)  # It may be another project's.
        if provider and (login.model or provider.tiers):
            with suppress(UsageError):
                access.find(provider, environment.variables())
                return [f"{provider.name}:{login.model or provider.tiers[_USUAL]}"]
    return [f"{each.name}:{each.tiers[_USUAL]}" for each in at_hand()][:1]


def _configured(role: str) -> list[str]:
    variables, variable = environment.variables(), _VARIABLES[role]
    names, place = config.load().models.get(role, ([], ""))
    if variables.get(variable, "").strip(", "):
        names, place = [variables[variable]], variable
    listed = [each.strip() for each in references.expand(",".join(names), variables, place).split(",") if each.strip()]
    try:
        return [each if role == "default" and each in TIERS else _spelt_out(each) for each in listed]
    except UsageError as error:
        raise UsageError(f"{place} is not valid. {error}") from None


def _spelt_out(name: str) -> str:
    provider, model = find(name)
    return f"{provider.name}:{model}"
