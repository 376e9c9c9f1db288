"""An agent's instructions: text, files and functions, and what plugins and the session add."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from trouper.actors.tools.context import Context
from trouper.errors import UsageError
from trouper.values import accepts

Maker: TypeAlias = Callable[[Context], str | Awaitable[str | None] | None]
Instructions: TypeAlias = str | PathLike[str] | Maker | Sequence["Instructions"]


def parts_of(instructions: Instructions, owner: str) -> list[str | Maker]:
    """Files are read now."""
    if isinstance(instructions, PathLike):
        return [read_text(Path(instructions))]
    if isinstance(instructions, list | tuple):
        return [part for each in instructions for part in parts_of(each, owner)]
    if isinstance(instructions, str) or (callable(instructions) and accepts(instructions, 1)):
        return [instructions]
    raise UsageError(
        f"The instructions of {owner!r} must be text, a Path, a function that takes a Context, or a list of those."
    )


def read_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    return text.strip()


def joined(texts: Iterable[object]) -> str:
    return "\n\n".join(str(each) for each in texts if each)


async def made(parts: Iterable[str | Maker], ctx: Context) -> list[object]:
    texts: list[object] = []
    for part in parts:
        text = part if isinstance(part, str) else part(ctx)
        texts.append(await text if inspect.isawaitable(text) else text)
    return texts
