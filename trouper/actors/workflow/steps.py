"""How each kind of step begins."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from trouper.actors.agent.facts import ApprovalAsked
from trouper.actors.kernel.behavior import Decisions, Report, Start
from trouper.actors.runs.task import Task, lineage, retry_id
from trouper.actors.tools.executor import Call, Outcome, execute, execute_bound
from trouper.actors.tools.tool import Tool
from trouper.actors.workflow.facts import StepBegun, StepEnded, StepStatus
from trouper.actors.workflow.play import Request
from trouper.actors.workflow.state import Turn
from trouper.bus.address import Address
from trouper.bus.lanes import TASK, WORK, ranked
from trouper.bus.mail import Letter, Mail
from trouper.values import digest


class Steps:
    """Each public method, given its own arguments first, is the `begin` of a request."""

    def __init__(self, turn: Turn, deps: object) -> None:
        self._turn = turn
        self._deps = deps

    def call(self, tool: Tool[..., Any], arguments: dict[str, Any], of: str, request: Request, _: float) -> Decisions:
        """All the attempts `of` one step have one idempotency key, in a retry of the run too."""
        turn = self._turn
        key = f"call_{digest(f'{lineage(turn.id)[0]} {of} {request.digest}')}"
        call = Call(id=key, tool=tool.name, arguments=arguments, run_id=turn.id, origin=turn.start)
        return self._start(request, partial(execute, tool, call, self._deps), tool.spec.on_crash == "retry")

    def invoke(self, tool: Tool[..., Any], bound: Callable[[], Any], request: Request, _: float) -> Decisions:
        return self._start(request, partial(execute_bound, tool, bound), is_harmless=False)

    def _start(self, request: Request, perform: Callable[[], Awaitable[Outcome]], is_harmless: bool) -> Decisions:
        async def effect(_: Report) -> Decisions:
            return self._on_outcome(request.id, await perform(), is_harmless)

        yield self._begun(request, is_harmless=is_harmless)
        yield Start(effect_of(self._turn, request.id), effect)

    def _on_outcome(self, id: str, outcome: Outcome, is_harmless: bool) -> Decisions:
        if id in self._turn.calls:
            is_lost = outcome.lost or (outcome.was_stopped and not is_harmless)
            status: StepStatus = "lost" if is_lost else "completed" if outcome.error is None else "failed"
            yield StepEnded(run_id=self._turn.id, id=id, status=status, value=outcome.result, error=outcome.error)

    def run(self, task: Task, request: Request, _: float) -> Decisions:
        """A child's id derives from its step's, so starting it twice starts it once."""
        turn, earlier = self._turn, self._turn.earlier_children.get(request.id)
        if earlier and (retry_of := earlier.child_run):
            address, id = Address.of_run(retry_of), retry_id(retry_of)
            if earlier.digest == request.digest:  # A set in it may have come out in another order.
                task = task.model_copy(update={"input": earlier.child_input})
        else:
            id, retry_of = digest(f"{turn.id} {request.id}"), None
            address = Address.solo(request.name, id)
        task = task.model_copy(update={**turn.start.inherited(), "parent": turn.id, "retry_of": retry_of})
        yield self._begun(request, child_run=address.run_id(id), child_input=task.input)
        yield Letter(address, ranked(WORK, turn.start.priority), Mail(TASK, id, task.model_dump()))

    def wait(self, seconds: float | None, request: Request, now: float) -> Decisions:
        yield self._begun(request, until=None if seconds is None else now + seconds)

    def ask(self, seconds: float | None, question: dict[str, Any], request: Request, now: float) -> Decisions:
        run_id, expires = self._turn.id, None if seconds is None else now + seconds
        request_id = f"{run_id}/{digest(request.id)[:12]}"
        yield self._begun(request, until=expires)
        yield ApprovalAsked(run_id=run_id, id=request.id, request_id=request_id, expires=expires, **question)

    def value(self, make: Callable[[], object], request: Request, _: float) -> Decisions:
        yield self._begun(request)
        yield StepEnded(run_id=self._turn.id, id=request.id, value=make())

    def _begun(self, request: Request, **details: Any) -> StepBegun:
        id, kind, name, given = request[:4]
        return StepBegun(run_id=self._turn.id, id=id, kind=kind, name=name, digest=given, **details)


def effect_of(turn: Turn, id: str) -> str:
    return f"step {id} of {turn.id}"
