"""The file of `trouper submit --from`: an input on each line, or in each row."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from trouper.actors.runs.task import Task
from trouper.errors import UsageError
from trouper.runtime.mapping import Item
from trouper.values import MAX_PAYLOAD

_OPTIONS = ("user", "labels", "context", "priority")


def read(path: Path, shown_as: str) -> Iterator[Item]:
    """`.jsonl` and `.ndjson` have JSON on each line, `.csv` and `.tsv` a header and rows, and any other file text."""
    suffix, line = path.suffix.lower(), 0

    def counted(lines: Iterable[str]) -> Iterator[str]:
        nonlocal line
        for line, text in enumerate(lines, 1):  # noqa: B007
            if "\0" in text:
                raise UsageError("It holds a NUL byte, so it is not UTF-8 text. Save it as UTF-8.")
            yield text

    try:
        if suffix in (".json", ".xlsx", ".xls", ".parquet"):
            raise UsageError("Save it as .jsonl, with one JSON value on each line, or as .csv.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = counted(file)
            for item in _rows(lines, suffix) if suffix in (".csv", ".tsv") else _lines(lines, suffix):
                Task.of(item.input, **item.details)
                yield item
    except UnicodeError:
        raise UsageError(f"{shown_as} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {shown_as}: {error.strerror}.") from None
    except csv.Error as error:
        advice = "Put a cell that has quotes in quotes, and double its own."
        raise UsageError(f"{shown_as}, line {line}: {error}. {advice}") from None
    except ValueError as error:
        raise UsageError(f"{shown_as}{f', line {line}' if line else ''}: {error}") from None


def _lines(lines: Iterable[str], suffix: str) -> Iterator[Item]:
    for line in filter(None, map(str.strip, lines)):
        if suffix in (".jsonl", ".ndjson") or (suffix != ".txt" and line.startswith("{")):
            try:
                value = from_json(line)
            except ValueError as error:
                raise UsageError(f"This is not one JSON value: {str(error).replace('line 1 ', '')}.") from None
            yield _item(value)
        else:
            yield Item(line)


def _rows(lines: Iterator[str], suffix: str) -> Iterator[Item]:
    csv.field_size_limit(MAX_PAYLOAD)
    first = next(filter(str.strip, lines), "")
    separator = max("\t,;" if suffix == ".tsv" else ",;\t", key=first.count)
    rows = csv.reader(chain([] if first.startswith("sep=") else [first], lines), delimiter=separator, strict=True)
    filled = filter(any, ([cell.replace("\r\n", "\n").strip() for cell in row] for row in rows))
    names = [name.lower() if name.lower() in ("input", "session", *_OPTIONS) else name for name in next(filled, [])]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"Two columns are named {repeated[0]!r}. The first row must give each its own name.")
    for row in filled:
        cells = {name: cell for name, cell in zip_longest(names, row, fillvalue="") if cell}
        if "" in cells:
            raise UsageError(
                f"{cells['']!r:.40} is in a column with no name. The first row must name them all, "
                f"and a cell that holds {separator!r} needs quotes."
            )
        if "input" in names:
            labels = {name: cells.pop(name) for name in names if name in cells.keys() - {"input", "session", *_OPTIONS}}
            options = {name: _cell(name, cell) for name, cell in cells.items()}
            labels |= options.pop("labels", {})
            yield _item({"input": ""} | options | ({"labels": labels} if labels else {}))
        else:
            yield Item(cells)


def _cell(name: str, text: str) -> Any:
    if name == "labels" and not text.startswith("{"):
        raise UsageError("`labels` takes a JSON object. Or give each label a column of its own.")
    if name in ("labels", "context") and text.startswith("{"):
        return from_json(text)
    return text.lower() if name == "priority" else text


def _item(value: Any) -> Item:
    if not (isinstance(value, dict) and "input" in value):
        return Item(value)
    if unknown := value.keys() - {"input", *_OPTIONS}:
        raise UsageError(f"{min(unknown)!r} cannot stand beside `input`. These can: {', '.join(_OPTIONS)}.")
    return Item(**value)
