"""The hooks around a step and at a run's end. They are effects of their own, and only if there are any."""

from collections.abc import Generator
from functools import partial
from typing import Any

from trouper.actors.agent import facts
from trouper.actors.agent.scene import Errand, Scene
from trouper.actors.agent.turn import HOOKS, Turn
from trouper.actors.hooks.chain import Ruling
from trouper.actors.hooks.facts import HooksCalled, HooksLost, HooksReturned
from trouper.actors.kernel.behavior import Decision, Decisions, Interrupt, Report, Start
from trouper.actors.kernel.quarantine import POISON
from trouper.errors import InvalidOutput

VETO = "veto"  # The cause of a failure.
_BEFORE, _AFTER, _END = "agent.step.before", "agent.step.after", "agent.run.after"
_ERRORS = ["agent.step.error", "agent.run.error"]


class Consulting:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene

    def around_step(self, turn: Turn, *, before: bool) -> Generator[Decision, None, bool]:
        """True if the run must wait for them."""
        point = _BEFORE if before else _AFTER
        if turn.consulted.get(point, -1 if before else 0) >= turn.steps or not self._scene.hooks(point):
            return False
        yield HooksCalled(run_id=turn.id, point=point)
        yield Start(_effect_of(turn), partial(self._consult, turn, point))
        return True

    async def _consult(self, turn: Turn, point: str, _: Report) -> Decisions:
        errand = self._scene.errand(turn.id, turn.start)
        return self._on_ruling(turn, point, errand, await errand.consult(point))

    def _on_ruling(self, turn: Turn, point: str, errand: Errand, ruling: Ruling) -> Decisions:
        if turn.consulting != point:  # The run was stopped in the meantime.
            return
        problem = yield from errand.report()
        yield HooksReturned(run_id=turn.id, point=point)
        if problem or ruling.action == "veto":
            yield from self._scene.end(turn.id, "failed", error=problem or ruling.reason, cause=VETO)
        elif ruling.action == "answer":
            yield from self._scene.complete(turn, ruling.value, "A hook")

    def before_ending(self, turn: Turn, ending: dict[str, Any]) -> Generator[Decision, None, bool]:
        """True if the run must wait for them. `ending` is what it would end with."""
        points = self._points_of(turn, ending["status"])
        if turn.has_ended or turn.crashes.get(HOOKS, 0) >= POISON or not any(map(self._scene.hooks, points)):
            return False
        yield HooksCalled(run_id=turn.id, point=points[-1], ending=ending)
        yield Start(_effect_of(turn), partial(self._consult_on_ending, turn, ending, points))
        return True

    def _points_of(self, turn: Turn, status: str) -> list[str]:
        if status == "failed":
            return _ERRORS
        return [*[_AFTER] * (status == "completed" and turn.consulted.get(_AFTER, 0) < turn.steps), _END]

    async def _consult_on_ending(self, turn: Turn, ending: dict[str, Any], points: list[str], _: Report) -> Decisions:
        """A veto leads on to the hooks for errors, and an answer from those back to the guards of the output."""
        errand, limits = self._scene.errand(turn.id, turn.start), self._scene.limits
        if ending["status"] == "cancelled":  # It is too late to decide anything.
            await errand.consult(_END)
            return self._on_ending(turn, errand, ending, None)
        has_room = turn.repairs < limits.repairs and turn.steps + 2 <= limits.steps and not turn.final
        for point in points if ending["status"] == "completed" else ():
            value = ending.get("output") if point == _END else None
            ruling = await errand.consult(point, value, may_retry=has_room)
            if ruling.action == "retry" and turn.repairs < limits.repairs:
                return self._on_ending(turn, errand, ending, ruling.reason)
            if (ending := self._amended(turn, ending, ruling, value))["status"] == "failed":
                break
        for point in _ERRORS if ending["status"] == "failed" else ():
            ending = self._amended(turn, ending, await errand.consult(point, ending["error"]), ending["error"])
            if ending["status"] == "completed":
                ending = self._amended(turn, ending, await errand.consult(_END, ending["output"]), ending["output"])
                break
        return self._on_ending(turn, errand, ending, None)

    def _amended(self, turn: Turn, ending: dict[str, Any], ruling: Ruling, value: object) -> dict[str, Any]:
        if ruling.action in ("veto", "retry") and ending["status"] == "completed":
            return {"status": "failed", "error": ruling.reason, "cause": VETO}
        if ruling.action == "answer" or (ruling.value != value and ending["status"] == "completed"):
            if problem := self._scene.misfit(turn, ruling.value):
                return {
                    "status": "failed",
                    "error": f"A hook has given the output. {problem}",
                    "cause": InvalidOutput.kind,
                }
            return {"status": "completed", "output": ruling.value}
        return ending | {"error": ruling.value} if ruling.value != value else ending

    def _on_ending(self, turn: Turn, errand: Errand, ending: dict[str, Any], retry: str | None) -> Decisions:
        if (problem := (yield from errand.report())) and ending["status"] == "completed":
            ending, retry = {"status": "failed", "error": problem, "cause": VETO}, None
        yield HooksReturned(run_id=turn.id, point=str(turn.consulting), is_last=retry is None)
        if retry is None:
            yield from self._scene.end(turn.id, **ending)
        else:
            yield facts.OutputRejected(run_id=turn.id, error=retry)

    def interrupt(self, turn: Turn) -> Decisions:
        """Those at the run's end are left to finish."""
        if turn.consulting and turn.ending is None:
            yield Interrupt(_effect_of(turn))
            yield HooksLost(run_id=turn.id, point=turn.consulting, crashed=False)

    def recover(self, turn: Turn) -> Decisions:
        if turn.consulting:
            yield HooksLost(run_id=turn.id, point=turn.consulting)


def _effect_of(turn: Turn) -> str:
    return f"hooks {turn.consultations} of {turn.id}"
