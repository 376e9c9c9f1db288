"""All that an agent works with, put together from its own tools and hooks and from those of its plugins."""

from collections.abc import Collection, Sequence
from typing import Any

from trouper.actors.hooks.chain import Hooks
from trouper.actors.hooks.hook import check_spelling
from trouper.actors.hooks.plugin import Plugin
from trouper.actors.tools.notebook import Pages
from trouper.actors.tools.tool import ToolSpec, by_name
from trouper.actors.tools.toolset import Remote, Toolset
from trouper.errors import UsageError


class Kit:
    def __init__(self, agent: str, plugins: Sequence[Plugin]) -> None:
        owner, tools = f"The agent {agent!r}", [each for plugin in plugins for each in plugin.tools]
        tools = [*{id(each): each for each in tools}.values()]
        self.plugins = plugins
        self.hooks = Hooks(each for plugin in plugins for each in plugin.hooks)
        self.functions = by_name((each for each in tools if not isinstance(each, Toolset | Remote)), owner)
        self.toolsets = {each.name: each for each in tools if isinstance(each, Toolset)}
        self.remotes = [each.name for each in tools if isinstance(each, Remote)]
        by_name([*self.functions.values(), *(t for s in self.toolsets.values() for t in s.tools.values())], owner)
        if agent in (*self.toolsets, *self.remotes):
            raise UsageError(f"{owner} has a toolset of the same name. Names are addresses: rename one.")
        self.known_tools: dict[str, tuple[ToolSpec, str | None]] = {
            **{each.name: (each.spec, None) for each in self.functions.values()},
            **{t.name: (t.spec, s.name) for s in self.toolsets.values() for t in s.tools.values()},
        }
        specs = {name: spec for name, (spec, _) in self.known_tools.items()}
        for hook in (each for plugin in plugins for each in plugin.hooks):
            check_spelling(hook.tools, specs, f"The hook {hook.name}")
            if hook.check:
                hook.check(specs, self.located)
        self._hiding = [each for each in plugins if type(each).hidden is not Plugin.hidden]

    def hidden(self, pages: Pages) -> Collection[str]:
        return {name for each in self._hiding for name in each.hidden(pages)}

    def located(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        for each in self.plugins:
            arguments = each.located(tool, arguments)
        return arguments
