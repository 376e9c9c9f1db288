"""A turn's tool calls: which start, which wait for a person, and what becomes of those in doubt."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any

from trouper.actors.agent import approvals, facts, screening
from trouper.actors.agent.scene import Errand, Scene
from trouper.actors.agent.turn import IN_DOUBT, UNKNOWN, OpenCall, Phase, Turn
from trouper.actors.kernel.behavior import Decisions, Interrupt, Report, Start
from trouper.actors.tools import toolset
from trouper.actors.tools.executor import Call, Outcome, execute, no_such_tool
from trouper.actors.tools.notebook import Notebook
from trouper.actors.tools.progress import Progress
from trouper.actors.tools.tool import ToolSpec

_WITHHELD = "The call ran, but its result is withheld."


class Calls:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._kit = scene.agent.kit

    def name_clash(self) -> str | None:
        seen = set(self._kit.known_tools) if self._kit.remotes else set()
        for name in self._kit.remotes:
            listed = self._scene.state.remote_tools[name].keys()
            if clash := seen & listed:
                return f"The agent has two tools named {min(clash)!r}, one from the toolset {name!r}. Rename one."
            seen |= listed
        return None

    def ask_for_lists(self, turn: Turn) -> Decisions:
        for name in self._kit.remotes:
            if name not in turn.listed:
                yield facts.ToolsRequested(run_id=turn.id, toolset=name)
                yield toolset.list_letter(turn.lister(name), self._scene.address, turn.start.priority)

    def start_due(self, turn: Turn, now: float) -> Decisions:
        if self._kit.hooks and (yield from screening.screen(self._scene, turn)):
            return
        tools, running = self._scene.offered(), turn.calls_in(Phase.RUNNING)
        room = self._scene.limits.parallel_tools - len(running)
        is_writing = any(self._writes_state(tools.get(each.call.name, (None,))[0]) for each in running)
        for due in turn.calls_in(Phase.DUE):
            if due.call.name not in tools:
                error = UNKNOWN if due.attempts else no_such_tool(due.call.name, list(tools)).error
                yield due.failed(turn, str(error))
                continue
            spec, place = tools[due.call.name]
            if (spec.approval or due.ask) and not due.approved and isinstance(due.arguments, dict):
                yield approvals.question(self._scene, turn, due, now)
            elif room > 0 and not (is_writing and self._writes_state(spec)):
                room, is_writing = room - 1, is_writing or self._writes_state(spec)
                yield from self._start(turn, due, spec, place)

    def _writes_state(self, spec: ToolSpec | None) -> bool:
        """Such calls take turns, or one would undo what another has written."""
        return bool(self._scene.agent.types.state and spec and spec.takes_context and not spec.read_only)

    def _start(self, turn: Turn, due: OpenCall, spec: ToolSpec, place: str | None) -> Decisions:
        id, name, arguments = due.call.id, due.call.name, due.arguments
        yield facts.ToolCalled(run_id=turn.id, id=id, tool=name, arguments=arguments, toolset=place)
        pages = Notebook.copy_of(self._scene.state.pages) if spec.takes_context else "{}"
        call = Call(
            id=id, tool=name, arguments=arguments, run_id=turn.id, origin=turn.start, crashes=due.crashes, pages=pages
        )
        if place:
            yield toolset.call_letter(due.executor(place), self._scene.address, call)
        else:
            yield Start(_effect_of(due), partial(self._run_here, turn, due, call))

    async def _run_here(self, turn: Turn, running: OpenCall, call: Call, report: Report) -> Decisions:
        def on_progress(progress: Progress) -> None:
            report(self.on_progress(turn, call.id, progress._asdict()))

        scene, tool = self._scene, self._kit.functions[call.tool]
        outcome = await execute(tool, call, scene.deps, scene.agent.types, on_progress, scene.recall())
        reviewing = self._reviewed(turn, running, outcome)
        try:
            return await reviewing if reviewing else self._settle(turn, running, outcome)
        except asyncio.CancelledError:
            return self._settle(turn, running, Outcome(error=f"{_WITHHELD} The run stopped before hooks had seen it."))

    def _reviewed(self, turn: Turn, running: OpenCall, outcome: Outcome) -> Awaitable[Decisions] | None:
        """None if no hook is to see the outcome."""
        point = "tool.call.after" if outcome.error is None else "tool.call.error"
        is_hooked = self._kit.hooks and not outcome.lost and self._scene.hooks(point, running.call.name)
        return self._review(turn, running, outcome, point) if is_hooked else None

    async def _review(self, turn: Turn, running: OpenCall, outcome: Outcome, point: str) -> Decisions:
        errand, is_error = self._scene.errand(turn.id, turn.start, outcome.changes), outcome.error is not None
        spec = self._spec(running) or ToolSpec(name=running.call.name, description="", parameters={})
        value = outcome.error if is_error else outcome.result
        ruling = await errand.consult(point, value, spec, arguments=running.arguments)
        if ruling.action == "retry" and running.attempts <= self._scene.limits.repairs and not turn.stopping:
            return self._again(turn, running, errand)
        if ruling.action in ("veto", "retry"):
            outcome = Outcome(error=ruling.reason if is_error else f"{_WITHHELD} {ruling.reason}")
        else:
            outcome = Outcome(error=ruling.value) if is_error and not ruling.action else Outcome(result=ruling.value)
        return self._settle(turn, running, outcome, errand)

    def _again(self, turn: Turn, running: OpenCall, errand: Errand) -> Decisions:
        if running.phase is Phase.RUNNING and turn.stopping:
            yield self._cut_short(turn, running)
        elif running.phase is Phase.RUNNING:
            yield from errand.report(keeps=False)
            yield facts.ToolRetried(
                run_id=turn.id, id=running.call.id, tool=running.call.name, is_harmless=self._may_repeat(running)
            )

    def risk(self, turn: Turn) -> int | None:
        """Of the calls that would start in this process."""
        tools = (self._kit.functions.get(each.call.name) for each in turn.calls_in(Phase.DUE))
        return max(
            (turn.crashes.get(each.name, 0) for each in tools if each and not each.rules.isolation), default=None
        )

    def on_progress(self, turn: Turn, id: str, progress: dict[str, Any]) -> Decisions:
        if (call := turn.calls.get(id)) and call.phase is Phase.RUNNING:
            yield facts.ToolProgressed(run_id=turn.id, id=id, tool=call.call.name, **progress)

    def review_answer(self, turn: Turn, answer: toolset.Answer) -> Awaitable[Decisions] | None:
        running = _answered_by(turn, answer)
        return self._reviewed(turn, running, answer.outcome) if running else None

    def on_answer(self, turn: Turn, answer: toolset.Answer) -> Decisions:
        """An answer that nothing awaits is a repeat, or is too late, and stays in the toolset's journal."""
        name = answer.sender.name
        if answer.sender == turn.lister(name) and turn.listed.get(name) is False:
            known = self._scene.state.remote_tools.get(name)
            unchanged = known is not None and list(known.values()) == answer.tools
            yield facts.ToolsListed(run_id=turn.id, toolset=name, tools=None if unchanged else answer.tools)
        if running := _answered_by(turn, answer):
            yield from self._settle(turn, running, answer.outcome)

    def recover(self, turn: Turn) -> Decisions:
        for running in turn.calls_in(Phase.RUNNING):
            if not running.toolset:  # A toolset outlives its caller's worker, and will answer.
                yield from self._settle(turn, running, Outcome(lost=True))

    def _settle(self, turn: Turn, running: OpenCall, outcome: Outcome, errand: Errand | None = None) -> Decisions:
        if running.phase is not Phase.RUNNING:
            return
        id, name, spec = running.call.id, running.call.name, self._spec(running)
        if errand or outcome.changes:
            problem = yield from errand.report() if errand else self._scene.keep(turn.id, outcome.changes)
            outcome = Outcome(error=f"{name} ran. {problem}") if problem else outcome
        if outcome.lost:
            yield facts.ToolLost(run_id=turn.id, id=id, tool=name)
            if turn.stopping:
                yield self._cut_short(turn, running)
            elif spec is None or spec.on_crash == "report":
                yield running.failed(turn, f"{outcome.error} {IN_DOUBT}" if outcome.error else UNKNOWN)
            elif spec.on_crash == "ask":
                yield approvals.question(self._scene, turn, running, in_doubt=True)
        elif outcome.error is not None:
            yield running.failed(turn, outcome.error, bool(turn.stopping) and self._may_repeat(running))
        else:
            final = bool(spec and spec.final)
            yield facts.ToolReturned(run_id=turn.id, id=id, tool=name, result=outcome.result, final=final)

    def interrupt(self, turn: Turn) -> Decisions:
        """Close the calls that are not running, and ask the others to stop."""
        for each in list(turn.calls.values()):
            if each.phase is Phase.RUNNING and each.toolset:
                yield toolset.cancel_letter(each.executor(each.toolset), self._scene.address, turn.start.priority)
            elif each.phase is Phase.RUNNING:
                yield Interrupt(_effect_of(each))
            elif each.phase is not Phase.DONE:
                yield self._cut_short(turn, each)

    def _cut_short(self, turn: Turn, call: OpenCall) -> facts.ToolFailed:
        is_safe = not call.attempts or self._may_repeat(call)
        return call.failed(turn, UNKNOWN if call.attempts else "The run stopped before this call began.", is_safe)

    def _spec(self, call: OpenCall) -> ToolSpec | None:
        return self._scene.spec(call.call.name)

    def _may_repeat(self, call: OpenCall) -> bool:
        return (spec := self._spec(call)) is not None and spec.on_crash == "retry"

    def give_up(self, turn: Turn) -> Decisions:
        for running in turn.calls_in(Phase.RUNNING):
            error = "The run stopped and this call did not answer. Its outcome is unknown."
            yield running.failed(turn, error, self._may_repeat(running))


def _answered_by(turn: Turn, answer: toolset.Answer) -> OpenCall | None:
    running = (each for each in turn.calls_in(Phase.RUNNING) if each.toolset == answer.sender.name)
    return next((each for each in running if each.executor(answer.sender.name) == answer.sender), None)


def _effect_of(call: OpenCall) -> str:
    return f"tool {call.call.name} ({call.call.id}.{call.attempts})"
