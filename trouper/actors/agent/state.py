"""A session's state, folded from its facts. It needs none of the agent's code, so any reader can build it."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from pydantic_core import to_json

from trouper import patch
from trouper.actors.agent import facts
from trouper.actors.agent.conversation import Conversation, clipped
from trouper.actors.hooks.facts import HooksCalled, HooksLost, HooksReturned
from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs import state
from trouper.actors.runs.facts import Ended, RunStarted
from trouper.actors.tools.notebook import FOR_THE_RUN, SKILLS, Page
from trouper.actors.tools.tool import ToolSpec
from trouper.bus.address import Address
from trouper.providers.messages import AssistantMessage, Message, ToolCall, ToolMessage, Usage, UserMessage
from trouper.providers.output import feedback
from trouper.values import digest

RESULT_CHARS = 50_000
OUTGROWN = "outgrown"  # The cause of a failure that only calls for a larger reservation.
REJECTED = "rejected"  # That of one whose reply a hook or a strategy has turned down.
MODEL, HOOKS = "", "()"  # Their names among those of the tools.
IN_DOUBT = "while this call ran, so its outcome is unknown: it may or may not have taken effect."
UNKNOWN = f"The worker was lost {IN_DOUBT}"
_RESULTS_IN_A_BATCH = 4  # Together, the results of one reply get the room of so many.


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
    crashes: int = 0  # The tool's, when this attempt began. Calls that are lost together count as one.
    toolset: str | None = None
    approved: bool = False
    question: facts.ApprovalAsked | None = None
    answer: ToolMessage | None = None
    is_unfinished: bool = False
    is_screened: bool = False
    ask: str | None = None
    changed: dict[str, Any] | None = None  # Its arguments, by a hook or a person.
    is_edited: bool = False

    @property
    def arguments(self) -> dict[str, Any] | str:
        return self.call.arguments if self.changed is None else self.changed

    def failed(self, turn: "Turn", error: str, unfinished: bool = False) -> facts.ToolFailed:
        return facts.ToolFailed(
            run_id=turn.id, id=self.call.id, tool=self.call.name, error=error, unfinished=unfinished
        )

    def executor(self, toolset: str) -> Address:
        """Where the current attempt runs. Sending it there twice starts it once."""
        return Address.solo(toolset, f"{self.call.id}-{self.attempts}")


@dataclass(slots=True)
class Reservation:
    id: str
    plan: facts.Plan
    grants: dict[str, facts.ReservationGranted] = field(default_factory=dict)
    awaited: str | None = None  # The account that has been asked.
    is_queued: bool = False  # It has said to wait.
    lapses: int = 0  # How often a grant has come too late to use, for want of a slot, say.


@dataclass(slots=True)
class Turn(state.Turn):
    said: list[Message] = field(default_factory=list)  # What it has added to the history.
    steps: int = 0
    asking: bool = False  # A model call is in flight.
    asked: int = 0
    failures: int = 0  # Rounds in which every model failed.
    round: list[facts.ModelFailed] = field(default_factory=list)  # The failures of this one.
    fall_to: int = 0
    repairs: int = 0
    reservation: Reservation | None = None
    reservations: int = 0
    cut_at: int = 0
    retry_at: float = 0
    crashes: dict[str, int] = field(default_factory=dict)  # Workers lost in a row to the model, or to each tool.
    calls: dict[str, OpenCall] = field(default_factory=dict)
    last_calls: dict[str, OpenCall] = field(default_factory=dict)
    listed: dict[str, bool] = field(default_factory=dict)  # Remote toolsets asked, and whether each has answered.
    final: facts.ToolReturned | None = None
    steered_by: list[str] = field(default_factory=list)
    steered_at: int = 0  # The steps it had taken by then.
    consulting: str | None = None  # The point whose hooks are in flight.
    consultations: int = 0
    consulted: dict[str, int] = field(default_factory=dict)  # The last step at which each point's hooks were.
    ending: dict[str, Any] | None = None  # How it would end, while hooks are asked about that.
    has_ended: bool = False  # They have been.
    compacting: facts.Compacting | None = None  # While its summary is awaited.
    is_cut: bool = False  # For this step.
    overflows: int = 0
    can_summarise: bool = True

    def end_round(self) -> None:
        """The model has answered."""
        self.asking, self.failures, self.parked, self.retry_at = False, 0, None, 0
        self.round, self.fall_to, self.cut_at = [], 0, 0
        self.crashes.pop(MODEL, None)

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

    def only_asks(self) -> bool:
        return bool(self.calls) and all(each.phase in (Phase.ASKING, Phase.DONE) for each in self.calls.values())


class SessionState(state.RunsState[Turn]):
    """Without `result_chars` nothing is ever cut, and its messages are the transcript."""

    def __init__(self, result_chars: int | None = RESULT_CHARS) -> None:
        super().__init__()
        self._result_chars = result_chars
        self.conversation = Conversation(keeps_all=result_chars is None)
        self.pages: dict[str, Page] = {}
        self.growth: int | None = None  # What a prompt was last seen to gain between its reservation and its call.
        self.windows: dict[str, int] = {}  # As overflows have shown them, by model.
        self.remote_tools: dict[str, dict[str, ToolSpec]] = {}

    @property
    def messages(self) -> list[Message]:
        return self.conversation.messages

    def apply(self, fact: Fact) -> None:
        if fact.type == facts.PagesChanged.type and isinstance(fact, facts.PagesChanged):
            patch.apply(self.pages, deepcopy(fact.patch))
        else:
            super().apply(fact)

    def _say(self, turn: Turn, *messages: Message) -> None:
        turn.said += messages
        self.messages.extend(messages)

    def _open(self, start: RunStarted, earlier: Turn | None) -> Turn:
        turn = Turn(start, said=[task := UserMessage(as_text(start.input), start.attachments)])
        if earlier:
            moved = {getattr(each, "call_id", id(each)) for each in earlier.said}  # A clipped result is a copy.
            self.conversation.keep([each for each in self.messages if getattr(each, "call_id", id(each)) not in moved])
        elif self.pages:
            self.pages = {name: page for name, page in self.pages.items() if not name.startswith(FOR_THE_RUN)}
        self.pages |= {SKILLS: dict.fromkeys(start.skills, True)} if start.skills else {}
        self.conversation.begin(task)
        if earlier:
            self._carry_on(turn, earlier)
        return turn

    def _carry_on(self, turn: Turn, earlier: Turn) -> None:
        """The earlier attempt's calls and their results move to the end of the history, so none is made again."""
        done = [each for each in earlier.said if isinstance(each, ToolMessage) or getattr(each, "tool_calls", None)]
        unfinished = [each for each in earlier.last_calls.values() if each.is_unfinished]
        is_same = earlier.start.input == turn.start.input
        turn.final = earlier.final if is_same else None
        if unfinished and is_same:
            turn.calls, done = earlier.last_calls, done[: -len(earlier.last_calls)]
            for call in unfinished:
                call.phase, call.answer, call.is_unfinished = Phase.DUE, None, False
        self._say(turn, *done)

    def _close(self, turn: Turn, ended: Ended) -> None:
        last = self.messages[-1]
        if ended.status == "failed" and isinstance(last, UserMessage):
            self.conversation.keep(
                self.messages[:-1]
            )  # It may be what the provider refused, and would then fail every later turn.
        elif ended.status == "cancelled" and not isinstance(last, AssistantMessage):
            # Or the model would carry the request out in the next turn.
            self._say(turn, AssistantMessage("[This request was cancelled.]", interrupted=True))

    def _apply_to_turn(self, turn: Turn, fact: Fact) -> None:
        match fact:
            case facts.ModelCalled():
                turn.asking, turn.retry_at, turn.asked = True, 0, turn.asked + 1
            case facts.ModelReplied():
                turn.end_round()
                turn.steps, turn.is_cut, turn.overflows = turn.steps + 1, False, 0
                turn.usage += fact.usage
                turn.calls = {call.id: OpenCall(call) for call in fact.tool_calls}
                turn.repairs = 0 if fact.tool_calls else turn.repairs
                if fact.text or fact.tool_calls:  # Providers refuse an empty message.
                    self._say(turn, AssistantMessage(fact.text, fact.tool_calls, fact.thinking, fact.echo))
                if fact.usage.input_tokens and fact.saw_all:
                    self.conversation.measured = (
                        len(self.messages),
                        fact.usage.total_tokens - fact.usage.reasoning_tokens,
                    )
            case facts.CallFact():
                self._apply_to_call(turn, turn.calls[fact.id], fact)
            case facts.ModelFailed():
                self._apply_failure(turn, fact)
            case facts.OutputRejected():
                turn.repairs, turn.final = turn.repairs + 1, None
                self._say(turn, feedback(fact.error))
            case facts.ToolsRequested():
                turn.listed[fact.toolset] = False
            case facts.ToolsListed():
                turn.listed[fact.toolset] = True
                if fact.tools is not None:
                    self.remote_tools[fact.toolset] = {spec.name: spec for spec in fact.tools}
            case facts.Steered():
                task = self.queue[fact.by]
                turn.steered_by.append(fact.by)
                turn.steered_at = turn.steps
                self._say(turn, UserMessage(as_text(task.input), task.attachments))
            case _:
                self._apply_to_history(turn, fact)
                _apply_to_hooks(turn, fact)
                _apply_to_reservation(turn, fact)

    def _apply_failure(self, turn: Turn, fact: facts.ModelFailed) -> None:
        turn.asking, turn.retry_at, turn.cut_at = False, fact.retry_at or 0, fact.cut_at or turn.cut_at
        turn.crashes[MODEL] = turn.crashes.get(MODEL, 0) + 1 if fact.crashed else 0
        self.growth = fact.growth or self.growth
        if fact.usage:
            turn.usage += fact.usage
        if fact.kept:
            self._say(turn, AssistantMessage(fact.kept, interrupted=True))
        if fact.feedback:
            self._say(turn, feedback(fact.feedback))
        turn.repairs += fact.cause == REJECTED
        if fact.window:
            self.windows |= dict([fact.window])
            turn.overflows, turn.is_cut, turn.round, turn.fall_to = turn.overflows + 1, False, [], 0
        elif fact.fall_to is not None:
            turn.round += [] if fact.cause in (OUTGROWN, REJECTED) else [fact]
            turn.fall_to = fact.fall_to
        elif not fact.crashed:
            turn.failures, turn.round, turn.fall_to = turn.failures + 1, [], 0

    def _apply_to_call(self, turn: Turn, call: OpenCall, fact: facts.CallFact) -> None:
        match fact:
            case facts.ToolCalled():
                call.phase, call.toolset, call.crashes = Phase.RUNNING, fact.toolset, turn.crashes.get(fact.tool, 0)
                call.attempts += 1
            case facts.ToolReturned():
                turn.final = turn.final or (fact if fact.final else None)
                self._answer(turn, call, as_text(fact.result), is_error=False)
            case facts.ToolFailed():
                call.is_unfinished = fact.unfinished
                self._answer(turn, call, f"Error: {fact.error}", is_error=True)
            case facts.ToolLost():
                call.phase, turn.crashes[fact.tool] = Phase.DUE, call.crashes + 1
            case facts.ApprovalAsked():
                call.phase, call.question = Phase.ASKING, fact
            case facts.ApprovalGiven():
                call.phase, call.approved = Phase.DUE, fact.approved
                if fact.arguments is not None and fact.arguments != call.arguments:  # Hooks may yet veto these.
                    call.changed, call.is_edited, call.is_screened = fact.arguments, True, False
            case facts.ToolScreened():
                call.is_screened, call.ask = True, fact.ask
                call.changed = call.changed if fact.arguments is None else fact.arguments
            case facts.ToolRetried():
                call.phase = Phase.DUE

    def _answer(self, turn: Turn, call: OpenCall, text: str, *, is_error: bool) -> None:
        if call.phase is Phase.RUNNING:
            turn.crashes.pop(call.call.name, None)
        if call.is_edited:
            text = f"[A person changed the arguments to {as_text(call.arguments)}.]\n{text}"
        call.phase, call.answer = Phase.DONE, ToolMessage(call.call.id, call.call.name, text, is_error)
        # Results join the history together, in the order of their calls.
        if all(each.answer for each in turn.calls.values()):
            answers = [each.answer for each in turn.calls.values() if each.answer]
            self._say(turn, *(_fitted(answers, self._result_chars) if self._result_chars else answers))
            turn.calls, turn.last_calls = {}, turn.calls

    def _apply_to_history(self, turn: Turn, fact: Fact) -> None:
        match fact:
            case facts.Compacting() if fact.summarises:
                turn.compacting = fact
            case facts.Compacting():
                turn.is_cut = True
                self.conversation.cut(fact.until, None, fact.clip)
            case facts.Summarised() if fact.reached and turn.compacting:
                turn.compacting = turn.compacting.model_copy(update={"draft": (fact.reached, fact.summary)})
                turn.usage += fact.usage
                turn.end_round()
            case facts.Summarised() | facts.SummaryFailed():
                if isinstance(fact, facts.Summarised) and turn.compacting:
                    self.conversation.cut(turn.compacting.until, fact.summary, turn.compacting.clip)
                turn.is_cut = turn.can_summarise = isinstance(fact, facts.Summarised)
                turn.compacting, turn.usage = None, turn.usage + (fact.usage or Usage())
                turn.end_round()


