"""The hooks on a task's input. They come before its acceptance, so that what they refuse is never journaled."""

from collections.abc import Generator
from typing import NamedTuple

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


async def admit(scene: Scene, run_id: str, task: Task) -> Admission:
    errand = scene.errand(run_id, task)
    ruling = await errand.consult(POINT, task.input, attachments=task.attachments)
    # Guards have not seen an input that an earlier hook has answered.
    kept = (
        {"input": None, "attachments": []}
        if ruling.action
        else {"input": ruling.value, "attachments": ruling.attachments}
    )
    return Admission(task.model_copy(update=kept), ruling, errand)
