"""Finding the blobs that no stored message points to any more."""

import time
from collections import defaultdict

from trouper.bus.address import Address
from trouper.bus.blobs import Listed
from trouper.bus.bus import Bus
from trouper.bus.envelope import blob_of
from trouper.bus.replay import read

_IN_FLIGHT = 86_400  # A blob is stored before its message, which may have to wait for room.


async def sweep(bus: Bus, cutoff: float) -> None:
    by_subject: defaultdict[str, list[Listed]] = defaultdict(list)
    async for blob in bus.blobs.listed():
        if blob.time < cutoff:
            by_subject[blob.stored_for].append(blob)
    for subject, blobs in by_subject.items():
        stream = bus.subjects.stream_holding(subject)
        landed_by = time.time() - _IN_FLIGHT
        if stream in (bus.subjects.task_stream, bus.subjects.mail_stream):
            head = await bus.journal.head(Address(*bus.subjects.parts(subject)[1:]))
            landed_by = max(landed_by, head.entry.time if head.entry.is_tombstone else 0)
        if orphans := {each.subject for each in blobs if each.time < landed_by}:
            async for stored in read(bus.streams, stream, subject):
                if kept := blob_of(stored.data):
                    orphans.discard(kept.subject)
            for orphan in orphans:
                await bus.blobs.delete(orphan)
