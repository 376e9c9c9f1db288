"""What one journal holds, as far as pruning cares. It needs none of the actor's code."""

from collections import Counter

from trouper.actors.budgets.account import asker_of
from trouper.actors.budgets.budget import scope_of
from trouper.actors.budgets.facts import Asked as Reserved
from trouper.actors.custom.behavior import Failed, Handled, Received
from trouper.actors.kernel import dead
from trouper.actors.kernel.dead import MailRefused
from trouper.actors.runs.facts import ENDINGS
from trouper.actors.tools.toolset import Answered, Asked
from trouper.bus.address import Address
from trouper.bus.journal import Committed
from trouper.runtime.groups import header_topic


class Contents:
    def __init__(self) -> None:
        self.pruned_before: set[str] = set()
        self.blobs: list[str | None] = []
        self.seqs: list[int] = []
        self.size = 0
        self._begin()

    def _begin(self) -> None:
        self.last_ending = 0  # The place of its entry.
        self.runs: set[str] = set()
        self.ended: dict[str, bool] = {}  # And whether that is all: its task has come, and will not be retried.
        self.keepers: set[Address] = set()  # Actors whose runs refer to this one.
        self.topics: set[str] = set()  # Dead letters that do.
        self.groups: set[str] = set()
        self.types = Counter[str]()

    def add(self, committed: Committed) -> None:
        self.size += committed.size
        self.seqs.append(committed.seq)
        self.blobs.append(committed.blob)
        if committed.entry.is_tombstone and committed.entry.snapshot:
            self.pruned_before.update(committed.entry.snapshot["runs"])
            self._begin()  # What comes before it is left from a prune that was cut short.
        for type, run_id, data in committed.entry.records:
            self.types[type] += 1
            if run_id and type.startswith("agent.run."):
                self.runs.add(run_id)
                if type in ENDINGS:
                    self.last_ending = len(self.seqs) - 1
                    self.ended[run_id] = data.get("status") == "completed"
                self.keepers.update(map(Address.of_run, filter(None, [data.get("parent")])))
                self.groups.update(header_topic(group) for group, _ in filter(None, [data.get("group")]))
            elif type == Answered.type:
                self.last_ending = len(self.seqs) - 1
                self.keepers.add(Address(*data["caller"]))
            elif type == Reserved.type:
                self.keepers.add(asker_of(data["hold"]))
                budget = str(committed.address.session)
                self.groups.update([header_topic(budget.partition(":")[2])] if scope_of(budget) == "batch" else [])
            elif type == MailRefused.type:
                self.topics.add(dead.topic(data["dead_letter"]))

    def groups_in_need(self) -> set[str]:
        """A group has its runs' results, so it needs only those that it may retry, and its budget."""
        return set() if self.ended and all(self.ended.values()) else self.groups

    @property
    def is_finished(self) -> bool:
        types = self.types
        is_open = (
            types[Asked.type] > types[Answered.type] or types[Received.type] > types[Handled.type] + types[Failed.type]
        )
        return not is_open and len(self.ended) == len(self.runs)
