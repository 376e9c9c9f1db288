"""The broker's errors, sorted by what to do next: try again, make room, or give up."""

import re

from trouper.errors import BrokerError, StoreFull

NO_MESSAGE, NOT_DELETED, NO_STREAM, WRONG_SEQUENCE = 10037, 10057, 10059, 10071
SEQUENCE_GONE, IN_USE, NO_PEERS, NOT_CLUSTERED = 10043, 10058, 10005, 10074
_NO_RESOURCES = 10023
_FULL = {10002, _NO_RESOURCES, 10047, 10077}
_PASSING = {
    10004,  # Some servers have not answered.
    10007,  # The stream or consumer has not reached its server yet.
    10008,  # There is no leader.
    10009,  # The server that was asked is no longer the leader.
    10041,  # Raft's own errors.
    10063,  # A new leader has yet to catch up with the log.
    10118,  # The stream is offline.
    10119,  # The consumer is offline.
    10158,  # A write with this id is in flight.
    10164,  # A write to this subject is in flight.
}
# A server that stops or steps down in the middle of a request says so under that request's general code, or none.
_INTERRUPTED = re.compile(r"^raft: |(store is|stream) closed|invalid stream$|stream not valid|shutting down")


class Refused(BrokerError):
    def __init__(self, code: int | None, description: str | None) -> None:
        super().__init__(f"The broker refused a request: {description} (error {code}).")
        self.code = code
        self.description = description or ""


def refusal(code: int | None, description: str | None) -> BrokerError:
    if code in _FULL or (code == NO_PEERS and str(description).endswith("placement, insufficient storage")):
        return StoreFull(f"The broker's store is full ({description}). Run `trouper prune`, or raise its limit.")
    return Refused(code, description)


def will_pass(subject: str, code: int | None, description: str) -> bool:
    """Whether an election or a restart is behind the answer to a request on this subject."""
    if code == _NO_RESOURCES:  # For a consumer, what is lacking is a server that is online.
        return subject.startswith("$JS.API.CONSUMER.")
    if code == NO_PEERS:
        return "peer offline" in description
    return code in _PASSING or _INTERRUPTED.search(description) is not None
