"""The requests that an account has yet to grant. Those under one set of terms never hold up those under another."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from trouper.actors.budgets.budget import METRICS, Amount
from trouper.actors.budgets.facts import Asked, Terms
from trouper.actors.kernel.slots import Rota
from trouper.bus.lanes import PRIORITIES, Priority

_terms = lru_cache(maxsize=256)(Terms.model_validate_json)


class _Line(NamedTuple):
    is_parked: bool
    terms: str
    priority: Priority


class _Row(NamedTuple):
    """Compact, since a whole batch may wait here."""

    least: tuple[float, ...]
    most: tuple[float, ...]
    begin_within: float
    script: str | None


class Lines:
    def __init__(self) -> None:
        self._lines: dict[_Line, OrderedDict[str, _Row]] = {}
        self._rota = Rota()

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def __contains__(self, hold: str) -> bool:
        return self._line_of(hold) is not None

    @property
    def parked(self) -> int:
        return sum(len(rows) for line, rows in self._lines.items() if line.is_parked)

    def _line_of(self, hold: str) -> _Line | None:
        return next((line for line, rows in self._lines.items() if hold in rows), None)

    def add(self, asked: Asked) -> None:
        least, most = (tuple(amount[metric] for metric in METRICS) for amount in (asked.least, asked.most))
        line = _Line(False, asked.terms.model_dump_json(), asked.priority)
        self._lines.setdefault(line, OrderedDict())[asked.hold] = _Row(least, most, asked.begin_within, asked.script)

    def remove(self, hold: str, *, is_served: bool = False, parks: bool = False) -> None:
        if line := self._line_of(hold):
            if is_served:
                self._rota.note(line.priority, self._priorities(line))
            row = self._lines[line].pop(hold)
            if not self._lines[line]:
                del self._lines[line]
            if parks:
                self._lines.setdefault(line._replace(is_parked=True), OrderedDict())[hold] = row

    def _priorities(self, like: _Line) -> list[Priority]:
        return [each for each in PRIORITIES if like._replace(priority=each) in self._lines]

    def heads(self) -> Iterator[tuple[Asked, bool]]:
        """The next request under each set of terms, and whether it is parked. The parked have waited longest."""
        for line in sorted({each._replace(priority="normal") for each in self._lines}, reverse=True):
            line = line._replace(priority=self._rota.next(self._priorities(line)))
            hold, (least, most, begin_within, script) = next(iter(self._lines[line].items()))
            asked = Asked(
                hold=hold,
                priority=line.priority,
                least=_amount(least),
                most=_amount(most),
                terms=_terms(line.terms),
                begin_within=begin_within,
                script=script,
            )
            yield asked, line.is_parked

    def of_script(self, script: str) -> list[tuple[str, Priority]]:
        lines = self._lines.items()
        return [(hold, line.priority) for line, rows in lines for hold, row in rows.items() if row.script == script]

    def snapshot(self) -> list[Any]:
        return [[*line, [[hold, *row] for hold, row in rows.items()]] for line, rows in self._lines.items()]

    def restore(self, snapshot: list[Any]) -> None:
        for *line, rows in snapshot:
            self._lines[_Line(*line)] = OrderedDict((hold, _Row(*row)) for hold, *row in rows)


def _amount(values: tuple[float, ...]) -> Amount:
    return dict(zip(METRICS, values, strict=True))
