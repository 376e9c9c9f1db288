"""Plugins by name."""

from trouper.actors.hooks.plugin import Plugin
from trouper.errors import UsageError


def plugin_of(given: Plugin | str) -> Plugin:
    if not isinstance(given, Plugin):
        raise UsageError(f"{given!r:.60} is not a Plugin.")
    return given
