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
from trouper.bus.mail import Letter, Mail
from trouper.bus.subjects import CONTROL, WORK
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
        try:
            request = _Request.model_validate(mail.body)
        except ValidationError:
            problem = f"{self._toolset.name!r} is a toolset, which only agents call. Put it in an agent's tools."
            yield from refuse(self._address, mail, UsageError(problem))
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
            return self._answer(caller, await execute(tool, call, self._deps))

        yield Start(f"tool {call.tool}", run)

    def recover(self) -> Decisions:
        if self._began and not self.is_answered:
            yield from self._answer(self._began.caller, Outcome(lost=True))

    def _answer(self, caller: Address, outcome: Outcome, tools: Iterable[ToolSpec] = ()) -> Decisions:
        yield Answered(
            run_id=self._began.run_id if self._began else None, ok=outcome.error is None and not outcome.lost
        )
        answer = Answer(sender=self._address, outcome=outcome, tools=list(tools))
        yield Letter(caller, WORK, Mail(ANSWER, self._address.key, answer.model_dump()))

    def expects_more(self) -> bool:
        return False
