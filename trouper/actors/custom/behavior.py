"""A user's actor on the kernel: messages are journaled, handled in order, and their changes journaled."""

import asyncio
import inspect
import logging
import time
from collections import deque
from typing import Any, ClassVar

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from trouper import patch
from trouper.actors.custom.actor import MESSAGE, Actor, ActorContext, handlers_of, name_of, no_handler
from trouper.actors.kernel.behavior import Behavior, Decision, Decisions, Fact, Refuse, Start
from trouper.actors.kernel.quarantine import POISON
from trouper.actors.tools.toolset import turn_away
from trouper.bus.address import Address
from trouper.bus.mail import Mail, Reply
from trouper.errors import ActorError, Unreadable, UsageError, explain, trace
from trouper.loops import is_being_cancelled
from trouper.values import check_no_secret, check_size, digest, plain, typed

log = logging.getLogger("trouper")
_MAX_QUEUED = 1024
_BATCH_SECONDS = 0.005  # Quick handlers share a commit. A slow one does not hold back those before it.


class Received(Fact, frozen=True):
    type = "actor.message.before"
    id: str
    message: dict[str, Any]
    reply_to: str | None


class Handled(Fact, frozen=True):
    type = "actor.message.after"
    id: str
    patch: list[patch.Change]
    answer: Any


class Failed(Fact, frozen=True):
    type = "actor.message.failed"
    id: str
    error: str


class Retrying(Fact, frozen=True):
    type = "actor.message.retrying"
    id: str
    error: str
    retry_at: float


class Lost(Fact, frozen=True):
    """The worker died while it handled this message, or one that followed quickly."""

    type = "actor.message.lost"
    id: str


def backoff(failures: int) -> float:
    return min(0.25 * (1 << min(failures, 16)), 60)


class ActorKind:
    kind: ClassVar = "actor"

    def __init__(self, actor: type[Actor]) -> None:
        self.actor = actor
        self.name = name_of(actor)
        if not handlers_of(actor):
            raise UsageError(f"{actor.__name__} has no handlers. Mark a method with @handler.")
        if required := [name for name, field in actor.model_fields.items() if field.is_required()]:
            raise UsageError(f"{actor.__name__}.{required[0]} needs a default: it is a new actor's state.")

    def activate(self, address: Address, deps: object) -> "Custom":
        return Custom(self.actor, address, deps)


