"""What a workflow's function is given: the steps that it can take."""

import inspect
import random
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial, wraps
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from pydantic import ValidationError

from trouper.actors.kernel.behavior import Decisions
from trouper.actors.kernel.quarantine import POISON
from trouper.actors.runs.result import Result, RunFailed
from trouper.actors.runs.runnable import Runnable, output_of, runnable_name
from trouper.actors.runs.task import Task
from trouper.actors.tools.tool import Tool
from trouper.actors.workflow.facts import StepEnded, StepKind
from trouper.actors.workflow.functions import by_name, callee_of, digest_of
from trouper.actors.workflow.play import Play, Request
from trouper.actors.workflow.state import Turn
from trouper.actors.workflow.steps import Steps
from trouper.bus.address import Address, check_name
from trouper.errors import TrouperError, UsageError, explain
from trouper.providers.messages import Attachment
from trouper.times import Span, seconds
from trouper.values import check_no_secret, storable, typed

P = ParamSpec("P")
T = TypeVar("T")
_IN_DOUBT = "It may or may not have taken effect."
_LONGEST_WAIT = 100 * 365 * 86_400  # The broker's timers overflow not far beyond.


class StepFailed(TrouperError):
    """A step raised, or was denied. If `in_doubt` it was cut short, and may or may not have taken effect."""

    def __init__(self, step: str, error: str, in_doubt: bool = False) -> None:
        super().__init__(f"The step {step} failed. {error}")
        self.step, self.error, self.in_doubt = step, error, in_doubt


@dataclass(frozen=True, slots=True)
class Decision:
    """A person's. It is true if they have approved."""

    approved: bool
    reason: str | None = None
    by: str | None = None
    arguments: dict[str, Any] | None = None
    """The details, if they have edited them."""
    answer: str | None = None

    def __bool__(self) -> bool:
        return self.approved


