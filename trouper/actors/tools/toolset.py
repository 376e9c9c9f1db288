"""A toolset: the executor as an actor, one for each request, on whichever worker hosts its name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationError

from trouper.actors.kernel.behavior import Behavior, Decisions, Fact, Interrupt, Report, Start
from trouper.actors.runs.runner import refuse
from trouper.actors.tools.context import Types
from trouper.actors.tools.executor import Call, Outcome, execute, no_such_tool
from trouper.actors.tools.progress import Progress
from trouper.actors.tools.tool import ToolSpec, by_name
from trouper.bus.address import Address, check_name
from trouper.bus.lanes import CONTROL, WORK, Priority, ranked
from trouper.bus.mail import Letter, Mail
from trouper.errors import UsageError

ANSWER, PROGRESS = "toolset.answer", "toolset.progress"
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
        self.types: dict[str, Types] = {}  # As the agents that were given this toolset declare them.

    def __repr__(self) -> str:
        return f"Toolset({self.name!r}, {list(self.tools)})"

    def activate(self, address: Address, deps: object) -> "Execution":
        return Execution(self, address, deps)


class _Request(BaseModel, frozen=True):
    caller: Address
    priority: Priority
    call: Call | None = None


class Answer(BaseModel, frozen=True):
    sender: Address
    outcome: Outcome
    tools: list[ToolSpec]


def _letter(to: Address, kind: str, request: _Request) -> Letter:
    lane = CONTROL if kind == _CANCEL else ranked(WORK, request.priority)
    return Letter(to, lane, Mail(kind, to.key, request.model_dump()))


def call_letter(to: Address, caller: Address, call: Call) -> Letter:
    return _letter(to, _CALL, _Request(caller=caller, priority=call.origin.priority, call=call))


def list_letter(to: Address, caller: Address, priority: Priority) -> Letter:
    return _letter(to, _LIST, _Request(caller=caller, priority=priority))


def cancel_letter(to: Address, caller: Address, priority: Priority) -> Letter:
    return _letter(to, _CANCEL, _Request(caller=caller, priority=priority))


def _answer_letter(sender: Address, request: _Request, outcome: Outcome, tools: Iterable[ToolSpec] = ()) -> Letter:
    answer = Answer(sender=sender, outcome=outcome, tools=[*tools])
    return Letter(request.caller, ranked(WORK, request.priority), Mail(ANSWER, sender.key, answer.model_dump()))


def _request_in(mail: Mail) -> _Request | None:
    try:
        return _Request.model_validate(mail.body) if mail.kind in (_CALL, _LIST, _CANCEL) else None
    except ValidationError:
        return None


def turn_away(address: Address, mail: Mail, problem: str) -> Decisions:
    """Refuse mail that was meant for another kind of actor. An agent that took this one for a toolset is told."""
    yield from refuse(address, mail, UsageError(problem))
    if request := _request_in(mail):
        yield _answer_letter(address, request, Outcome(error=problem))


class Asked(Fact, _Request, frozen=True):
    type = "toolset.call.queued"


class Began(Fact, frozen=True):
    type = "toolset.call.before"
    id: str
    tool: str


class Answered(Fact, frozen=True):
    """The outcome itself is in this entry's outgoing mail."""

    type = "toolset.call.after"
    ok: bool
    caller: Address


class Execution(Behavior):
    """Answers one request, once."""

    def __init__(self, toolset: Toolset, address: Address, deps: object) -> None:
        self._toolset = toolset
        self._address = address
        self._deps = deps
        self._asked: Asked | None = None
        self._has_begun = self.is_answered = False

    def apply(self, fact: Fact) -> None:
        if isinstance(fact, Asked):
            self._asked = fact
        self._has_begun |= fact.type == Began.type
        self.is_answered |= fact.type == Answered.type

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.is_answered = True

    def receive(self, mail: Mail, now: float) -> Decisions:
        if (request := _request_in(mail)) is None:
            problem = f"{self._toolset.name!r} is a toolset, which only agents call. Put it in an agent's tools."
            yield from turn_away(self._address, mail, problem)
        elif self.is_answered:
            return
        elif mail.kind == _LIST:
            yield from self._answer(request, Outcome(), [each.spec for each in self._toolset.tools.values()])
        elif request.call:
            yield from () if self._asked else [Asked(run_id=request.call.run_id, **vars(request))]
        elif self._has_begun:
            yield Interrupt(self._effect)
        else:
            yield from self._answer(request, Outcome(error="The call was cancelled before it began."))

    @property
    def _due(self) -> Call | None:
        return self._asked.call if self._asked and not (self._has_begun or self.is_answered) else None

    @property
    def _effect(self) -> str:
        return f"tool {self._asked and self._asked.call and self._asked.call.tool}"

    def advance(self, now: float) -> Decisions:
        if not (self._asked and (call := self._due)):
            return
        yield Began(run_id=call.run_id, id=call.id, tool=call.tool)
        if call.tool in self._toolset.tools:
            yield Start(self._effect, partial(self._run, self._asked, call))
        else:
            yield from self._answer(self._asked, no_such_tool(call.tool, list(self._toolset.tools)))

    async def _run(self, request: _Request, call: Call, report: Report) -> Decisions:
        def on_progress(progress: Progress) -> None:
            mail = Mail(PROGRESS, call.id, progress._asdict())
            report(iter([Letter(request.caller, CONTROL, mail)]))

        tool, types = self._toolset.tools[call.tool], self._toolset.types.get(request.caller.name, Types())
        return self._answer(request, await execute(tool, call, self._deps, types, on_progress))

    def risk(self) -> int | None:
        tool = self._toolset.tools.get(self._due.tool) if self._due else None
        return self._due.crashes if self._due and tool and not tool.rules.isolation else None

    def recover(self) -> Decisions:
        if self._asked and self._has_begun and not self.is_answered:
            yield from self._answer(self._asked, Outcome(lost=True))

    def _answer(self, request: _Request, outcome: Outcome, tools: Iterable[ToolSpec] = ()) -> Decisions:
        ok = outcome.error is None and not outcome.lost
        yield Answered(run_id=self._asked.run_id if self._asked else None, ok=ok, caller=request.caller)
        yield _answer_letter(self._address, request, outcome, tools)

    def expects_more(self) -> bool:
        return False
