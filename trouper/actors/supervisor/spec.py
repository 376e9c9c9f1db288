"""`Supervisor`: a group of agents that are started together, watched, and restarted."""

from collections.abc import Iterable
from typing import ClassVar

from trouper.actors.runs.runnable import Definition, Runnable, runnable_name
from trouper.actors.supervisor.restarts import Policy, Strategy
from trouper.actors.supervisor.supervision import Supervision
from trouper.bus.address import Address, check_name
from trouper.errors import UsageError


class Supervisor(Definition):
    """Gives its input to each child, on whichever worker hosts it. Its output has each child's, by name.

    Args:
        children: agents, workflows, other supervisors, or their names.
        strategy: "one_for_one" restarts only the child that failed, from where it had got to.
            "one_for_all" stops the others too, and starts them all from the beginning.
        restarts, within: the budget. One more failure than this in so many seconds is escalated: the supervisor
            stops its children and fails, to be restarted by its own supervisor, or else to become a dead letter.
        backoff, max_backoff: seconds before a restart, doubled for each recent one.
    """

    kind: ClassVar = "supervisor"

    def __init__(
        self,
        name: str,
        children: Iterable[Runnable],
        *,
        strategy: Strategy = "one_for_one",
        restarts: int = 3,
        within: float = float("inf"),
        backoff: float = 1,
        max_backoff: float = 60,
    ) -> None:
        self.name = check_name(name, "supervisor name")
        self.children = () if isinstance(children, str) or not isinstance(children, Iterable) else tuple(children)
        self.policy = Policy.of(
            strategy=strategy, restarts=restarts, within=within, backoff=backoff, max_backoff=max_backoff
        )
        self._names = [runnable_name(each) for each in self.children]
        if not self._names:
            raise UsageError(f"The supervisor {name!r} takes a list of children: agents, supervisors or their names.")
        if len({name, *self._names}) <= len(self._names):
            raise UsageError(f"The supervisor {name!r} and each of its children need a name of their own.")

    def __repr__(self) -> str:
        return f"Supervisor({self.name!r}, {self._names})"

    def activate(self, address: Address, deps: object) -> Supervision:
        return Supervision(address, self._names, self.policy)
