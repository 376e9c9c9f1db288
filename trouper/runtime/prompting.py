"""Asking at the terminal for the decisions that a script's run waits for. Anyone else may still answer first."""

import asyncio
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from pydantic import ValidationError

from trouper.actors.agent.facts import ApprovalAsked
from trouper.actors.tools.person import question_in
from trouper.bus.bus import Bus
from trouper.errors import Conflict, UsageError
from trouper.loops import PerLoop, cancel
from trouper.runtime import deciding
from trouper.runtime.cli import output
from trouper.values import adapter

_terminal: PerLoop[None, asyncio.Lock] = PerLoop(lambda _: nullcontext(asyncio.Lock()))


def has_terminal() -> bool:
    """A process in the background would be stopped for reading from it."""
    try:
        return os.name == "posix" and sys.stderr.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        return False


class Prompts:
    def __init__(self, bus: Bus, on_end: Callable[[asyncio.Task[None]], None]) -> None:
        self._bus = bus
        self._on_end = on_end
        self._is_closed = False
        self._asking: dict[str, asyncio.Task[None]] = {}

    @property
    def can_ask(self) -> bool:
        return not self._is_closed and has_terminal()

    def show(self, questions: Sequence[ApprovalAsked]) -> None:
        """These, and no others."""
        for id in self._asking.keys() - {each.request_id for each in questions}:
            self._asking[id].cancel()
        for asked in questions:
            if asked.request_id not in self._asking and self.can_ask:
                self._asking[asked.request_id] = task = asyncio.create_task(self._ask(asked))
                task.add_done_callback(self._on_end)

    async def close(self) -> None:
        await cancel(self._asking.values())

    async def _ask(self, asked: ApprovalAsked) -> None:
        async with await _terminal.get(None):
            try:
                decision = None if self._is_closed else await _decision(asked)
            except EOFError:
                decision, self._is_closed = None, True
        with suppress(Conflict):
            if decision:
                await deciding.decide(self._bus, asked.request_id, None, **decision)


async def _decision(asked: ApprovalAsked) -> dict[str, Any]:
    if (question := question_in(asked.tool, asked.arguments)) is not None:
        return {"approved": False, "answer": await _read(f"{question}\n> ")}
    why = "A crash left this call in doubt: it may have taken effect." if asked.in_doubt else asked.reason
    output.note(f"\n{asked.tool} {output.whole(asked.arguments)}" + (f"\n{why}" if why else ""))
    while True:
        word, _, rest = (await _read("Approve? [y]es, [n]o and any reason, or [e]dit: ")).partition(" ")
        word = word.lower().rstrip(",.:")
        if word in ("y", "yes") and not rest:
            return {"approved": True}
        if word in ("n", "no"):
            return {"approved": False, "reason": rest.strip() or None}
        if word in ("e", "edit") and (arguments := await _edited(asked, rest)) is not None:
            return {"approved": True, "arguments": arguments}


async def _edited(asked: ApprovalAsked, typed: str) -> dict[str, Any] | None:
    while typed := typed or await _read("All its arguments, in JSON, or nothing to go back: "):
        try:
            arguments: dict[str, Any] = adapter(dict[str, Any]).validate_json(typed)
            deciding.check_edit(asked, arguments)
        except (ValidationError, UsageError) as error:
            typed = ""
            output.note(str(error) if isinstance(error, UsageError) else "That is not a JSON object.")
        else:
            return arguments
    return None


async def _read(prompt: str) -> str:
    """Not in a thread, which could not be stopped, and would take the next line that is typed."""
    print(output.as_text(prompt), end="", file=sys.stderr, flush=True)
    loop, typed, descriptor = asyncio.get_running_loop(), asyncio.Event(), os.dup(sys.stdin.fileno())
    was_blocking = os.get_blocking(descriptor)
    loop.add_reader(descriptor, typed.set)
    try:
        await typed.wait()
        line = os.read(descriptor, 2**16)
    except asyncio.CancelledError:
        output.note("")
        raise
    finally:
        loop.remove_reader(descriptor)
        os.set_blocking(descriptor, was_blocking)  # uvloop changes it, for everyone who shares the terminal.
        os.close(descriptor)
    if not line:
        raise EOFError
    return line.decode(errors="replace").strip()
