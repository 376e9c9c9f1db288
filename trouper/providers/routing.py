"""`Router`: several models that stand in for each other. And what the name of a model or a tier means."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

from trouper.errors import ModelError, UsageError
from trouper.providers import catalog
from trouper.providers.base import LanguageModel, OnText
from trouper.providers.breaker import Breaker
from trouper.providers.merging import Merger
from trouper.providers.messages import Reply, Request
from trouper.providers.model import Model
from trouper.times import Span, seconds

log = logging.getLogger("trouper")
ModelChoice: TypeAlias = str | LanguageModel | Sequence[str | LanguageModel]


class Router(LanguageModel):
    """Asks each model in turn, until one answers.

    Args:
        choices: models, their names, or "tier1" to "tier3". A tier is its own models and then those of the lower ones.
        failures, cooldown: a model that fails so many times in a row is passed over for so long.
        merge: for how long an identical request gets the same reply, at no cost.
    """

    def __init__(
        self, *choices: ModelChoice, failures: int = 5, cooldown: Span = 30, merge: Span | None = None
    ) -> None:
        models = _flattened(choices)
        if isinstance(merge, bool):
            raise UsageError('Router(merge=...) is for how long replies are shared, such as "10s".')
        if not models or not all(isinstance(each, str | LanguageModel) for each in models):
            raise UsageError(
                "A model is a name like 'openai:gpt-4o', a tier like 'tier2', a Model, or a list of those."
            )
        if any(isinstance(each, Router) for each in models):
            raise UsageError("A Router cannot be one of several models. List its own models in its place.")
        if not (isinstance(failures, int) and failures > 0):
            raise UsageError(f"Router(failures=...) must be a whole number above zero, not {failures!r}.")
        self._given = [Model(each) if isinstance(each, str) and each not in catalog.TIERS else each for each in models]
        self.name = ", ".join(each if isinstance(each, str) else each.name for each in self._given)
        self._new_breaker = partial(Breaker, failures, seconds(cooldown, "`cooldown`"))
        self._merger = None if merge is None else Merger(seconds(merge, "`merge`"))

    def __repr__(self) -> str:
        return f"Router({self.name!r})"

    @cached_property
    def members(self) -> Sequence[LanguageModel]:
        """Tiers and keys are looked up on first use. A model that lacks its key is left out, if another has one."""
        ready, problems = [], []
        for model in (member for each in self._given for member in _members_of(each)):
            try:
                model.check()
                ready.append(model)
            except UsageError as error:
                problems.append(str(error))
        if not ready:
            advice = f"There is no model for {self.name}. Set {self.name.upper():.5}_MODELS, or run `trouper login`."
            raise UsageError(" ".join(problems) or advice)
        for problem in problems:
            log.warning("A model is left out of %s. %s", self.name, problem)
        self.retries = max(each.retries for each in ready)
        return ready

    @cached_property
    def _breakers(self) -> list[Breaker]:
        return [self._new_breaker() for _ in self.members]

    def check(self) -> None:
        self.members  # noqa: B018

    def pick(self, start: int) -> int | None:
        """If none at all is worth asking, the one that soonest will be. To ask it then fails at once."""
        breakers = self._breakers
        places = range(start, len(breakers))
        soonest = None if start else min(places, key=lambda place: breakers[place].open_until)
        return next((place for place in places if not breakers[place].is_open), soonest)

    def passed_over(self) -> list[ModelError]:
        return [each.refusal() for each in self._breakers if each.is_open]

    async def attempt(self, request: Request, on_text: OnText = None) -> Reply:
        """For a model that wraps this one. The text comes whole, since `on_text` cannot take any back."""
        return await self.round(request)

    async def ask(self, place: int, request: Request, on_text: OnText = None) -> Reply:
        ask = partial(self._ask_guarded, place, request, on_text)
        return await (self._merger.share(place, request, ask) if self._merger else ask())

    async def _ask_guarded(self, place: int, request: Request, on_text: OnText) -> Reply:
        if (breaker := self._breakers[place]).is_open:
            raise breaker.refusal()
        breaker.admit()
        try:
            reply = await super().ask(place, request, on_text)
        except ModelError as error:
            breaker.note(error)
            raise
        breaker.note(None)
        return reply


def _members_of(given: str | LanguageModel) -> Sequence[LanguageModel]:
    if isinstance(given, LanguageModel):
        return [given]
    names = (name for tier in catalog.TIERS[catalog.TIERS.index(given) :] for name in catalog.tier_models(tier))
    return [Model(name) for name in dict.fromkeys(names)]


def _flattened(choices: Sequence[ModelChoice]) -> list[Any]:
    listed = (
        each.split(",") if isinstance(each, str) else each if isinstance(each, list | tuple) else [each]
        for each in choices
    )
    return [model.strip() if isinstance(model, str) else model for each in listed for model in each]


def model_of(choice: ModelChoice | None) -> LanguageModel:
    """None is the default model, which is looked up now."""
    choice = catalog.default_models() if choice is None else choice
    models = _flattened([choice])
    if len(models) == 1 and isinstance(models[0], LanguageModel):
        return models[0]
    if len(models) == 1 and isinstance(models[0], str) and models[0] not in catalog.TIERS:
        return Model(models[0])
    return Router(*models)
