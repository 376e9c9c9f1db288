"""A model that follows a script, and is as strict about its history as a real provider."""

import asyncio
import inspect
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from trouper.errors import ContextOverflow, ModelError
from trouper.providers.base import LanguageModel
from trouper.providers.messages import (
    AssistantMessage,
    Message,
    Reply,
    Request,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
    is_request,
)
from trouper.providers.prices import Price
from trouper.values import plain

Line: TypeAlias = str | ToolCall | Sequence[str | ToolCall] | Reply | Exception
Step: TypeAlias = Line | Callable[[Request], Line | Awaitable[Line]]
_REMEMBERED = 1000


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A tool call, for a script."""
    return ToolCall(id="", name=tool, arguments=plain(arguments, "The arguments"))


class ScriptedModel(LanguageModel):
    """Gives the first step as each run's first reply, the second as its second, and so on.

    A step is text, a `call(...)`, a list of those, an exception to raise, or a function from the
    `Request` to any of them. A function in last place also gives every later reply.

    The place in the script is read from the request, so a run that moves to another process, or whose history
    is cut, carries on. A request for a summary is answered by the step `summary`, and uses up no other.
    Tokens are counted as words. `delay` is the pause before each word. `requests` holds the latest.
    """

    def __init__(
        self,
        *steps: Step,
        delay: float = 0,
        retries: int = 0,
        name: str = "scripted",
        price: Price | None = None,
        context_window: int | None = None,
        summary: Step = "A scripted summary.",
    ) -> None:
        self.name = name
        self.price = price
        self.context_window = context_window
        self.requests: deque[Request] = deque(maxlen=_REMEMBERED)
        self.retries = retries
        self._steps = steps
        self._summary = summary
        self._delay = delay

    async def attempt(self, request: Request, on_text: Callable[[str], None] | None = None) -> Reply:
        check_history(request.messages)
        self.requests.append(request)
        if self.context_window and _words_in(request) > self.context_window:
            raise ContextOverflow("The scripted model answered 400: the prompt is too long.", status=400)
        step = self._summary if request.summarises else self._step_for(request)
        made = step(request) if callable(step) else step
        line = await made if inspect.isawaitable(made) else made
        if isinstance(line, Exception):
            raise line
        reply = line if isinstance(line, Reply) else _reply(line, request)
        for word in re.findall(r"\s*\S+|\s+", reply.text) if on_text else ():
            await asyncio.sleep(self._delay)
            if on_text:
                on_text(word)
        return reply

    def _step_for(self, request: Request) -> Step:
        place = 0
        for message in reversed(request.messages):
            if is_request(message):
                break
            place += isinstance(message, AssistantMessage)
        place = max(place, request.replies)
        if place < len(self._steps):
            return self._steps[place]
        if self._steps and callable(self._steps[-1]):
            return self._steps[-1]
        raise ModelError(f"The script has {len(self._steps)} steps, and the agent asked for step {place + 1}.")


def _reply(line: str | ToolCall | Sequence[str | ToolCall], request: Request) -> Reply:
    parts = [line] if isinstance(line, str | ToolCall) else line
    text = "".join(part for part in parts if isinstance(part, str))
    calls = [part for part in parts if isinstance(part, ToolCall)]
    usage = Usage(requests=1, input_tokens=_words_in(request), output_tokens=len(text.split()) + len(calls))
    return Reply(text, calls, usage=usage, finish="tool_calls" if calls else "stop")


def _words_in(request: Request) -> int:
    return sum(len(message.text.split()) for message in request.messages) + len(request.instructions.split())


def check_history(messages: Sequence[Message]) -> None:
    """Raise the 400 that a provider would."""
    unanswered: list[str] = []
    used: set[str] = set()
    for number, message in enumerate(messages):
        if isinstance(message, ToolMessage):
            if message.call_id not in unanswered:
                raise _invalid(f"message {number} answers {message.call_id!r}, which is not an open call")
            unanswered.remove(message.call_id)
        elif unanswered:
            raise _invalid(f"message {number} comes before the result of {unanswered[0]!r}")
        elif isinstance(message, AssistantMessage):
            unanswered = [each.id for each in message.tool_calls]
            if not message.text and not unanswered:
                raise _invalid(f"message {number} is empty")
            if len(set(unanswered) - used) < len(unanswered):
                raise _invalid(f"message {number} repeats a call's id")
            used.update(unanswered)
    if unanswered:
        raise _invalid(f"the call {unanswered[0]!r} has no result")
    if not messages or not isinstance(messages[0], UserMessage) or isinstance(messages[-1], AssistantMessage):
        raise _invalid("it must begin with the user, and must not end with the assistant")


def _invalid(problem: str) -> ModelError:
    return ModelError(f"The scripted model answered 400: the history is not valid: {problem}.", status=400)