def _fitted(answers: list[ToolMessage], each_may: int) -> list[ToolMessage]:
    """The short ones stay whole, and the long ones share what room is left."""
    room, limit = _RESULTS_IN_A_BATCH * each_may, each_may
    for done, size in enumerate(sorted(len(each.text) for each in answers)):
        if size > (limit := min(each_may, room // (len(answers) - done))):
            return [replace(each, text=clipped(each.text, limit)) for each in answers]
        room -= size
    return answers


def _apply_to_hooks(turn: Turn, fact: Fact) -> None:
    match fact:
        case HooksCalled():
            turn.consulting, turn.ending, turn.consultations = fact.point, fact.ending, turn.consultations + 1
        case HooksReturned():
            turn.consulting, turn.ending, turn.has_ended = None, None, fact.is_last
            turn.consulted[fact.point] = turn.steps
            turn.crashes.pop(HOOKS, None)
        case HooksLost():
            turn.consulting = None
            turn.crashes[HOOKS] = turn.crashes.get(HOOKS, 0) + fact.crashed


def _apply_to_reservation(turn: Turn, fact: Fact) -> None:
    held = turn.reservation
    match fact:
        case facts.ReservationAsked():
            turn.reservation = held or Reservation(fact.hold, fact.plan)
            turn.reservation.awaited, turn.reservations = fact.budget, turn.reservations + 1
        case facts.ReservationGranted() if held:
            held.grants[fact.budget], held.awaited, held.is_queued = fact, None, False
            _unpark(turn)
        case facts.ReservationQueued() if held:
            held.is_queued = True
        case facts.ReservationReturned() if held:
            held.grants = {id: grant for id, grant in held.grants.items() if id not in fact.budgets}
            held.lapses += fact.were_stale
        case facts.ReservationClosed():
            turn.reservation, turn.retry_at = None, fact.retry_at or 0
            _unpark(turn)


def _unpark(turn: Turn) -> None:
    if turn.parked and turn.parked.hold:  # By now the first model may have room too.
        turn.parked, turn.round, turn.fall_to = None, [], 0


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()