class Custom(Behavior):
    def __init__(self, actor: type[Actor], address: Address, deps: object) -> None:
        self._actor = actor
        self._address = address
        self._deps = deps
        self._state: dict[str, Any] = {}
        self._queue: deque[Received] = deque()
        self._seen: set[str] = set()
        self._handling = False
        self._failures = self._crashes = 0  # Of the first message in the queue.
        self._retry_at = 0.0
        self._singly = 0  # After a crash, what was queued is handled one to a commit, to show which is to blame.

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, Received):
            self._seen.add(fact.id)
            self._queue.append(fact)
        elif isinstance(fact, Handled | Failed):
            self._queue.popleft()
            self._failures, self._crashes, self._retry_at, self._singly = 0, 0, 0, max(self._singly - 1, 0)
            if isinstance(fact, Handled):
                patch.apply(self._state, fact.patch)
        elif isinstance(fact, Retrying):
            self._failures, self._crashes, self._retry_at = self._failures + 1, 0, fact.retry_at
        elif isinstance(fact, Lost):
            self._crashes, self._singly = self._crashes + 1, len(self._queue)

    def check(self) -> None:
        self._load(self._state)

    def _load(self, state: dict[str, Any]) -> Actor:
        try:
            return self._actor.model_validate_json(to_json(state), by_name=True)
        except ValidationError as error:
            raise Unreadable(
                f"The stored state does not fit {self._actor.__name__} ({explain(error)}). "
                "Restore the old fields, or convert them in a `model_validator(mode='before')`."
            ) from None

    def receive(self, mail: Mail, now: float) -> Decisions:
        if mail.kind != MESSAGE:
            problem = f"{self._address.name!r} is an actor, not an agent: use tell or ask."
            yield from turn_away(self._address, mail, problem)
        elif mail.id not in self._seen:
            yield (received := Received(id=mail.id, message=mail.body, reply_to=mail.reply_to))
            if gave_up := mail.body.get("gave_up"):  # A subscription's event, whose only attempt has been made.
                yield from _give_up(received, gave_up[0], 1, gave_up[1])

    def advance(self, now: float) -> Decisions:
        if self._queue and not self._handling and now >= self._retry_at:
            yield Start(f"a handler of {self._actor.__name__}", self._handle_queued)
            self._handling = True

    def deadline(self, now: float) -> float | None:
        return self._retry_at if self._retry_at > now else None

    def risk(self) -> int | None:
        return self._crashes if self._queue else None

    def recover(self) -> Decisions:
        if self._queue:
            yield Lost(id=self._queue[0].id)
            if self._crashes >= POISON:
                cause = f"The worker died {POISON} times in a row while it handled this message, so it is given up."
                yield from _give_up(self._queue[0], cause, POISON)

    async def _handle_queued(self, _: object) -> Decisions:
        decisions: list[Decision] = []
        state, actor, began = self._state, self._load(self._state), time.monotonic()
        for received in list(self._queue):
            try:
                state, actor, made = await self._handle(actor, state, received)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if is_being_cancelled():
                    raise
                log.debug("A handler of %s failed.", self._address, exc_info=True)
                actor, made = self._load(state), self._on_error(received, error)
            decisions += made
            if self._singly or isinstance(made[0], Retrying) or time.monotonic() - began > _BATCH_SECONDS:
                break
        return self._commit(decisions)

    def _on_error(self, received: Received, error: BaseException) -> list[Decision]:
        handler = handlers_of(self._actor).get(received.message["type"])
        failures = received.message.get("failures", 0) + (self._failures if received is self._queue[0] else 0) + 1
        if handler and failures <= handler.retries:
            return [Retrying(id=received.id, error=explain(error), retry_at=time.time() + backoff(failures))]
        return _give_up(received, explain(error), failures, trace(error))

    def _commit(self, decisions: list[Decision]) -> Decisions:
        self._handling = False
        yield from decisions

    async def _handle(
        self, actor: Actor, before: dict[str, Any], received: Received
    ) -> tuple[dict[str, Any], Actor, list[Decision]]:
        if (handler := handlers_of(self._actor).get(received.message["type"])) is None:
            raise no_handler(self._actor, received.message["type"])
        key = digest(f"{self._address} {received.message.get('retry_of', received.id)}")
        context = ActorContext(self._address.session or "", self._deps, key)
        message = typed(handler.message_type, received.message["value"])
        answer = handler.method(actor, message, *([context] if handler.takes_context else []))
        answer = plain(await answer if inspect.isawaitable(answer) else answer, "The answer")

        dumped = actor.model_dump_json(round_trip=True, warnings=False)
        check_size(len(dumped), "The state")
        if '"**********"' in dumped:
            check_no_secret(actor, "The state")
        # So no state is committed that cannot be loaded, and the next handler sees only what a restart would.
        reloaded = self._actor.model_validate_json(dumped, by_name=True)
        after = from_json(dumped)
        handled = Handled(id=received.id, patch=list(patch.diff(before, after, [])), answer=answer)
        body = {"id": received.id, "status": "completed", "output": answer}
        replies = [Reply(received.reply_to, body)] if received.reply_to else []
        return after, reloaded, [handled, *context.letters, *replies]

    def is_full(self) -> bool:
        return len(self._queue) >= _MAX_QUEUED


def _give_up(received: Received, cause: str, attempts: int, traceback: str | None = None) -> list[Decision]:
    mail = Mail(MESSAGE, received.id, received.message, received.reply_to)
    return [Failed(id=received.id, error=cause), Refuse(mail, ActorError(cause), attempts, traceback)]
