"""The file of `trouper submit --from`: an input on each line, or in each row."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from trouper.actors.runs.task import Task
from trouper.errors import UsageError
from trouper.runtime.groups import Item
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
    except (ValueError, csv.Error) as error:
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
    rows = (
        row
        for row in csv.reader(lines, delimiter="\t" if suffix == ".tsv" else ",", strict=True)
        if "".join(row).strip()
    )
    names = [name.strip() for name in next(rows, [])]
    names = [name.lower() if name.lower() in ("input", *_OPTIONS) else name for name in names]
    if len(names) == 1 and (";" in names[0] or "\t" in names[0]):
        raise UsageError("The columns must be separated by commas, or by tabs in a .tsv file.")
    if len(set(names)) < len(names) or not all(names):
        raise UsageError("Each column needs a name of its own in the first row.")
    for row in rows:
        if len(row) != len(names):
            raise UsageError(
                f"This row has {len(row)} cells, and the header {len(names)}. Quote cells that hold commas."
            )
        cells = {name: cell.replace("\r\n", "\n").strip() for name, cell in zip(names, row, strict=True)}
        yield _item({name: cell for name, cell in cells.items() if cell or "input" not in cells or name == "input"})


def _item(value: Any) -> Item:
    if not (isinstance(value, dict) and "input" in value):
        return Item(value)
    if unknown := value.keys() - {"input", *_OPTIONS}:
        raise UsageError(f"{min(unknown)!r} cannot stand beside `input`. These can: {', '.join(_OPTIONS)}.")
    return Item(**value)
