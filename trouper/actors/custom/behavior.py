"""A user's actor on the kernel: messages are journaled, handled in order, and their changes journaled."""

import asyncio
import inspect
import logging
import time
from collections import deque
from typing import Any, ClassVar

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from trouper.actors.custom import patch
from trouper.actors.custom.actor import MESSAGE, Actor, ActorContext, handlers_of, name_of, no_handler
from trouper.actors.kernel.behavior import Behavior, Decision, Decisions, Fact, Refuse, Start
from trouper.actors.tools.toolset import turn_away
from trouper.bus.address import Address
from trouper.bus.mail import Mail, Reply
from trouper.errors import ActorError, Unreadable, UsageError, explain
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

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, Received):
            self._seen.add(fact.id)
            self._queue.append(fact)
        elif isinstance(fact, Handled | Failed):
            self._queue.popleft()
            if isinstance(fact, Handled):
                patch.apply(self._state, fact.patch)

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
            yield Received(id=mail.id, message=mail.body, reply_to=mail.reply_to)

    def advance(self, now: float) -> Decisions:
        if self._queue and not self._handling:
            yield Start(f"a handler of {self._actor.__name__}", self._handle_queued)
            self._handling = True

    async def _handle_queued(self, _: object) -> Decisions:
        decisions: list[Decision] = []
        state, actor, began = self._state, self._load(self._state), time.monotonic()
        for received in list(self._queue):
            try:
                state, actor, made = await self._handle(actor, state, received)
            except (Exception, SystemExit, asyncio.CancelledError) as error:  # It becomes a dead letter.
                if is_being_cancelled():
                    raise
                log.debug("A handler of %s failed.", self._address, exc_info=True)
                actor = self._load(state)
                mail = Mail(MESSAGE, received.id, received.message, received.reply_to)
                made = [
                    Failed(id=received.id, error=explain(error)),
                    Refuse(mail, ActorError(explain(error))),
                ]
            decisions += made
            if time.monotonic() - began > _BATCH_SECONDS:
                break
        return self._commit(decisions)

    def _commit(self, decisions: list[Decision]) -> Decisions:
        self._handling = False
        yield from decisions

    async def _handle(
        self, actor: Actor, before: dict[str, Any], received: Received
    ) -> tuple[dict[str, Any], Actor, list[Decision]]:
        if (handler := handlers_of(self._actor).get(received.message["type"])) is None:
            raise no_handler(self._actor, received.message["type"])
        context = ActorContext(self._address.session or "", self._deps, digest(f"{self._address} {received.id}"))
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
