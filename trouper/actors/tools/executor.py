"""The one tool executor: from a typed call to a typed outcome, beside an agent or as a toolset."""

import asyncio
import inspect
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from trouper import patch
from trouper.actors.runs.task import Origin
from trouper.actors.tools.context import Context, Recall, Types
from trouper.actors.tools.isolate import send_progress
from trouper.actors.tools.isolation import Died, Raised, pools
from trouper.actors.tools.notebook import Notebook
from trouper.actors.tools.progress import Progress, Throttle
from trouper.actors.tools.signature import BadArguments
from trouper.actors.tools.tool import Tool
from trouper.bus.address import Address
from trouper.errors import UsageError, explain
from trouper.loops import in_thread, is_being_cancelled
from trouper.values import digest, plain, typed

log = logging.getLogger("trouper")
STOP_WAIT = 1.0
_IMPORT_WAIT = 60
_UNDECLARED = Types()
_STILL_RUNNING = "It did not stop, so whether it takes effect is unknown."
_unstoppable: set[asyncio.Task[Any]] = set()


class Call(BaseModel, frozen=True):
    id: str
    tool: str
    arguments: dict[str, Any] | str
    run_id: str
    origin: Origin
    crashes: int = 0
    """How many processes in a row this tool has been lost with, in this run."""
    pages: str = "{}"
    """The session's, in JSON, if the tool takes a Context."""


class Outcome(BaseModel, frozen=True):
    result: Any = None
    error: str | None = None
    lost: bool = False
    """The executor died while the tool ran. `error` says how, if that is known."""
    was_stopped: bool = False
    """By a timeout or a cancel, perhaps with part of its work done."""
    changes: list[patch.Change] = []
    """To the session's pages."""


_Attempt = asyncio.Task[tuple[Outcome, bool]]


def no_such_tool(name: str, known: list[str]) -> Outcome:
    return Outcome(error=f"There is no tool named {name!r:.100}. The tools are: {', '.join(known) or 'none'}.")


async def execute(
    tool: Tool[..., Any],
    call: Call,
    deps: object,
    types: Types = _UNDECLARED,
    on_progress: Callable[[Progress], None] = lambda _: None,
    recall: Recall | None = None,
) -> Outcome:
    """Never raises. When cancelled, it stops the tool if it can and says how that went."""
    key = "" if tool.cache is None else _cache_key(tool, call, deps)
    outcome: Outcome | None = None if tool.cache is None else tool.cache.get(key)
    if outcome is None:
        with Throttle(on_progress) as throttle:
            binder = _Binder(tool, call, deps, types, throttle, recall)
            outcome = binder.with_changes(await _attempts(tool, binder.bind, throttle))
        if tool.cache is not None and outcome.error is None:
            tool.cache[key] = outcome
    return outcome


async def execute_bound(tool: Tool[..., Any], invoke: Callable[[], Any]) -> Outcome:
    """`execute`, for a function that has no rules, and whose arguments are no model's."""
    return (await _here(tool, invoke))[0]


def _cache_key(tool: Tool[..., Any], call: Call, deps: object) -> str:
    origin = call.origin
    parts = [origin.user, origin.context, call.arguments]
    if tool.signature.context_parameter:  # Its result may depend on who asks, and without a user that is the session.
        parts += [origin.labels, id(deps), call.pages, origin.user or Address.of_run(call.run_id).session]
    return digest(json.dumps(parts, sort_keys=True))


@dataclass(slots=True)
class _Binder:
    tool: Tool[..., Any]
    call: Call
    deps: object
    types: Types
    throttle: Throttle
    recall: Recall | None
    notebook: Notebook | None = None  # Of the latest attempt.

    def bind(self) -> Callable[[], Any]:
        tool, signature = self.tool, self.tool.signature
        args, kwargs = signature.bind(self.call.arguments, self._context() if signature.context_parameter else None)
        return partial(tool if tool.rules.isolation else tool.function, *args, **kwargs)

    def _context(self) -> Context:
        call, own = self.call, self.tool.signature.types
        context, state = (theirs if mine is Any else mine for mine, theirs in zip(own, self.types, strict=True))
        if self.tool.rules.isolation:
            return context_for(call.run_id, call.id, call.origin, None, context, send_progress)
        self.notebook = Notebook(call.pages, state)
        return context_for(
            call.run_id, call.id, call.origin, self.deps, context, self.throttle, self.notebook, self.recall
        )

    def with_changes(self, outcome: Outcome) -> Outcome:
        try:
            changes = self.notebook.changes() if self.notebook and outcome.error is None else None
        except UsageError as error:
            return Outcome(error=f"{self.tool.name} ran. {error}")
        return outcome.model_copy(update={"changes": changes}) if changes else outcome


