"""Permission policies, for `Agent(hooks=[...])`."""

from trouper.actors.plugins.permissions import Policy, allow, allow_all, always_ask, ask, ask_for_writes, deny

__all__ = ["Policy", "allow", "allow_all", "always_ask", "ask", "ask_for_writes", "deny"]
