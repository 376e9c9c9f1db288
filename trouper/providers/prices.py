"""What a call costs: by a price that the user gives, or by the `genai-prices` table."""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from trouper.errors import UsageError
from trouper.providers.messages import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars for a million tokens. Those read from the cache or written to it cost `input` unless given."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        rates = (self.input, self.output, self.cached or 0, self.cache_write or 0)
        if not all(isinstance(each, int | float) and 0 <= each < float("inf") for each in rates):
            raise UsageError(f"A price is in US dollars for a million tokens, from 0 up, not {self!r:.120}.")

    def of(self, usage: Usage) -> float:
        cost = usage.input_tokens * self.input + usage.output_tokens * self.output
        for count, rate in ((usage.cached_tokens, self.cached), (usage.cache_write_tokens, self.cache_write)):
            cost += 0 if rate is None else count * (rate - self.input)
        return round(max(cost, 0) / 1e6, 12)


def listed_cost(provider: str | None, model: str, usage: Usage) -> float | None:
    if provider is None or not _listed(provider, model):
        return None
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        return float(genai_prices.calc_price(counts, model, provider_id=provider).total_price)
    except ValueError:  # The counts contradict each other.
        return None


def listed_window(provider: str | None, model: str) -> int | None:
    listed = _listed(provider, model) if provider else None
    return listed.context_window if listed else None


@lru_cache(maxsize=1024)
def _listed(provider: str, model: str) -> "ModelInfo | None":
    import genai_prices  # Slow to import.

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider).model
    except LookupError:
        return None
