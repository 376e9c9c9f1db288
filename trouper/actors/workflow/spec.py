"""`@workflow`: an async function whose steps are recorded, so that it outlives any process."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias, get_type_hints, overload

from pydantic import PydanticUserError

from trouper.actors.runs.runnable import Definition
from trouper.actors.runs.task import Task
from trouper.actors.workflow.context import WorkflowContext
from trouper.actors.workflow.flow import Flow
from trouper.actors.workflow.play import Routine
from trouper.bus.address import Address, check_name
from trouper.errors import UsageError, explain
from trouper.providers.output import Output
from trouper.values import accepts, adapter, completed, storable, typed

Function: TypeAlias = Callable[..., Routine]


class Workflow(Definition):
    kind: ClassVar = "workflow"

    def __init__(self, function: Function, name: str | None = None, steps: int = 100_000, parallel: int = 16) -> None:
        if not (inspect.iscoroutinefunction(function) and (accepts(function, 2) or accepts(function, 1))):
            raise UsageError(f"A workflow is an `async def` of `ctx` and at most one input, not {function!r:.80}.")
        self.function = function
        self.name = check_name(name or getattr(function, "__name__", ""), "workflow name")
        self.steps, self.parallel = steps, parallel
        if not all(isinstance(each, int) and each > 0 for each in (steps, parallel)):
            raise UsageError(f"`steps` and `parallel` of {self.name!r} must be whole numbers above zero.")
        try:
            hints, inputs = get_type_hints(function), [*inspect.signature(function).parameters][1:2]
            self._inputs = [hints.get(each, Any) for each in inputs if accepts(function, 2)]
            for each in self._inputs:
                adapter(each)
        except (NameError, PydanticUserError) as error:
            raise UsageError(f"Cannot read the types of the workflow {self.name!r}. {explain(error)}") from None
        self.answers = Output.of(hints["return"]) if "return" in hints else None

    def __repr__(self) -> str:
        return f"Workflow({self.name!r})"

    def checked(self, task: Task) -> Task:
        try:
            filled = completed(self._inputs[0], task.input, "The input") if self._inputs else task.input
        except Exception as error:  # noqa: BLE001 - Validators are the user's code.
            raise UsageError(f"The input for {self.name!r} does not fit its type. {explain(error)}") from None
        return task.model_copy(update={"input": filled})

    async def begin(self, ctx: WorkflowContext, input: object) -> Any:
        output = storable(await self.function(ctx, *(typed(each, input) for each in self._inputs)), "The output")
        ctx._check_all_was_awaited()
        if self.answers:
            self.answers.typed(output)
        return output

    def activate(self, address: Address, deps: object) -> Flow:
        return Flow(self, address, deps)


@overload
def workflow(function: Function, /) -> Workflow: ...
@overload
def workflow(*, name: str | None = None, steps: int = ..., parallel: int = ...) -> Callable[[Function], Workflow]: ...
def workflow(function: Function | None = None, /, **options: Any) -> Any:
    """Make a runnable of `async def f(ctx, input)`.

    Args:
        name: its address, instead of the function's name.
        steps: the most that one run may take.
        parallel: how many of a run's `ctx.step`s may be in flight at once.
    """
    return (lambda function: Workflow(function, **options)) if function is None else Workflow(function, **options)
