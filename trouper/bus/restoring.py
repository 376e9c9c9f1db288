"""The mark of a restore that has not finished: an empty stream, which outlives a restore that is killed."""

from trouper.bus.connection import Unavailable
from trouper.bus.streams import NO_STREAM, Streams
from trouper.bus.subjects import Subjects
from trouper.errors import BrokerError


def mark_of(subjects: Subjects) -> str:
    return f"{subjects.namespace}_restoring"


async def refuse_if_half_restored(streams: Streams, subjects: Subjects) -> None:
    """With some streams and not others, workers would repeat what was done, or drop what was not."""
    try:
        await streams.connection.request("$JS.API.INFO")
    except Unavailable:
        return  # Preparing the streams says why.
    if await streams.api(f"STREAM.INFO.{mark_of(subjects)}", unless={NO_STREAM}):
        raise BrokerError(
            f"A restore of the namespace {subjects.namespace} has not finished. "
            "Wait for it or, if it was stopped, run `trouper restore` again."
        )
