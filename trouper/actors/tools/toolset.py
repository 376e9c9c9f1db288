"""A toolset: the executor as an actor, one for each request, on whichever worker hosts its name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationError

from trouper.actors.kernel.behavior import Behavior, Decisions, Fact, Interrupt, Start
from trouper.actors.runs import refuse
from trouper.actors.tools.executor import Call, Outcome, execute, no_such_tool
from trouper.actors.tools.tool import ToolSpec, by_name
from trouper.bus.address import Address, check_name
from trouper.bus.lanes import CONTROL, WORK
from trouper.bus.mail import Letter, Mail
from trouper.errors import UsageError

ANSWER = "toolset.answer"
_CALL, _LIST, _CANCEL = "toolset.call", "toolset.list", "toolset.cancel"


@dataclass(frozen=True, slots=True)
class Remote:
    name: str


def remote(name: str) -> Remote:
    """The toolset of that name, which some worker hosts. None of its code is needed here."""
    return Remote(check_name(name, "toolset name"))


class Toolset:
    """Tools that run at an address of their own, so that they can be placed and scaled apart from agents."""

    kind: ClassVar = "toolset"

    def __init__(self, name: str, tools: Iterable[Callable[..., Any]]) -> None:
        self.name = check_name(name, "toolset name")
        self.tools = by_name(tools, f"The toolset {name!r}")
        self.context_types: dict[str, Any] = {}  # As the agents that were given this toolset declare them.

    def __repr__(self) -> str:
        return f"Toolset({self.name!r}, {list(self.tools)})"

    def activate(self, address: Address, deps: object) -> "Execution":
        return Execution(self, address, deps)


class _Request(BaseModel, frozen=True):
    caller: Address
    call: Call | None = None


class Answer(BaseModel, frozen=True):
    sender: Address
    outcome: Outcome
    tools: list[ToolSpec]


def _letter(to: Address, lane: str, kind: str, request: _Request) -> Letter:
    return Letter(to, lane, Mail(kind, to.key, request.model_dump()))


def call_letter(to: Address, caller: Address, call: Call) -> Letter:
    return _letter(to, WORK, _CALL, _Request(caller=caller, call=call))


def list_letter(to: Address, caller: Address) -> Letter:
    return _letter(to, WORK, _LIST, _Request(caller=caller))


def cancel_letter(to: Address, caller: Address) -> Letter:
    return _letter(to, CONTROL, _CANCEL, _Request(caller=caller))


def _answer_letter(sender: Address, to: Address, outcome: Outcome, tools: Iterable[ToolSpec] = ()) -> Letter:
    return Letter(
        to, WORK, Mail(ANSWER, sender.key, Answer(sender=sender, outcome=outcome, tools=[*tools]).model_dump())
    )


def _request_in(mail: Mail) -> _Request | None:
    try:
        return _Request.model_validate(mail.body) if mail.kind in (_CALL, _LIST, _CANCEL) else None
    except ValidationError:
        return None


def turn_away(address: Address, mail: Mail, problem: str) -> Decisions:
    """Refuse mail that was meant for another kind of actor. An agent that took this one for a toolset is told."""
    yield from refuse(address, mail, UsageError(problem))
    if request := _request_in(mail):
        yield _answer_letter(address, request.caller, Outcome(error=problem))


class Began(Fact, frozen=True):
    type = "toolset.call.before"
    caller: Address
    id: str
    tool: str


class Answered(Fact, frozen=True):
    """The outcome itself is in this entry's outgoing mail."""

    type = "toolset.call.after"
    ok: bool


class Execution(Behavior):
    """Answers one request, once."""

    def __init__(self, toolset: Toolset, address: Address, deps: object) -> None:
        self._toolset = toolset
        self._address = address
        self._deps = deps
        self._began: Began | None = None
        self.is_answered = False

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, Began):
            self._began = fact
        self.is_answered |= isinstance(fact, Answered)

    def receive(self, mail: Mail, now: float) -> Decisions:
        if (request := _request_in(mail)) is None:
            problem = f"{self._toolset.name!r} is a toolset, which only agents call. Put it in an agent's tools."
            yield from turn_away(self._address, mail, problem)
            return
        if self.is_answered:
            return
        if self._began:
            if mail.kind == _CANCEL:
                yield Interrupt(f"tool {self._began.tool}")
        elif request.call:
            yield from self._begin(request.caller, request.call)
        elif mail.kind == _LIST:
            yield from self._answer(request.caller, Outcome(), [each.spec for each in self._toolset.tools.values()])
        else:
            yield from self._answer(request.caller, Outcome(error="The call was cancelled before it began."))

    def _begin(self, caller: Address, call: Call) -> Decisions:
        yield Began(run_id=call.run_id, caller=caller, id=call.id, tool=call.tool)
        if (tool := self._toolset.tools.get(call.tool)) is None:
            yield from self._answer(caller, no_such_tool(call.tool, list(self._toolset.tools)))
            return

        async def run(_: object) -> Decisions:
            context_type = self._toolset.context_types.get(caller.name, Any)
            return self._answer(caller, await execute(tool, call, self._deps, context_type))

        yield Start(f"tool {call.tool}", run)

    def recover(self) -> Decisions:
        if self._began and not self.is_answered:
            yield from self._answer(self._began.caller, Outcome(lost=True))

    def _answer(self, caller: Address, outcome: Outcome, tools: Iterable[ToolSpec] = ()) -> Decisions:
        yield Answered(
            run_id=self._began.run_id if self._began else None, ok=outcome.error is None and not outcome.lost
        )
        yield _answer_letter(self._address, caller, outcome, tools)

    def expects_more(self) -> bool:
        return False