def context_for(
    run_id: str,
    key: str,
    origin: Origin,
    deps: object,
    context_type: Any,
    on_progress: Callable[[Progress], None] | None = None,
    notebook: Notebook | None = None,
    recall: Recall | None = None,
) -> Context:
    session, labels = Address.of_run(run_id).session, dict(origin.labels)
    context = None if origin.context is None else typed(context_type, origin.context)
    return Context(
        run_id,
        session,
        origin.user,
        labels,
        context,
        deps,
        key,
        origin.priority,
        origin.deadline,
        on_progress,
        notebook,
        recall,
    )


async def _attempts(tool: Tool[..., Any], bind: Callable[[], Callable[[], Any]], throttle: Throttle) -> Outcome:
    for attempt in range(tool.rules.retries + 1):
        try:
            invoke = bind()  # Anew, as an attempt may change its arguments.
        except BadArguments as error:
            return Outcome(error=f"The arguments for {tool.name} are not valid: {error}")
        except Exception as error:  # noqa: BLE001 - Validators are the user's code.
            return Outcome(error=f"{tool.name} could not be called: {explain(error)}")
        outcome, may_retry = await (_isolated(tool, invoke, throttle) if tool.rules.isolation else _here(tool, invoke))
        if not may_retry or attempt == tool.rules.retries:
            break
        try:
            await asyncio.sleep(min(0.1 * 2**attempt, 5))
        except asyncio.CancelledError:
            break
    return outcome


async def _here(tool: Tool[..., Any], invoke: Callable[[], Any]) -> tuple[Outcome, bool]:
    """The outcome, and whether another attempt might do better."""
    task = asyncio.create_task(_attempt(tool, invoke))
    try:
        await asyncio.wait([task], timeout=tool.rules.timeout)
        if task.done():
            return await task
        # A thread cannot be stopped, and to wait for it would be to ignore the timeout.
        outcome = await _stop(tool, task, _timed_out(tool), STOP_WAIT if tool.is_async else 0)
        return outcome, outcome.error is not None and tool.spec.on_crash == "retry"
    except asyncio.CancelledError:
        return await _stop(tool, task, "was cancelled"), False


async def _isolated(tool: Tool[..., Any], invoke: Callable[[], Any], throttle: Throttle) -> tuple[Outcome, bool]:
    try:
        async with (await pools.get(None)).lend() as isolate:
            if tool.rules.timeout:
                async with asyncio.timeout(tool.rules.timeout + _IMPORT_WAIT):  # Its module's import is not its time.
                    await isolate.call(partial(repr, tool))
            async with asyncio.timeout(tool.rules.timeout):
                return Outcome(result=await isolate.call(invoke, throttle)), False
    except Raised as error:
        return Outcome(error=str(error)), True
    except Died as how:
        return Outcome(error=f"The process of {tool.name} {how}", lost=True), False
    except TimeoutError:
        return _stopped(tool, _timed_out(tool)), tool.spec.on_crash == "retry"
    except asyncio.CancelledError:
        return _stopped(tool, "was cancelled"), False
    except (UsageError, OSError) as error:
        return Outcome(error=f"{tool.name} failed: {explain(error)}"), False


def _timed_out(tool: Tool[..., Any]) -> str:
    return f"timed out after {tool.rules.timeout:g} s"


def _stopped(tool: Tool[..., Any], why: str) -> Outcome:
    return Outcome(error=f"{tool.name} {why} and was stopped. It may have done part of its work.", was_stopped=True)


async def _attempt(tool: Tool[..., Any], invoke: Callable[[], Any]) -> tuple[Outcome, bool]:
    try:
        result = invoke() if tool.is_async else await in_thread(invoke)
        result = await result if inspect.isawaitable(result) else result
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # The model is told.
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        log.debug("The tool %s failed.", tool.name, exc_info=True)
        return Outcome(error=explain(error)), True
    try:
        return Outcome(result=plain(result, "its result")), False
    except UsageError as error:
        return Outcome(error=f"{tool.name} ran, but {error}"), False


async def _stop(tool: Tool[..., Any], task: _Attempt, why: str, patience: float = STOP_WAIT) -> Outcome:
    if tool.is_async:
        task.cancel()
    _unstoppable.add(task)
    task.add_done_callback(_unstoppable.discard)
    await asyncio.wait([task], timeout=patience)
    if not task.done():
        return Outcome(error=f"{tool.name} {why}. {_STILL_RUNNING}", was_stopped=True)
    return _stopped(tool, why) if task.cancelled() else task.result()[0]


async def wait_for_unstoppable() -> None:
    """Until the tools that outlived a cancel or a timeout have ended."""
    if tasks := [each for each in _unstoppable.copy() if each.get_loop() is asyncio.get_running_loop()]:
        await asyncio.wait(tasks)
