"""What a kind of actor implements: plain decisions, which the kernel records and then carries out."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

from pydantic import BaseModel, Field, ValidationError

from trouper.bus.address import Address
from trouper.bus.journal import Record
from trouper.bus.lanes import WORK
from trouper.bus.mail import Letter, Mail, Note, Reply
from trouper.errors import TrouperError, Unreadable, explain

_FACTS: dict[str, type["Fact"]] = {}


class Fact(BaseModel, frozen=True):
    """A typed event. A subclass sets `type`, and its fields hold JSON's types only."""

    type: ClassVar[str]
    is_stored: ClassVar = True
    run_id: str | None = Field(default=None, exclude=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if "type" in vars(cls) and cls.is_stored:
            _FACTS[cls.type] = cls

    def record(self) -> Record:
        return Record(self.type, self.run_id, self.__pydantic_serializer__.to_python(self))

    @staticmethod
    def of(record: Record) -> "Fact":
        if record.type not in _FACTS:
            raise Unreadable(f"This Trouper does not know the event {record.type!r}. Upgrade Trouper.")
        try:
            return _FACTS[record.type].model_validate({**record.data, "run_id": record.run_id})
        except ValidationError as error:
            raise Unreadable(f"A stored {record.type!r} event is not valid: {explain(error)}") from None


def fact_types() -> list[str]:
    return list(_FACTS)


class TakenOver(Fact, frozen=True):
    type = "actor.takeover"
    actor: str
    previous: str
    worker: str


class Start(NamedTuple):
    """Perform an effect.

    It returns an unstarted generator of decisions, which the kernel runs in its next step, against the
    state as it is by then. On the way it may `Report` more of them, or none, to say that there is `progress`.
    """

    id: str
    effect: Callable[["Report"], Awaitable["Decisions"]]


class Interrupt(NamedTuple):
    """Cancel an effect. If it returns all the same, its decisions count."""

    id: str


class Refuse(NamedTuple):
    """Make mail a dead letter, and tell its sender why."""

    mail: Mail
    error: TrouperError
    attempts: int = 1
    traceback: str | None = None
    run_id: str | None = None  # The run that fails with it.


Decision: TypeAlias = Fact | Letter | Reply | Note | Start | Interrupt | Refuse
Decisions: TypeAlias = Iterator[Decision]
Report: TypeAlias = Callable[[Decisions | None], None]


class Behavior(ABC):
    """One actor's state and rules. It does no I/O outside the effects that it starts.

    Each fact that a method yields is applied before the method resumes, and all that one step
    yields is committed together or not at all.
    """

    @abstractmethod
    def apply(self, fact: Fact) -> None:
        """Fold in one fact, new or replayed."""

    @abstractmethod
    def receive(self, mail: Mail, now: float) -> Decisions:
        """Take one message. The same `mail.id` may come more than once."""

    def screen(self, mail: Mail) -> Awaitable[Decisions] | None:
        """In place of `receive`, for mail that the user's code must see before anything of it is recorded.

        The actor does nothing else meanwhile, and after a crash it is done again.
        """
        return None

    def on_commit(self, when: str, records: list[Record]) -> Awaitable[object] | None:
        """Told "before" and "after" each append, or "error"."""
        return None

    def advance(self, now: float) -> Decisions:
        """Make the next move, if one is due. Called until it yields nothing; changes nothing before it yields."""
        return iter(())

    def is_due(self, now: float) -> bool:
        return next(self.advance(now), None) is not None

    def risk(self) -> int | None:
        """How many workers in a row were lost to what the next move would start. None if it starts nothing here."""
        return None

    def recover(self) -> Decisions:
        """The last owner is gone, and so are the effects that it had started."""
        return iter(())

    def progress(self) -> Iterable[Fact]:
        """News from effects in flight, to be announced but not stored."""
        return ()

    def check(self) -> None:  # noqa: B027
        """Raise `Unreadable` if the replayed state does not fit this code."""

    def deadline(self, now: float) -> float | None:
        """When, after `now`, `advance` must be called even if nothing has happened."""
        return None

    def trouble(self) -> tuple[str, float] | None:
        """What whoever is on call should know, and until when it holds."""
        return None

    def lane(self) -> str:
        """Where the wake-up for `deadline` waits for a slot."""
        return WORK

    def snapshot(self) -> dict[str, Any] | None:
        """The whole state, from an actor whose state stays small while its journal grows."""
        return None

    def restore(self, snapshot: dict[str, Any]) -> None:  # noqa: B027
        """Begin from a snapshot, or from the tombstone of a pruned journal."""

    def fits(self, snapshot: dict[str, Any]) -> bool:
        """False if this code would have folded another state. The journal is then replayed."""
        return True

    def needs_past(self, news: Mail | Fact) -> bool:
        """Whether this concerns something that the snapshot has left out. If so, `recall` comes first."""
        return False

    def recall(self, past: Self) -> None:  # noqa: B027
        """Fill in what the snapshot has left out, from a replay of all that it stands in for."""

    def is_full(self) -> bool:
        """Whether new tasks should stay in the broker for now."""
        return False

    def expects_more(self) -> bool:
        """Whether more mail is likely, so that the state is worth keeping for a moment."""
        return True


class Kind(Protocol):
    """Something a worker can host: all the actors of one name."""

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    def activate(self, address: Address, deps: object) -> Behavior: ...


class SystemKind(NamedTuple):
    """Actors that need no code of the user's, and that every worker hosts."""

    name: str
    behavior: Callable[[Address], Behavior]
    kind: str = "system"

    def activate(self, address: Address, deps: object) -> Behavior:
        return self.behavior(address)
