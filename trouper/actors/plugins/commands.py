"""A hook that is a program: the event goes to its stdin as JSON, and its decision comes from its stdout."""

import asyncio
import logging
import os
import signal
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from trouper import environment
from trouper.actors.hooks.hook import HookEvent
from trouper.actors.plugins.text_files import check_line_endings
from trouper.errors import UsageError
from trouper.providers.messages import Reply, Request
from trouper.values import MAX_PAYLOAD, typed

log = logging.getLogger("trouper")
_KEYS = ("change", "answer", "retry", "veto", "ask")
_FIELDS = {Request: ("instructions", "messages", "tools"), Reply: ("text", "thinking", "tool_calls", "finish")}
"""Not a request's options, whose headers may hold a key."""
_STDERR_KEPT = 2000


@dataclass(frozen=True, slots=True)
class Command:
    words: tuple[str, ...]
    folder: Path

    def __post_init__(self) -> None:
        if "/" in self.words[0] and os.access(program := self.folder / self.words[0], os.R_OK) and program.is_file():
            check_line_endings(program)

    async def __call__(self, event: HookEvent) -> None:
        said = await self._run(to_json(_described(event)) + b"\n")
        try:
            answer = from_json(said) if said.strip() else {}
        except ValueError as error:
            raise UsageError(f"What it printed is not JSON ({error}). Print notes to stderr.") from None
        if not (isinstance(answer, dict) and answer.keys() <= set(_KEYS)):
            raise UsageError(f"It must print nothing, or a JSON object whose keys are among {', '.join(_KEYS)}.")
        if "change" in answer:
            event.value = _changed(event.value, answer["change"])
        if "answer" in answer:
            event.answer(_changed(Reply(), answer["answer"]) if event.type.startswith("llm.") else answer["answer"])
        for action in ("retry", "ask", "veto"):
            if (reason := answer.get(action)) not in (None, False):
                getattr(event, action)("" if reason is True else reason)

    async def _run(self, given: bytes) -> bytes:
        transport, process = await asyncio.get_running_loop().subprocess_exec(
            _Process, *self.words, cwd=self.folder, env=environment.without_secrets(), start_new_session=True
        )
        try:
            stdin = transport.get_pipe_transport(0)
            if stdin and not stdin.is_closing():
                stdin.write(given)  # type: ignore[attr-defined]
                stdin.close()
            await process.finished.wait()
        finally:
            process.kill()
            await process.exited.wait()
            transport.close()
        if len(process.stdout) > MAX_PAYLOAD:
            raise UsageError(f"It printed more than {MAX_PAYLOAD // 2**20} MiB.")
        if code := transport.get_returncode():
            # Not in the error, which is journaled: it may quote what a guard was about to remove.
            log.warning(
                "%s ended with code %d, and said: %r", self.words[0], code, process.stderr.decode(errors="replace")
            )
            raise UsageError(f"It ended with code {code}. Its stderr is in the log.")
        return bytes(process.stdout)


class _Process(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.stdout, self.stderr = bytearray(), b""
        self.exited, self.finished = asyncio.Event(), asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self._group: int = transport.get_pid()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self.stderr = (self.stderr + data)[-_STDERR_KEPT:]
        elif len(self.stdout) <= MAX_PAYLOAD:
            self.stdout += data
        else:
            self.finished.set()

    def process_exited(self) -> None:
        self.kill()  # What it has left behind would hold the pipes open.
        self.exited.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.finished.set()

    def kill(self) -> None:
        """With whatever it has started."""
        if not self.exited.is_set():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._group, signal.SIGKILL)


def _described(event: HookEvent) -> dict[str, Any]:
    return {
        "type": event.type,
        "value": _shown(event.value),
        "tool": event.tool,
        "arguments": event.arguments,
        "attachments": event.attachments,
        "step": event.step,
        **{name: getattr(event.ctx, name) for name in ("run_id", "session", "user", "labels", "context")},
    }


def _shown(value: Any) -> Any:
    return {name: getattr(value, name) for name in _FIELDS[type(value)]} if type(value) in _FIELDS else value


def _changed(old: Any, new: Any) -> Any:
    """Of a request or a reply, the fields that are not given stay."""
    if not (type(old) in _FIELDS and isinstance(new, dict)):
        return new
    if not new.keys() <= set(fields := _FIELDS[type(old)]):
        raise UsageError(f"Of a {type(old).__name__.lower()}, it can give only {', '.join(fields)}.")
    valid = typed(type(old), _shown(old) | new)
    return replace(old, **{name: getattr(valid, name) for name in new})
