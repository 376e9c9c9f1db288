"""How long the fleet waits before it gives a worker up. Every worker should use the same values."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Timing:
    lease: float = 2.0
    """A ticket that is not kept alive for this many seconds goes to another worker."""

    grace: float = 15.0
    """An owner that is connected but silent, because it is frozen or its loop is blocked, has this long."""

    @property
    def beat(self) -> float:
        """The time between heartbeats, and between probes of an owner. Nobody is deposed in less."""
        return self.lease / 4
