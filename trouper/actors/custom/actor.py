"""`Actor` and `@handler`: how a user defines a kind of actor."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple, TypeVar, get_type_hints, overload

from pydantic import BaseModel

from trouper.bus.address import Address, check_name, new_id
from trouper.bus.lanes import TASK, WORK
from trouper.bus.mail import Letter, Mail
from trouper.errors import UsageError
from trouper.times import Span, Time, start_time
from trouper.values import storable

F = TypeVar("F", bound=Callable[..., Any])
MESSAGE = "message"


class Actor(BaseModel, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"):
    """Subclass this. The fields are the state of one actor, and each needs a default.

    The kind's name is the class's in snake case, unless `actor_name` is set.
    """

    actor_name: ClassVar[str | None] = None


@overload
def handler(method: F, /) -> F: ...
@overload
def handler(*, retries: int = 0) -> Callable[[F], F]: ...
def handler(method: F | None = None, /, *, retries: int = 0) -> Any:
    """Mark a method, sync or async, as the handler of the message type that its first parameter names.

    What it returns answers an `ask`. Its changes to the state are committed once, or not at all if it
    raises. After a crash it may be called again, so anything else that it does should be idempotent.
    A second parameter is given an `ActorContext`.

    If it raises, it is tried up to `retries` more times, with backoff, while later messages wait.
    """
    if not (isinstance(retries, int) and retries >= 0):
        raise UsageError(f"`retries` must be a whole number, 0 or more, not {retries!r}.")
    if method is None:
        return partial(handler, retries=retries)
    method.__dict__["_handler_retries"] = retries
    return method


@dataclass(frozen=True, slots=True)
class ActorContext:
    key: str
    deps: Any
    idempotency_key: str
    """The same each time that one message is handled."""
    letters: list[Letter] = field(default_factory=list, repr=False)

    def tell(
        self, actor: type[Actor] | str, key: str, message: object, *, delay: Span | None = None, at: Time | None = None
    ) -> None:
        """Send a message once this one's change of state is committed, and only then. It is not awaited."""
        self.letters.append(letter_for(actor, key, mail_for(actor, message), start_time(delay, at)))


class Handler(NamedTuple):
    method: Callable[..., Any]
    message_type: Any
    answer_type: Any
    takes_context: bool
    retries: int


def name_of(actor: type[Actor] | str) -> str:
    if not isinstance(actor, str):
        actor = actor.actor_name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", actor.__name__).lower()
    return check_name(actor, "actor name")


@cache
def handlers_of(actor: type[Actor]) -> dict[str, Handler]:
    """By the name of the message's class, which is all that travels with it."""
    found: dict[str, Handler] = {}
    methods = {name: each for base in reversed(actor.__mro__) for name, each in vars(base).items()}
    for method in methods.values():
        if not inspect.isfunction(method) or "_handler_retries" not in vars(method):
            continue
        hints, (_, *parameters) = get_type_hints(method), inspect.signature(method).parameters
        kind = hints.get(parameters[0]) if parameters else None
        if not (isinstance(kind, type) and _is_message_type(kind)):
            raise UsageError(f"{method.__qualname__} must take a message: a pydantic model or a dataclass.")
        if kind.__name__ in found:
            raise UsageError(f"{actor.__name__} has two handlers for {kind.__name__}. Keep one.")
        found[kind.__name__] = Handler(
            method, kind, hints.get("return", Any), len(parameters) > 1, vars(method)["_handler_retries"]
        )
    return found


def no_handler(actor: type[Actor], message_type: str) -> UsageError:
    known = ", ".join(handlers_of(actor)) or "nothing"
    return UsageError(f"{actor.__name__} has no handler for {message_type}. It handles {known}.")


def mail_for(actor: type[Actor] | str, message: object, id: str | None = None, reply_to: str | None = None) -> Mail:
    kind = type(message)
    if not _is_message_type(kind):
        raise UsageError(f"A message must be a pydantic model or a dataclass, not {message!r:.60}.")
    if not isinstance(actor, str) and kind.__name__ not in handlers_of(actor):
        raise no_handler(actor, kind.__name__)
    value = storable(message, "The message")
    return Mail(MESSAGE, id or new_id(), {"type": kind.__name__, "value": value}, reply_to)


def letter_for(actor: type[Actor] | str, key: str, mail: Mail, at: float | None) -> Letter:
    """One that is delayed has been accepted long before it is due, so it does not queue behind new tasks."""
    to = Address.of(name_of(actor), key)
    return Letter(to, TASK, mail) if at is None else Letter(to, WORK, mail).at(at)


def _is_message_type(kind: type) -> bool:
    return issubclass(kind, BaseModel) or is_dataclass(kind)
