"""A session's state, folded from its facts. It needs none of the agent's code, so any reader can build it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from pydantic_core import to_json

from trouper.actors.agent import facts
from trouper.actors.agent.task import Claims
from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs import Ended, Result
from trouper.actors.tools.tool import ToolSpec
from trouper.bus.address import Address
from trouper.providers.messages import AssistantMessage, Message, ToolCall, ToolMessage, Usage, UserMessage
from trouper.values import digest

RESULT_CHARS = 50_000
_CANCELLED = AssistantMessage("[This request was cancelled.]", interrupted=True)


class Phase(Enum):
    DUE = auto()
    ASKING = auto()
    RUNNING = auto()
    DONE = auto()


@dataclass(slots=True)
class OpenCall:
    call: ToolCall
    phase: Phase = Phase.DUE
    attempts: int = 0
    toolset: str | None = None
    approved: bool = False
    question: facts.ApprovalAsked | None = None
    answer: ToolMessage | None = None

    def executor(self, toolset: str) -> Address:
        """Where the current attempt runs. Sending it there twice starts it once."""
        return Address.solo(toolset, f"{self.call.id}-{self.attempts}")


@dataclass(slots=True)
class Turn:
    """The run in progress."""

    start: facts.RunStarted
    usage: Usage = field(default_factory=Usage)
    steps: int = 0
    asking: bool = False  # A model call is in flight.
    failures: int = 0
    retry_at: float = 0
    calls: dict[str, OpenCall] = field(default_factory=dict)
    listed: dict[str, bool] = field(default_factory=dict)  # Remote toolsets asked, and whether each has answered.
    final: facts.ToolReturned | None = None
    stopping: facts.RunStopping | None = None

    @property
    def id(self) -> str:
        return self.start.run_id

    def lister(self, toolset: str) -> Address:
        return Address.solo(toolset, f"list-{digest(self.id)}")

    def calls_in(self, phase: Phase) -> list[OpenCall]:
        return [each for each in self.calls.values() if each.phase is phase]

    def executors(self) -> list[Address]:
        """The toolset actors whose answers are awaited."""
        calls = [each.executor(each.toolset) for each in self.calls_in(Phase.RUNNING) if each.toolset]
        return calls + [self.lister(name) for name, answered in self.listed.items() if not answered]

    def questions(self) -> list[facts.ApprovalAsked]:
        return [each.question for each in self.calls_in(Phase.ASKING) if each.question]


class SessionState:
    def __init__(self, result_chars: int = RESULT_CHARS) -> None:
        self._result_chars = result_chars
        self.messages: list[Message] = []
        self.claims = Claims()
        self.queue: dict[str, facts.RunQueued] = {}
        self.turn: Turn | None = None
        self.reply_to: dict[str, list[str]] = {}  # For each run that has not ended.
        self.results: dict[str, Result] = {}
        self.remote_tools: dict[str, dict[str, ToolSpec]] = {}

    def apply(self, fact: Fact) -> None:
        if self.turn and fact.run_id == self.turn.id and self._apply_to_turn(self.turn, fact):
            return
        match fact:
            case facts.RunQueued():
                self._accept(fact)
                self.queue[fact.run_id] = fact
            case facts.RunStarted():
                if self.queue.pop(fact.run_id, None) is None:
                    self._accept(fact)
                self.turn = Turn(fact)
                self.messages.append(UserMessage(as_text(fact.input), fact.attachments))
            case facts.RunSkipped():
                self._claim(fact)
            case facts.RunJoined():
                self.reply_to[fact.run_id].append(fact.reply_to)
            case Ended():
                self.claims.add(fact.run_id, fact.fingerprint)
                self.results[fact.run_id] = fact.result
                self.queue.pop(fact.run_id, None)
                self.reply_to.pop(fact.run_id, None)
                if self.turn and self.turn.id == fact.run_id:
                    self.turn = None
                    self._close_turn(fact)

    def _accept(self, fact: facts.Accepted) -> None:
        self._claim(fact)
        self.reply_to[fact.run_id] = [fact.reply_to] if fact.reply_to else []

    def _claim(self, fact: facts.Accepted) -> None:
        self.claims.add(fact.run_id, fact.fingerprint)
        self.claims.open(fact.user)

    def _close_turn(self, ended: Ended) -> None:
        last = self.messages[-1]
        if ended.status == "failed" and isinstance(last, UserMessage):
            self.messages.pop()  # It may be what the provider refused, and would then fail every later turn.
        elif ended.status == "cancelled" and not isinstance(last, AssistantMessage):
            self.messages.append(_CANCELLED)  # Or the model would carry the request out in the next turn.

    def _apply_to_turn(self, turn: Turn, fact: Fact) -> bool:
        match fact:
            case facts.ModelCalled():
                turn.asking, turn.retry_at = True, 0
            case facts.ModelReplied():
                turn.asking, turn.failures = False, 0
                turn.steps += 1
                turn.usage += fact.usage
                turn.calls = {call.id: OpenCall(call) for call in fact.tool_calls}
                if fact.text or fact.tool_calls:  # Providers refuse an empty message.
                    self.messages.append(AssistantMessage(fact.text, fact.tool_calls, fact.thinking, fact.echo))
            case facts.ModelFailed():
                turn.asking, turn.retry_at = False, fact.retry_at or 0
                turn.failures += 0 if fact.crashed else 1
                if fact.kept:
                    self.messages.append(AssistantMessage(fact.kept, interrupted=True))
            case facts.CallFact():
                self._apply_to_call(turn, turn.calls[fact.id], fact)
            case facts.ToolsRequested():
                turn.listed[fact.toolset] = False
            case facts.ToolsListed():
                turn.listed[fact.toolset] = True
                if fact.tools is not None:
                    self.remote_tools[fact.toolset] = {spec.name: spec for spec in fact.tools}
            case facts.RunStopping():
                turn.stopping = fact
            case _:
                return False
        return True

    def _apply_to_call(self, turn: Turn, call: OpenCall, fact: facts.CallFact) -> None:
        match fact:
            case facts.ToolCalled():
                call.phase, call.toolset = Phase.RUNNING, fact.toolset
                call.attempts += 1
            case facts.ToolReturned():
                turn.final = turn.final or (fact if fact.final else None)
                self._answer(turn, call, as_text(fact.result), is_error=False)
            case facts.ToolFailed():
                self._answer(turn, call, f"Error: {fact.error}", is_error=True)
            case facts.ToolLost():
                call.phase = Phase.DUE
            case facts.ApprovalAsked():
                call.phase, call.question = Phase.ASKING, fact
            case facts.ApprovalGiven():
                call.phase, call.approved = Phase.DUE, fact.approved

    def _answer(self, turn: Turn, call: OpenCall, text: str, *, is_error: bool) -> None:
        if len(text) > (limit := self._result_chars):
            text = f"{text[:limit]}\n[Cut: these are the first {limit:,} of {len(text):,} characters.]"
        call.phase, call.answer = Phase.DONE, ToolMessage(call.call.id, call.call.name, text, is_error)
        # Results join the history together, in the order of their calls.
        if all(each.answer for each in turn.calls.values()):
            self.messages += [each.answer for each in turn.calls.values() if each.answer]
            turn.calls = {}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()
