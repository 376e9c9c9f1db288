"""The one tool executor: from a typed call to a typed outcome, beside an agent or as a toolset."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import json
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import BaseModel

from trouper.actors.tools.context import Context, Origin
from trouper.actors.tools.signature import BadArguments
from trouper.actors.tools.tool import Tool
from trouper.bus.address import Address
from trouper.errors import UsageError, explain
from trouper.loops import is_being_cancelled
from trouper.values import digest, plain, typed

log = logging.getLogger("trouper")
STOP_WAIT = 1.0
_STILL_RUNNING = "It did not stop, so whether it takes effect is unknown."
_unstoppable: set[asyncio.Task[Any]] = set()


class Call(BaseModel, frozen=True):
    id: str
    tool: str
    arguments: dict[str, Any] | str
    run_id: str
    origin: Origin


class Outcome(BaseModel, frozen=True):
    result: Any = None
    error: str | None = None
    lost: bool = False
    """The executor died while the tool ran."""


_Attempt = asyncio.Task[tuple[Outcome, bool]]


def no_such_tool(name: str, known: list[str]) -> Outcome:
    return Outcome(error=f"There is no tool named {name!r:.100}. The tools are: {', '.join(known) or 'none'}.")


async def execute(tool: Tool[..., Any], call: Call, deps: object, context_type: Any = Any) -> Outcome:
    """Never raises. When cancelled, it stops the tool if it can and says how that went."""
    if tool.cache is None:
        return await _attempts(tool, call, deps, context_type)
    key = _cache_key(tool, call, deps)
    outcome: Outcome | None = tool.cache.get(key)
    if outcome is None:
        outcome = await _attempts(tool, call, deps, context_type)
        if outcome.error is None:
            tool.cache[key] = outcome
    return outcome


def _cache_key(tool: Tool[..., Any], call: Call, deps: object) -> str:
    origin = call.origin
    parts = [origin.user, origin.context, call.arguments]
    if tool.signature.context_parameter:  # Its result may depend on who asks, and without a user that is the session.
        parts += [origin.labels, id(deps), origin.user or Address.of_run(call.run_id).session]
    return digest(json.dumps(parts, sort_keys=True))


def _bind(tool: Tool[..., Any], call: Call, deps: object, context_type: Any) -> Callable[[], Any]:
    signature, context = tool.signature, None
    if signature.context_parameter:
        context_type = context_type if signature.context_type is Any else signature.context_type
        context = context_for(call.run_id, call.id, call.origin, deps, context_type)
    args, kwargs = signature.bind(call.arguments, context)
    return partial(tool.function, *args, **kwargs)


def context_for(run_id: str, key: str, origin: Origin, deps: object, context_type: Any) -> Context:
    session = Address.of_run(run_id).session
    context = None if origin.context is None else typed(context_type, origin.context)
    return Context(run_id, session, origin.user, dict(origin.labels), context, deps, key)


async def _attempts(tool: Tool[..., Any], call: Call, deps: object, context_type: Any) -> Outcome:
    for attempt in range(tool.rules.retries + 1):
        try:
            invoke = _bind(tool, call, deps, context_type)  # Anew, as an attempt may change its arguments.
        except BadArguments as error:
            return Outcome(error=f"The arguments for {tool.name} are not valid: {error}")
        except Exception as error:  # noqa: BLE001 - Validators are the user's code.
            return Outcome(error=f"{tool.name} could not be called: {explain(error)}")
        task = asyncio.create_task(_attempt(tool, invoke))
        try:
            await asyncio.wait([task], timeout=tool.rules.timeout)
            if task.done():
                outcome, may_retry = await task
            else:
                # A thread cannot be stopped, and to wait for it would be to ignore the timeout.
                patience = STOP_WAIT if tool.is_async else 0
                outcome = await _stop(tool, task, f"timed out after {tool.rules.timeout:g} s", patience)
                may_retry = outcome.error is not None and tool.spec.on_crash == "retry"
            if not may_retry or attempt == tool.rules.retries:
                break
            await asyncio.sleep(min(0.1 * 2**attempt, 5))
        except asyncio.CancelledError:
            return await _stop(tool, task, "was cancelled")
    return outcome


async def _attempt(tool: Tool[..., Any], invoke: Callable[[], Any]) -> tuple[Outcome, bool]:
    """The outcome, and whether another attempt might do better."""
    try:
        result = invoke() if tool.is_async else await _in_thread(invoke)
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
        return Outcome(error=f"{tool.name} {why}. {_STILL_RUNNING}")
    if task.cancelled():
        return Outcome(error=f"{tool.name} {why} and was stopped. It may have done part of its work.")
    return task.result()[0]


async def wait_for_unstoppable() -> None:
    """Until the tools that outlived a cancel or a timeout have ended."""
    if tasks := [each for each in _unstoppable.copy() if each.get_loop() is asyncio.get_running_loop()]:
        await asyncio.wait(tasks)


def _in_thread(invoke: Callable[[], Any]) -> asyncio.Future[Any]:
    """A thread of its own: a pool would make tools queue behind one that hangs, and hold up the exit."""
    done: concurrent.futures.Future[Any] = concurrent.futures.Future()
    done.set_running_or_notify_cancel()

    def work() -> None:
        try:
            done.set_result(invoke())
        except BaseException as error:  # noqa: BLE001 - Raised again on the loop.
            done.set_exception(RuntimeError(explain(error)) if isinstance(error, StopIteration) else error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return asyncio.wrap_future(done)
