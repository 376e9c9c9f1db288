"""Plugins by name. Nothing that is installed is looked at, let alone imported, until an agent names it."""

from importlib.metadata import entry_points

from trouper.actors.hooks.plugin import Plugin
from trouper.errors import UsageError, explain

GROUP = "trouper.plugins"


def plugin_of(given: Plugin | str) -> Plugin:
    if isinstance(given, Plugin):
        return given
    if not isinstance(given, str):
        raise UsageError(f"{given!r:.60} is not a Plugin, nor the name of an installed one.")
    installed = entry_points(group=GROUP)
    found = {each.value: each for each in installed.select(name=given)}
    if not found:
        names = ", ".join(sorted(installed.names)) or "none"
        raise UsageError(f"No plugin is named {given!r}. Installed, as entry points of {GROUP}: {names}.")
    if len(found) > 1:
        raise UsageError(f"{' and '.join(sorted(found))} are each named {given!r}. Import the one you mean.")
    ((source, entry),) = found.items()
    try:
        loaded = entry.load()
        made = loaded() if callable(loaded) and not isinstance(loaded, Plugin) else loaded
    except Exception as error:
        raise UsageError(f"Cannot load the plugin {given!r} from {source}. {explain(error)}") from error
    if not isinstance(made, Plugin):
        raise UsageError(f"{source} must be a Plugin, or a function that makes one, but gives {made!r:.60}.")
    return made
