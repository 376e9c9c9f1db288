"""The hooks on a task's input. They come before its acceptance, so that what they refuse is never journaled."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple

from trouper.actors.agent.scene import Errand, Scene
from trouper.actors.hooks.chain import Ruling
from trouper.actors.kernel.behavior import Decision
from trouper.actors.runs.task import Task

POINT = "agent.run.before"


class Admission(NamedTuple):
    task: Task
    """As it may be stored."""
    ruling: Ruling
    errand: Errand

    def report(self) -> Generator[Decision, None, str | None]:
        """Returns why the run is refused, if it is."""
        problem = yield from self.errand.report()
        return problem or (self.ruling.reason if self.ruling.action == "veto" else None)


def has_hooks(scene: Scene, task: Task) -> bool:
    return bool(scene.agent.kit.hooks.at(POINT, scene.state.pages_for(task)))


async def admit(scene: Scene, run_id: str, task: Task) -> Admission:
    errand = Errand(scene, run_id, task, pages=scene.state.pages_for(task))
    ruling = await errand.consult(POINT, task.input, attachments=task.attachments)
    if ruling.action == "veto":
        mended = await errand.consult("agent.run.error", ruling.reason)
        ruling = mended if mended.action == "answer" else replace(ruling, reason=mended.value)
    earlier = scene.state.attempt_before(run_id) if task.retry_of else None
    if ruling.action:  # Guards have not seen an input that an earlier hook has answered.
        kept: dict[str, Any] = {"input": None, "attachments": []}
    elif earlier and (earlier.start.input, earlier.start.attachments) == (task.input, task.attachments):
        kept = {}  # It has been changed once already.
    else:
        kept = {"input": ruling.value, "attachments": ruling.attachments}
    return Admission(task.model_copy(update=kept), ruling, errand)
