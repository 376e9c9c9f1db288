"""A turn's tool calls: which start, which wait for a person, and what becomes of those in doubt."""

from functools import partial
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from trouper.actors.agent import facts
from trouper.actors.agent.state import OpenCall, Phase, SessionState, Turn
from trouper.actors.kernel.behavior import Decisions, Interrupt, Report, Start
from trouper.actors.tools import toolset
from trouper.actors.tools.executor import Call, Outcome, execute, no_such_tool
from trouper.actors.tools.progress import Progress
from trouper.actors.tools.tool import ToolSpec
from trouper.bus.address import Address

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec

DECIDE = "decide"
_IN_DOUBT = "while this call ran, so its outcome is unknown: it may or may not have taken effect."
_UNKNOWN = f"The worker was lost {_IN_DOUBT}"


class Verdict(BaseModel, frozen=True):
    request_id: str
    approved: bool
    reason: str | None = None


class Calls:
    def __init__(self, agent: "AgentSpec", state: SessionState, address: Address, deps: object) -> None:
        self._agent = agent
        self._state = state
        self._address = address
        self._deps = deps

    def tools(self) -> dict[str, tuple[ToolSpec, str | None]]:
        """Each tool's spec, and the toolset that runs it if it does not run here."""
        tools = self._agent.known_tools
        for name in self._agent.remotes:
            listed = self._state.remote_tools.get(name, {})
            tools = {each.name: (each, name) for each in listed.values()} | tools
        return tools

    def name_clash(self) -> str | None:
        seen = set(self._agent.known_tools)
        for name in self._agent.remotes:
            listed = self._state.remote_tools[name].keys()
            if clash := seen & listed:
                return f"The agent has two tools named {min(clash)!r}, one from the toolset {name!r}. Rename one."
            seen |= listed
        return None

    def ask_for_lists(self, turn: Turn) -> Decisions:
        for name in self._agent.remotes:
            if name not in turn.listed:
                yield facts.ToolsRequested(run_id=turn.id, toolset=name)
                yield toolset.list_letter(turn.lister(name), self._address, turn.start.priority)

    def start_due(self, turn: Turn) -> Decisions:
        room = self._agent.limits.parallel_tools - len(turn.calls_in(Phase.RUNNING))
        tools = self.tools()
        for due in turn.calls_in(Phase.DUE):
            if due.call.name not in tools:
                error = _UNKNOWN if due.attempts else no_such_tool(due.call.name, list(tools)).error
                yield self._failed(turn, due, str(error))
                continue
            spec, place = tools[due.call.name]
            if spec.approval and not due.approved and isinstance(due.call.arguments, dict):
                yield self._question(turn, due)
            elif room > 0:
                room -= 1
                yield from self._start(turn, due, place)

    def _start(self, turn: Turn, due: OpenCall, place: str | None) -> Decisions:
        id, name, arguments = due.call.id, due.call.name, due.call.arguments
        yield facts.ToolCalled(run_id=turn.id, id=id, tool=name, arguments=arguments, toolset=place)
        call = Call(id=id, tool=name, arguments=arguments, run_id=turn.id, origin=turn.start, crashes=due.crashes)
        if place:
            yield toolset.call_letter(due.executor(place), self._address, call)
        else:
            yield Start(_effect_of(due), partial(self._run_here, turn, due, call))

    async def _run_here(self, turn: Turn, running: OpenCall, call: Call, report: Report) -> Decisions:
        def on_progress(progress: Progress) -> None:
            report(self.on_progress(turn, call.id, progress._asdict()))

        tool = self._agent.functions[call.tool]
        return self._settle(turn, running, await execute(tool, call, self._deps, self._agent.context, on_progress))

    def risk(self, turn: Turn) -> int | None:
        """Of the calls that would start in this process."""
        tools = (self._agent.functions.get(each.call.name) for each in turn.calls_in(Phase.DUE))
        return max(
            (turn.crashes.get(each.name, 0) for each in tools if each and not each.rules.isolation), default=None
        )

    def on_progress(self, turn: Turn, id: str, progress: dict[str, Any]) -> Decisions:
        if (call := turn.calls.get(id)) and call.phase is Phase.RUNNING:
            yield facts.ToolProgressed(run_id=turn.id, id=id, tool=call.call.name, **progress)

    def on_answer(self, turn: Turn, answer: toolset.Answer) -> Decisions:
        """An answer that nothing awaits is a repeat, or is too late, and stays in the toolset's journal."""
        name = answer.sender.name
        if answer.sender == turn.lister(name) and turn.listed.get(name) is False:
            known = self._state.remote_tools.get(name)
            unchanged = known is not None and list(known.values()) == answer.tools
            yield facts.ToolsListed(run_id=turn.id, toolset=name, tools=None if unchanged else answer.tools)
        for running in turn.calls_in(Phase.RUNNING):
            if running.toolset == name and running.executor(name) == answer.sender:
                yield from self._settle(turn, running, answer.outcome)

    def on_verdict(self, turn: Turn, verdict: Verdict, decision_id: str) -> Decisions:
        for asking in turn.calls_in(Phase.ASKING):
            if asking.question and asking.question.request_id == verdict.request_id:
                id, name = asking.call.id, asking.call.name
                yield facts.ApprovalGiven(run_id=turn.id, id=id, tool=name, decision_id=decision_id, **vars(verdict))
                if not verdict.approved:
                    denied = (
                        f"{_UNKNOWN} A person chose not to repeat it."
                        if asking.attempts
                        else "A person denied this call."
                    )
                    yield self._failed(turn, asking, f"{denied} {verdict.reason or ''}".strip())

    def recover(self, turn: Turn) -> Decisions:
        for running in turn.calls_in(Phase.RUNNING):
            if not running.toolset:  # A toolset outlives its caller's worker, and will answer.
                yield from self._settle(turn, running, Outcome(lost=True))

    def _settle(self, turn: Turn, running: OpenCall, outcome: Outcome) -> Decisions:
        if running.phase is not Phase.RUNNING:
            return
        id, name = running.call.id, running.call.name
        spec, _ = self.tools().get(name, (None, None))
        if outcome.lost:
            yield facts.ToolLost(run_id=turn.id, id=id, tool=name)
            if turn.stopping:
                yield self._cut_short(turn, running)
            elif spec is None or spec.on_crash == "report":
                yield self._failed(turn, running, f"{outcome.error} {_IN_DOUBT}" if outcome.error else _UNKNOWN)
            elif spec.on_crash == "ask":
                yield self._question(turn, running)
        elif outcome.error is not None:
            yield self._failed(turn, running, outcome.error, bool(turn.stopping) and self._may_repeat(running))
        else:
            final = bool(spec and spec.final)
            yield facts.ToolReturned(run_id=turn.id, id=id, tool=name, result=outcome.result, final=final)

    def interrupt(self, turn: Turn) -> Decisions:
        """Close the calls that are not running, and ask the others to stop."""
        for each in list(turn.calls.values()):
            if each.phase is Phase.RUNNING and each.toolset:
                yield toolset.cancel_letter(each.executor(each.toolset), self._address, turn.start.priority)
            elif each.phase is Phase.RUNNING:
                yield Interrupt(_effect_of(each))
            elif each.phase is not Phase.DONE:
                yield self._cut_short(turn, each)

    def _cut_short(self, turn: Turn, call: OpenCall) -> facts.ToolFailed:
        is_safe = not call.attempts or self._may_repeat(call)
        return self._failed(
            turn, call, _UNKNOWN if call.attempts else "The run stopped before this call began.", is_safe
        )

    def _may_repeat(self, call: OpenCall) -> bool:
        spec, _ = self.tools().get(call.call.name, (None, None))
        return spec is not None and spec.on_crash == "retry"

    def give_up(self, turn: Turn) -> Decisions:
        for running in turn.calls_in(Phase.RUNNING):
            error = "The run stopped and this call did not answer. Its outcome is unknown."
            yield self._failed(turn, running, error, self._may_repeat(running))

    def _question(self, turn: Turn, call: OpenCall) -> facts.ApprovalAsked:
        return facts.ApprovalAsked(
            run_id=turn.id,
            id=call.call.id,
            tool=call.call.name,
            arguments=call.call.arguments,
            request_id=f"{turn.id}/{call.call.id.removeprefix('call_')[:8]}{call.attempts}",
            in_doubt=call.attempts > 0,
        )

    def _failed(self, turn: Turn, call: OpenCall, error: str, unfinished: bool = False) -> facts.ToolFailed:
        return facts.ToolFailed(
            run_id=turn.id, id=call.call.id, tool=call.call.name, error=error, unfinished=unfinished
        )


def _effect_of(call: OpenCall) -> str:
    return f"tool {call.call.name} ({call.call.id})"
