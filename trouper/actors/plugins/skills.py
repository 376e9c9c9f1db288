"""Skills."""

from collections.abc import Iterable
from os import PathLike
from typing import TypeAlias

from trouper.actors.hooks.plugin import Plugin


class Skill:
    pass


Skills: TypeAlias = Skill | str | PathLike[str] | Iterable[Skill | str | PathLike[str]]


def skills_plugin(skills: Skills) -> list[Plugin]:
    return []
