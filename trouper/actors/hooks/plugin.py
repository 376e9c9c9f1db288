"""`Plugin`: tools, hooks and instructions that belong together."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

from trouper.actors.hooks.hook import Hook
from trouper.actors.runs.task import Brief
from trouper.actors.tools.context import Context
from trouper.actors.tools.notebook import Pages
from trouper.actors.tools.tool import listed
from trouper.actors.tools.toolset import Remote, Toolset
from trouper.errors import UsageError

ToolSource: TypeAlias = Callable[..., Any] | Toolset | Remote
HookSource: TypeAlias = Hook | Iterable["HookSource"]


class Plugin:
    """A subclass can keep what it needs with `ctx.page(name)`, and go by that in `instruct` and `hidden`."""

    def __init__(
        self, name: str, *, tools: Iterable[ToolSource] = (), hooks: HookSource = (), instructions: str = ""
    ) -> None:
        self.name = name
        self.tools = listed(tools, f"The plugin {name!r}")
        self.hooks = flattened(hooks, f"The plugin {name!r}")
        self.instructions = instructions

    def __repr__(self) -> str:
        return f"Plugin({self.name!r})"

    def instruct(self, ctx: Context) -> str:
        """What it adds to the instructions of the next model call. It must not block."""
        return self.instructions

    def hidden(self, pages: Pages) -> Collection[str]:
        """The names of the agent's tools that are not offered for now, and cannot be called."""
        return ()

    def located(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as a policy is to see them, if the tool's paths do not start from the working folder."""
        return arguments

    def check(self, task: Brief) -> None:
        """Raise `UsageError` for a task that cannot be taken."""


def flattened(hooks: HookSource, owner: str) -> tuple[Hook, ...]:
    if isinstance(hooks, Hook):
        return (hooks,)
    if isinstance(hooks, str) or not isinstance(hooks, Iterable):
        raise UsageError(
            f'{owner} takes hooks made by @hook, as in @hook("tool.call.before"), not {hooks!r:.60}. '
            "A file of hooks is read by load_hooks(FILE), and a plugin goes in `plugins`."
        )
    return tuple(each for part in hooks for each in flattened(part, owner))
