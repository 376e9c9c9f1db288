"""A supervisor's rules: start every child, restart those that fail, and escalate when the budget is spent."""

from collections.abc import Sequence

from trouper.actors.kernel.behavior import Decisions
from trouper.actors.runs.result import Result
from trouper.actors.runs.runner import ENDED, Runner
from trouper.actors.runs.task import CANCEL, PAUSE, RESUME, Task, order, retry_id
from trouper.actors.supervisor.restarts import Policy
from trouper.actors.supervisor.state import ChildEnded, ChildStarted, Restarting, SupervisorState, Turn
from trouper.actors.tools.toolset import turn_away
from trouper.bus.address import Address
from trouper.bus.lanes import TASK, WORK, ranked
from trouper.bus.mail import Letter, Mail
from trouper.errors import UsageError
from trouper.values import digest


class Supervision(Runner[Turn]):
    stop_wait = 10

    def __init__(self, address: Address, names: Sequence[str], policy: Policy) -> None:
        super().__init__(address, SupervisorState(), None, None)
        self._names = names
        self._policy = policy

    def _checked(self, task: Task) -> Task:
        if task.output_schema:
            raise UsageError("A supervisor's output is its children's, by name. Give `output` to each of them.")
        return task

    def _proceed(self, turn: Turn, now: float) -> Decisions:
        if due := [name for name in self._names if self._is_due(turn, name, now)]:
            for name in due:
                yield from self._start(turn, name)
            return
        children = [turn.children[name] for name in self._names]
        if all(each.ended and not each.restart for each in children):
            outputs = {each.ended.child: each.ended.output for each in children if each.ended}
            yield from self._end(turn.id, "completed", output=outputs)

    def _is_due(self, turn: Turn, name: str, now: float) -> bool:
        if (child := turn.children.get(name)) is None:
            return True
        return child.restart is not None and now >= child.restart.at and not (child.restart.afresh and turn.running())

    def _start(self, turn: Turn, name: str) -> Decisions:
        """A child's id derives from this run's, so starting it twice starts it once."""
        child, start = turn.children.get(name), turn.start
        if child and child.restart and not child.restart.afresh:
            address, id, retry_of = Address.of_run(child.run_id), retry_id(child.run_id), child.run_id
        else:
            id, retry_of = digest(f"{turn.id} {len(turn.restarts)}"), None
            address = Address.solo(name, id)
        task = Task(
            input=start.input, attachments=start.attachments, parent=turn.id, retry_of=retry_of, **start.inherited()
        )
        yield ChildStarted(run_id=turn.id, child=name, child_run=address.run_id(id))
        yield Letter(address, ranked(WORK, start.priority), Mail(TASK, id, task.model_dump()))

    def _on_mail(self, mail: Mail, now: float) -> Decisions:
        if mail.kind != ENDED:
            yield from turn_away(
                self._address, mail, f"{self._address.name!r} is a supervisor, which takes only tasks."
            )
            return
        turn, result = self.runs.turn, Result.model_validate(mail.body)
        name = Address.of_run(result.run_id).name
        child = turn.children.get(name) if turn else None
        if turn and child and child.run_id == result.run_id and not child.ended:
            details = {key: getattr(result, key) for key in ("status", "output", "error", "usage")}
            yield ChildEnded(run_id=turn.id, child=name, child_run=result.run_id, **details)
            if result.status != "completed" and not (turn.stopping or child.restart):
                yield from self._on_failure(turn, name, result, now)

    def _on_failure(self, turn: Turn, name: str, result: Result, now: float) -> Decisions:
        if result.status == "cancelled":  # Someone meant it to stop.
            yield from self._stop(turn, "cancelled", f"Its child {result.run_id} was cancelled.", now)
        elif (pause := self._policy.pause(turn.restarts, now)) is None:
            reason = f"{self._address.name} has spent its {self._policy}, and {name} has failed: {result.error}"
            yield from self._stop(turn, "failed", reason, now, attempts=len(turn.restarts) + 1)
        elif self._policy.strategy == "one_for_one":
            yield Restarting(run_id=turn.id, children=[name], afresh=False, at=now + pause)
        else:
            yield Restarting(run_id=turn.id, children=list(turn.children), afresh=True, at=now + pause)
            yield from self._interrupt(turn)

    def _on_order(self, kind: str, run_id: str, now: float) -> Decisions:
        yield from super()._on_order(kind, run_id, now)
        if kind in (PAUSE, RESUME) and (turn := self.runs.turn) and turn.id == run_id:
            yield from (order(kind, each.run_id) for each in turn.running())

    def _is_busy(self, turn: Turn) -> bool:
        return bool(turn.running())

    def _interrupt(self, turn: Turn) -> Decisions:
        return (order(CANCEL, each.run_id) for each in turn.running())

    def _next_try(self, turn: Turn, now: float) -> float:
        times = (each.restart.at for each in turn.children.values() if each.restart)
        return min((each for each in times if each > now), default=0)
