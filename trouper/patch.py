"""The difference between two JSON values, so that a step stores what it changed and not the whole state.

A patch is a list of changes, each an operation, a path and a value. Unlike JSON Patch it can extend a
list or a text, which is what growing state mostly does.
"""

import operator
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import compress, islice, takewhile
from typing import Any, Literal, TypeAlias

from pydantic_core import to_json

Path: TypeAlias = list[str | int]
Change: TypeAlias = tuple[Literal["set", "extend", "splice", "drop"], Path, Any]


def diff(old: Any, new: Any, path: Path) -> Iterator[Change]:
    if type(old) is not type(new):
        yield "set", path, new
    elif _same(old, new):
        return
    elif isinstance(new, dict):
        yield from _diff_dicts(old, new, path)
    elif isinstance(new, list):
        yield from _diff_lists(old, new, path)
    elif isinstance(new, str) and new.startswith(old):
        yield "extend", path, new[len(old) :]
    else:
        yield "set", path, new


def _same(old: Any, new: Any) -> bool:
    """Unlike `==`, this tells 1 from True, and one order of keys from another."""
    return to_json(old) == to_json(new)


def _diff_dicts(old: dict[str, Any], new: dict[str, Any], path: Path) -> Iterator[Change]:
    kept = list(new)[: len(old)]
    if kept != list(old):
        # A key keeps its place only while the order allows. The rest are set again, at the end.
        remaining = iter(old)
        kept = list(takewhile(lambda key: key in remaining, new))
        yield from (("drop", [*path, key], None) for key in old.keys() - kept)
    before, after = list(map(old.__getitem__, kept)), list(new.values())[: len(kept)]
    if not _same(before, after):
        for key in compress(kept, map(operator.ne, map(to_json, before), map(to_json, after))):
            yield from diff(old[key], new[key], [*path, key])
    yield from (("set", [*path, key], value) for key, value in islice(new.items(), len(kept), None))


def _diff_lists(old: list[Any], new: list[Any], path: Path) -> Iterator[Change]:
    if _same(new[: len(old)], old):
        yield "extend", path, new[len(old) :]
        return
    before, after = list(map(to_json, old)), list(map(to_json, new))
    # The matcher is slow on long lists, so it gets only what lies between their common ends.
    head = _common(before, after)
    tail = _common(before[head:][::-1], after[head:][::-1])
    matcher = SequenceMatcher(None, before[head : len(old) - tail], after[head : len(new) - tail])
    for operation, *span in reversed(matcher.get_opcodes()):  # Last first, so that indexes stay true.
        start, stop, new_start, new_stop = (head + each for each in span)
        if stop - start != new_stop - new_start:
            yield "splice", path, [start, stop, new[new_start:new_stop]]
        elif operation != "equal":
            for at, item in enumerate(new[new_start:new_stop], start):
                yield from diff(old[at], item, [*path, at])


def _common(one: list[bytes], other: list[bytes]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def apply(state: dict[str, Any], patch: list[Change]) -> None:
    for operation, (*parents, last), value in patch:
        holder: Any = state
        for step in parents:
            holder = holder[step]
        if operation == "set":
            holder[last] = value
        elif operation == "extend":
            holder[last] += value
        elif operation == "splice":
            start, stop, items = value
            holder[last][start:stop] = items
        else:
            del holder[last]
