"""Guessing that an owner is dead. A wrong guess is safe, but it puts the owner's effects in doubt."""

import asyncio

from trouper.actors.kernel.timing import Timing
from trouper.bus.connection import Connection
from trouper.bus.roster import Answer


class Suspicion:
    """Counts probes and not seconds, so that time for which this worker was itself frozen proves nothing."""

    def __init__(self, connection: Connection, timing: Timing) -> None:
        self._connection = connection
        self._timing = timing
        self._about: object = None
        self._unanswered = self._absent = 0

    def is_dead(self, answer: Answer, head_seq: int) -> bool:
        """Weigh one more unanswered probe, a beat after the last."""
        connection, timing = self._connection, self._timing
        about = (head_seq, connection.reconnects, connection.up.is_set())
        if about != self._about:
            self._about, self._unanswered, self._absent = about, 0, 0
        self._unanswered += 1
        self._absent = self._absent + 1 if answer is Answer.ABSENT else 0

        # After a broker restart a live owner is absent too, until it has reconnected.
        connected_for = asyncio.get_running_loop().time() - connection.connected_at
        settled = connected_for > (timing.grace if connection.reconnects else timing.lease / 2)
        return (self._absent > 1 and settled) or (self._unanswered - 1) * timing.beat >= timing.grace
