"""A session's state, folded from its facts. It needs none of the agent's code, so any reader can build it."""

from copy import deepcopy
from typing import Any

from pydantic_core import to_json

from trouper import patch
from trouper.actors.agent import edits, facts
from trouper.actors.agent.conversation import Conversation, fitted
from trouper.actors.agent.turn import (
    MODEL,
    OUTGROWN,
    REJECTED,
    OpenCall,
    Phase,
    Turn,
    apply_to_hooks,
    apply_to_reservation,
)
from trouper.actors.kernel.behavior import Fact
from trouper.actors.runs import state
from trouper.actors.runs.facts import Ended, RunQueued, RunStarted
from trouper.actors.runs.task import Brief
from trouper.actors.tools.notebook import FOR_THE_RUN, SKILLS, Page
from trouper.actors.tools.tool import ToolSpec
from trouper.providers.messages import AssistantMessage, Message, ToolMessage, Usage, UserMessage, is_request
from trouper.providers.output import feedback

RESULT_CHARS = 50_000


class SessionState(state.RunsState[Turn]):
    """Without `result_chars` nothing is ever cut, and its messages are the transcript."""

    def __init__(self, result_chars: int | None = RESULT_CHARS) -> None:
        super().__init__()
        self.result_chars = result_chars
        self.conversation = Conversation(keeps_all=result_chars is None)
        self.pages: dict[str, Page] = {}
        self.growth: int | None = None  # What a prompt was last seen to gain between its reservation and its call.
        self.windows: dict[str, int] = {}  # As overflows have shown them, by model.
        self.remote_tools: dict[str, dict[str, ToolSpec]] = {}

    @property
    def messages(self) -> list[Message]:
        return self.conversation.messages

    def apply(self, fact: Fact) -> None:
        if not fact.type.startswith("session."):
            super().apply(fact)
            return
        match fact:
            case facts.PagesChanged():
                patch.apply(self.pages, deepcopy(fact.patch))
            case edits.Opened():
                self.claims.open(fact.user)
            case edits.Appended():
                self.conversation.add(fitted(fact.messages, self.result_chars))
            case edits.Cleared():
                self.conversation.keep(0)
                self.pages = {}
            case edits.Forked():
                self._take_over(fact)
            case _:
                super().apply(fact)

    def _take_over(self, fork: edits.Forked) -> None:
        conversation, turn = self.conversation, self.turn
        messages, task = fork.transcript if conversation.keeps_all else fork.conversation or fork.transcript
        messages = fitted(messages, self.result_chars)
        conversation.keep(0)
        conversation.add(messages[:task])
        conversation.add(messages[task:], conversation.turns)
        conversation.task = task
        self.pages, self.windows = deepcopy(fork.pages), dict(fork.windows)
        self.remote_tools = dict(fork.remote_tools)
        if turn:
            said, task = fork.transcript
            turn.said = fitted(said[task:], self.result_chars)
            turn.steps, turn.repairs, turn.consulted = fork.steps, fork.repairs, dict(fork.consulted)
            turn.final = facts.ToolReturned(run_id=turn.id, **fork.final) if fork.final else None
            turn.calls = {call.id: OpenCall(call) for call in getattr(said[-1], "tool_calls", ())}
            for answer in fork.answers:
                turn.calls[answer.call_id].phase, turn.calls[answer.call_id].answer = Phase.DONE, answer

    def pages_for(self, task: Brief) -> dict[str, Page]:
        """Those that its run would start with."""
        lasting = {name: page for name, page in self.pages.items() if not name.startswith(FOR_THE_RUN)}
        return lasting | ({SKILLS: dict.fromkeys(task.skills, True)} if task.skills else {})

    def _say(self, turn: Turn, *messages: Message) -> None:
        turn.said += messages
        self.conversation.add(messages, turn.number)

    def _open(self, start: RunStarted, earlier: Turn | None) -> Turn:
        turn = Turn(start, said=[task := UserMessage(as_text(start.input), start.attachments)])
        if earlier:
            self.conversation.withdraw(earlier.number)
        if self.pages or start.skills:
            self.pages = self.pages_for(start)
        self.conversation.begin(task)
        turn.number = self.conversation.turns
        if earlier:
            self._carry_on(turn, earlier)
        return turn

    def _carry_on(self, turn: Turn, earlier: Turn) -> None:
        """The earlier attempt's calls and their results move to the end of the history, so none is made again."""
        is_same = earlier.start.input == turn.start.input
        done = [
            each
            for each in earlier.said[1:]
            if isinstance(each, ToolMessage) or getattr(each, "tool_calls", None) or (is_same and is_request(each))
        ]
        unfinished = [each for each in earlier.last_calls.values() if each.is_unfinished]
        if is_same:  # A plan that was approved for one task is not approved for another.
            turn.final, self.pages = earlier.final, self.pages | earlier.pages
        if unfinished and is_same:
            turn.calls, done = earlier.last_calls, done[: -len(earlier.last_calls)]
            for call in unfinished:
                call.phase, call.answer, call.is_unfinished = Phase.DUE, None, False
        self._say(turn, *done)

    def _close(self, turn: Turn, ended: Ended) -> None:
        turn.pages = {name: page for name, page in self.pages.items() if name.startswith(FOR_THE_RUN)}
        if ended.status == "failed":
            # It may be what the provider refused, and would then fail every later turn.
            self.conversation.drop_unanswered(turn.number)
        elif ended.status == "cancelled" and not isinstance(self.messages[-1], AssistantMessage):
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
                if fact.text.strip() or fact.tool_calls:  # Providers refuse an empty message.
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
                self._steer(turn, self.queue[fact.by])
            case _:
                self._apply_to_history(turn, fact)
                apply_to_hooks(turn, fact)
                apply_to_reservation(turn, fact)

    def _steer(self, turn: Turn, task: RunQueued) -> None:
        turn.steered_by.append(task.run_id)
        turn.steered_at = turn.steps
        self.expiring.pop(task.run_id, None)  # It has started, and ends with the run that it has joined.
        if task.skills:
            self.pages[SKILLS] = self.pages.get(SKILLS, {}) | dict.fromkeys(task.skills, True)
        self._say(turn, UserMessage(as_text(task.input), task.attachments))

    def _apply_failure(self, turn: Turn, fact: facts.ModelFailed) -> None:
        turn.asking, turn.retry_at, turn.cut_at = False, fact.retry_at or 0, fact.cut_at or turn.cut_at
        turn.crashes[MODEL] = turn.crashes.get(MODEL, 0) + 1 if fact.crashed else 0
        self.growth = fact.growth or self.growth
        if fact.usage:
            turn.usage += fact.usage
        if fact.kept.strip():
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
                call.phase, call.question, call.askings = Phase.ASKING, fact, call.askings + 1
            case facts.ApprovalGiven():
                call.phase, call.approved = Phase.DUE, fact.approved
                if fact.arguments is not None and fact.arguments != call.arguments:  # Hooks may yet veto these.
                    call.changed, call.is_edited, call.is_screened = fact.arguments, True, False
            case facts.ToolScreened():
                call.is_screened, call.ask = True, fact.ask
                if fact.arguments is not None:  # Nobody has approved these.
                    call.changed, call.approved = fact.arguments, False
            case facts.ToolRetried():
                call.phase, call.approved = Phase.DUE, call.approved and fact.is_harmless

    def _answer(self, turn: Turn, call: OpenCall, text: str, *, is_error: bool) -> None:
        if call.phase is Phase.RUNNING:
            turn.crashes.pop(call.call.name, None)
        if call.is_edited:
            text = f"[A person changed the arguments to {as_text(call.arguments)}.]\n{text}"
        call.phase, call.answer = Phase.DONE, ToolMessage(call.call.id, call.call.name, text, is_error)
        # Results join the history together, in the order of their calls.
        if all(each.answer for each in turn.calls.values()):
            answers = [each.answer for each in turn.calls.values() if each.answer]
            self._say(turn, *fitted(answers, self.result_chars))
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


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value).decode()
