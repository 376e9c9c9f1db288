"""Counting what streams hold, without reading it."""

from collections import Counter
from collections.abc import AsyncIterator

from trouper.bus.lanes import TASK, WORK, family
from trouper.bus.streams import Streams
from trouper.bus.subjects import Subjects


async def subject_counts(streams: Streams, stream: str, pattern: str = ">") -> AsyncIterator[tuple[str, int]]:
    seen = 0
    while True:
        page = await streams.api(f"STREAM.INFO.{stream}", {"subjects_filter": pattern, "offset": seen})
        counts = page["state"].get("subjects") or {}
        for each in counts.items():
            yield each
        if (seen := seen + len(counts)) >= page.get("total", 0) or not counts:
            return


async def backlog(streams: Streams, subjects: Subjects) -> Counter[str]:
    """For each name, the tasks and the continuing work that wait for a slot or hold one."""
    counts = Counter[str]()
    for stream in (subjects.task_stream, subjects.mail_stream):
        async for subject, count in subject_counts(streams, stream):
            lane, name, _ = subjects.parts(subject)
            if family(lane) in (TASK, WORK):
                counts[name] += count
    return counts
