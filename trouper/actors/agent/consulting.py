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
_BEFORE, _AFTER = "agent.step.before", "agent.step.after"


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
            return ["agent.step.error", "agent.run.error"]
        return [*[_AFTER] * (status == "completed" and turn.consulted.get(_AFTER, 0) < turn.steps), "agent.run.after"]

    async def _consult_on_ending(self, turn: Turn, ending: dict[str, Any], points: list[str], _: Report) -> Decisions:
        errand, retry = self._scene.errand(turn.id, turn.start), None
        has_room = turn.repairs < self._scene.limits.repairs and turn.steps + 2 <= self._scene.limits.steps
        for point in points:
            status = ending["status"]
            value = None if point == _AFTER else ending.get("error" if point.endswith("error") else "output")
            ruling = await errand.consult(point, value, may_retry=status == "completed" and has_room and not turn.final)
            if status == "cancelled" or (status == "failed") != point.endswith("error"):
                continue  # It is too late to decide anything.
            retry = ruling.reason if ruling.action == "retry" else retry
            ending = self._amended(turn, ending, ruling, value)
        return self._on_ending(turn, errand, ending, retry)

    def _amended(self, turn: Turn, ending: dict[str, Any], ruling: Ruling, value: object) -> dict[str, Any]:
        if ruling.action == "veto" and ending["status"] == "completed":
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
        is_retried = retry is not None and turn.repairs < self._scene.limits.repairs
        yield HooksReturned(run_id=turn.id, point=str(turn.consulting), is_last=not is_retried)
        if is_retried:
            yield facts.OutputRejected(run_id=turn.id, error=str(retry))
        else:
            ending = ending if retry is None else {"status": "failed", "error": retry, "cause": VETO}
            yield from self._scene.end(turn.id, **ending)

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
