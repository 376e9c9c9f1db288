"""Errors, sorted by what the caller should do next."""

import signal
import traceback
from typing import ClassVar


class TrouperError(Exception):
    """The root of every error that Trouper raises on purpose. The message names the cause and the fix."""


class UsageError(TrouperError, ValueError):
    """The calling code, its input or a setting is wrong. Trying again will not help."""


class TooLarge(UsageError):
    """A value is over the size limit. Nothing was stored."""


class Conflict(TrouperError):
    """The id, session or decision already belongs to something else."""


class NotFound(TrouperError, LookupError):
    """No such run, approval request, dead letter, group or schedule."""


class BrokerError(TrouperError):
    """The broker cannot be reached, or refuses."""


class StoreFull(BrokerError):
    """The broker has no room. Make some, then try again."""


class Unreadable(TrouperError):
    """This code cannot read what is stored. The data is untouched: run code that can."""


class ActorError(TrouperError):
    """The actor that was asked could not handle the message."""


class ModelError(TrouperError):
    """A model call failed. If it is `transient`, another try may work, after `retry_after` seconds if given.

    `status` is that of a response which refused the request. If the request was `unsent`, no provider has seen it.
    """

    kind: ClassVar = "other"
    transient = False

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        transient: bool | None = None,
        retry_after: float | None = None,
        unsent: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.transient = self.transient if transient is None else transient
        self.retry_after = retry_after
        self.unsent = unsent

    @classmethod
    def of_kind(cls, kind: str) -> type["ModelError"]:
        family = [cls, *cls.__subclasses__(), *BadRequest.__subclasses__()]
        return next((each for each in family if each.kind == kind), cls)


class AuthError(ModelError):
    """The provider refuses the key or the account. Mend that."""

    kind: ClassVar = "auth"


class RateLimited(ModelError):
    """Wait. It is not `transient` if the account's quota is used up."""

    kind: ClassVar = "rate_limit"
    transient = True


class ContextOverflow(ModelError):
    """Send less, or choose a model with a larger window."""

    kind: ClassVar = "context_overflow"


class BadRequest(ModelError):
    """Change the request."""

    kind: ClassVar = "bad_request"


class ModelNotFound(BadRequest):
    """Check the model's name and the base URL."""

    kind: ClassVar = "not_found"


class TransientError(ModelError):
    """The provider, the connection or the stream broke. Try again."""

    kind: ClassVar = "transient"
    transient = True


class CircuitOpen(TransientError):
    """Every model of a router has failed so often that none is asked for now."""


class BudgetSpent(ModelError):
    """A budget has no room for the call, or cannot tell its price."""

    kind: ClassVar = "budget"


class InvalidOutput(ModelError):
    """The model's answer does not fit the type that was asked for, even after it was told so."""

    kind: ClassVar = "invalid_output"


def how_it_ended(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    return f"was killed by {next((each.name for each in signal.Signals if each == -exit_code), f'signal {-exit_code}')}"


def trace(error: BaseException) -> str:
    """A traceback without the chain of causes, whose messages may hold what this one's has had removed."""
    return "".join(["Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__), explain(error)])


def explain(error: BaseException) -> str:
    """One line that says what went wrong."""
    from pydantic_core import ValidationError  # Not at the top: `trouper --help` imports this module.

    if isinstance(error, ValidationError):
        problems = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:10])
        return "; ".join(f"{place}: {problem}" if place else problem for place, problem in problems)
    text = str(error).encode(errors="replace").decode()
    if isinstance(error, TrouperError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
