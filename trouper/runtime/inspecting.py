"""How the fleet stands: what `trouper ps` shows."""

import asyncio
from dataclasses import dataclass

from trouper.actors.kernel import dead
from trouper.actors.kernel.parking import all_parked
from trouper.bus.bus import Bus
from trouper.bus.census import backlog
from trouper.bus.room import Space
from trouper.bus.roster import WorkerInfo


@dataclass(frozen=True, slots=True)
class Fleet:
    workers: list[WorkerInfo]
    backlog: dict[str, int]
    subscriptions: dict[str, int]
    """How many journal entries each has yet to look at."""
    parked: dict[str, str]
    """Actors that the workers' code cannot run, each with the reason."""
    dead_letters: int
    store: Space | None
    """None if the broker tells no limit."""

    @property
    def unhosted(self) -> list[str]:
        """Names that have work, and no worker to do it."""
        hosted = {name for worker in self.workers for name in worker.hosts}
        return sorted(
            name for name, count in (self.backlog | self.subscriptions).items() if count and name not in hosted
        )


async def fleet(bus: Bus) -> Fleet:
    workers, counts = await asyncio.gather(bus.roster.workers(), backlog(bus.streams, bus.subjects))
    return Fleet(
        workers,
        dict(counts),
        {each.name: each.behind for each in await bus.watches.all()},
        {str(each.address): each.reason async for each in all_parked(bus)},
        await bus.notes.count(dead.topic("*")),
        await bus.room.exactly(),
    )
