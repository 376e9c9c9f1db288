"""A reasoning effort, in the terms that a model knows."""

from collections.abc import Sequence
from typing import get_args

from trouper.providers.options import Effort

_RANKS = {effort: rank for rank, effort in enumerate(get_args(Effort))}
_BUDGETS = {"none": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576}
GRADED: tuple[Effort, ...] = ("low", "medium", "high")


def nearest(effort: Effort, known: Sequence[Effort]) -> Effort:
    """The least of the `known` levels, which ascend, that is enough. Else the greatest."""
    return next((each for each in known if _RANKS[each] >= _RANKS[effort]), known[-1]) if known else effort


def budget(effort: Effort, cap: int | None) -> int:
    """In tokens. They count against the cap, of which a quarter is kept for the answer."""
    return _BUDGETS[effort] if cap is None else min(_BUDGETS[effort], cap * 3 // 4)