def _must_be_awaited(
    method: Callable[Concatenate["WorkflowContext", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["WorkflowContext", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    def counted(ctx: "WorkflowContext", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        async def awaited() -> T:
            ctx._unawaited[method.__name__] -= 1
            return await method(ctx, *args, **kwargs)

        ctx._unawaited[method.__name__] += 1
        return awaited()

    return counted


class WorkflowContext:
    """Each awaited call is recorded, and gives the same again whenever the function is replayed."""

    def __init__(self, play: Play, turn: Turn, deps: object) -> None:
        start = turn.start
        self.session = Address.of_run(turn.id).session
        self.user = start.user
        self.labels = dict(start.labels)
        self.context = typed(Any, start.context)
        self.attachments: list[Attachment] = [*start.attachments]
        self._play = play
        self._steps = Steps(turn, deps)
        self._unawaited: Counter[str] = Counter()

    def _check_all_was_awaited(self) -> None:
        if forgotten := +self._unawaited:
            raise UsageError(f"A call of ctx.{min(forgotten)} was never awaited, and so was not made. Add `await`.")

    @_must_be_awaited
    async def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function or a `@tool`, by that tool's rules. Raises `StepFailed`."""
        tool, returns, is_plain = callee_of(function)
        id, mark = self._play.next_id(tool.name), digest_of((args, kwargs))
        if not is_plain:
            return await self._call(tool, returns, id, mark, by_name(tool, args, kwargs))
        args, kwargs = deepcopy((args, kwargs))  # What it does to them would not be done in a replay.
        begin = partial(self._steps.invoke, tool, partial(tool.function, *args, **kwargs))
        return _result(returns, await self._play.ask(Request(id, "call", tool.name, mark, begin)), id)

    async def _call(self, tool: Tool[..., Any], returns: Any, id: str, mark: str, given: dict[str, Any]) -> Any:
        arguments = storable(given, f"An argument of {tool.name}")
        must_ask = tool.spec.approval
        for crashes in count():
            attempt = f"{id}~{crashes}" if crashes else id
            if must_ask:
                question = {"tool": tool.name, "arguments": arguments, "parameters": tool.spec.parameters}
                decision = await self._ask(f"{attempt}?", tool.name, mark, None, question, crashes > 0)
                if decision.answer is not None:
                    return _as(returns, decision.answer, id)
                if not decision:
                    raise StepFailed(id, f"A person denied it. {decision.reason or ''}".strip(), crashes > 0)
                arguments = arguments if decision.arguments is None else decision.arguments
            begin = partial(self._steps.call, tool, arguments, id)
            ended = await self._play.ask(Request(attempt, "call", tool.name, mark, begin, crashes))
            if ended.status != "lost" or tool.spec.on_crash == "report" or crashes + 1 >= POISON:
                break
            must_ask = tool.spec.on_crash == "ask"
        return _result(returns, ended, id)

    @_must_be_awaited
    async def run(
        self, runnable: Runnable, input: object, *, output: Any = None, attachments: Iterable[Attachment] = ()
    ) -> Any:
        """The output of a child run, on whichever worker hosts it. Raises `RunFailed`."""
        if callable(runnable):
            raise UsageError(f"`ctx.run` takes an agent, a workflow or a name. For {runnable!r:.60}, use `ctx.step`.")
        name, task = runnable_name(runnable), Task.of(input, attachments, output=output)
        about = input, [each.data or each.url for each in task.attachments]
        ended = await self._take("run", name, about, partial(self._steps.run, task))
        if ended.status == "lost":
            raise StepFailed(ended.id, "The child did not answer when it was told to stop.", in_doubt=True)
        if (result := Result.model_validate(ended.value)).status != "completed":
            raise RunFailed(result)
        return result.typed(output_of(runnable, output)).model_copy(deep=True).output

    @_must_be_awaited
    async def gather(self, *branches: Awaitable[Any], return_exceptions: bool = False) -> list[Any]:
        """Run them side by side, each to its end. Then give their results, or raise the first one's error."""
        if strays := [each for each in branches if not inspect.iscoroutine(each)]:
            raise UsageError(f"`gather` takes calls of async functions, as in gather(*calls), not {strays[0]!r:.60}.")
        endings = await self._play.fork([each for each in branches if inspect.iscoroutine(each)])
        for _, error in endings:
            if error is not None and not return_exceptions:
                raise error
        return [value if error is None else error for value, error in endings]

    @_must_be_awaited
    async def sleep(self, span: Span) -> None:
        """It holds no slot and no process meanwhile."""
        await self._take("sleep", "sleep", None, partial(self._steps.wait, _span(span, "A sleep")))

    @_must_be_awaited
    async def signal(self, name: str, type: Any = Any, *, timeout: Span | None = None) -> Any:
        """The value of the next `run.signal(name, ...)`, which may have come already. Raises `TimeoutError`."""
        begin = partial(self._steps.wait, None if timeout is None else _span(timeout, "`timeout`"))
        id = self._play.next_id(check_name(name, "signal's name"))
        ended = await self._play.ask(Request(id, "signal", name, "", begin, type=type))
        if ended.status not in ("completed", "failed"):
            raise TimeoutError(f"The signal {name} did not come in time.")
        return _result(type, ended, id)

    @_must_be_awaited
    async def approval(self, title: str, /, *, timeout: Span | None = None, **details: Any) -> Decision:
        """Wait for a person, as a tool's call does. If nobody answers in time, it is denied."""
        question = {"tool": storable(str(title), "The title"), "arguments": storable(details, "A detail")}
        patience = None if timeout is None else _span(timeout, "`timeout`")
        return await self._ask(self._play.next_id("approval"), "approval", digest_of(details), patience, question)

    async def now(self) -> datetime:
        return datetime.fromtimestamp(await self._value("now", time.time), UTC)

    async def random(self) -> float:
        """From 0 up to 1."""
        return float(await self._value("random", random.SystemRandom().random))

    async def uuid(self) -> uuid.UUID:
        return uuid.UUID(await self._value("uuid", lambda: str(uuid.uuid4())))

    async def _value(self, name: str, make: Callable[[], object]) -> Any:
        return (await self._take("value", name, None, partial(self._steps.value, make))).value

    async def _take(
        self, kind: StepKind, name: str, about: object, begin: Callable[[Request, float], Decisions]
    ) -> StepEnded:
        return await self._play.ask(Request(self._play.next_id(name), kind, name, digest_of(about), begin))

    async def _ask(
        self, id: str, name: str, mark: str, patience: float | None, question: dict[str, Any], in_doubt: bool = False
    ) -> Decision:
        begin = partial(self._steps.ask, patience, question | {"in_doubt": in_doubt})
        ended = await self._play.ask(Request(id, "approval", name, mark, begin))
        decision: Decision = typed(Decision, ended.value or {"approved": False, "reason": "Nobody answered in time."})
        return decision


def _result(kind: Any, ended: StepEnded, id: str) -> Any:
    if ended.status == "lost":
        raise StepFailed(id, f"{ended.error or 'Its run was cut short.'} {_IN_DOUBT}", in_doubt=True)
    if ended.status == "failed":
        raise StepFailed(id, str(ended.error))
    return _as(kind, ended.value, id)


def _as(kind: Any, value: object, id: str) -> Any:
    try:
        made = typed(kind, value)
    except ValidationError as error:
        raise StepFailed(id, f"What it gave does not fit its type. {explain(error)}") from None
    check_no_secret(made, f"The result of {id}")
    return made


def _span(span: Span, what: str) -> float:
    return min(seconds(span, what), _LONGEST_WAIT)
