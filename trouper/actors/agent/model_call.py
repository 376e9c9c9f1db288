"""One call to the model: the effect, and the text that has come from it so far."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from trouper.actors.agent import facts
from trouper.actors.agent.spending import Allowance
from trouper.actors.agent.state import Turn
from trouper.actors.tools.executor import context_for
from trouper.errors import InvalidOutput, ModelError, TransientError, explain
from trouper.loops import is_being_cancelled
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Reply, Request, ToolCall
from trouper.providers.options import Options
from trouper.providers.output import Output
from trouper.values import digest

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec

_LONGEST_REPLY = 128_000


class Outgrown(TransientError):
    """The prompt is larger than what was reserved for it."""

    def __init__(self, growth: int) -> None:
        super().__init__("The prompt has outgrown what was reserved for it, so more is reserved.", unsent=True)
        self.growth = growth


class Answered(NamedTuple):
    reply: Reply
    output: Any = None
    problem: str | None = None
    """Why the reply is not a valid answer."""
    cut_at: int = 0
    """The cap on output that it ran into, if that was set for a budget's sake."""


class ModelCall:
    def __init__(
        self, agent: "AgentSpec", turn: Turn, deps: object, model: LanguageModel, place: int, allowance: Allowance
    ) -> None:
        self.place = place
        self._agent = agent
        self._turn = turn
        self._deps = deps
        self._model = model
        self._allowance = allowance
        self._pieces: list[str] = []
        self._pieces_told = self._chars_told = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def news(self) -> Iterator[facts.ModelSaid]:
        """Tokens that arrived together are announced together."""
        if text := "".join(self._pieces[self._pieces_told :]):
            yield facts.ModelSaid(run_id=self._turn.id, text=text, offset=self._chars_told)
            self._pieces_told, self._chars_told = len(self._pieces), self._chars_told + len(text)

    async def ask(self, request: Request, output: Output, notify: Callable[[], None]) -> Answered | ModelError:
        def on_text(text: str) -> None:
            self._pieces.append(text)
            notify()

        # Instructions and models may be the user's code, and raise anything.
        source = "The instructions"
        try:
            instructed = await self._instructed(request)
            source = "The model"
            reply = await self._model.ask(self.place, self._capped(instructed, request), on_text)
            return self._read(reply, request, output)
        except ModelError as error:
            return error
        except (Exception, asyncio.CancelledError) as error:
            if is_being_cancelled():
                raise
            failure = ModelError(f"{source} raised {explain(error)}", unsent=source != "The model")
            return failure.with_traceback(error.__traceback__)

    async def _instructed(self, request: Request) -> Request:
        if isinstance(instructions := self._agent.instructions, str):
            return request
        turn = self._turn
        made = instructions(context_for(turn.id, digest(turn.id), turn.start, self._deps, self._agent.context))
        return replace(request, instructions=await made if inspect.isawaitable(made) else made)

    def _capped(self, request: Request, planned: Request) -> Request:
        if self._allowance.input_tokens is None:
            return request
        size = self._model.members[self.place].most_tokens_in
        if (needed := size(request)) > self._allowance.input_tokens:
            raise Outgrown(max(needed - size(planned), 0) * 5 // 4)
        if self._has_own_cap(request):
            return request
        return replace(request, options=request.options.under(Options(max_tokens=self._allowance.output_tokens)))

    def _has_own_cap(self, request: Request) -> bool:
        return self._model.members[self.place].options.under(request.options).most_output is not None

    def _read(self, reply: Reply, request: Request, output: Output) -> Answered:
        cap, used = self._allowance.output_tokens or _LONGEST_REPLY, reply.usage.output_tokens
        is_cut = reply.finish == "length" and cap < _LONGEST_REPLY and (not used or used >= 0.9 * cap)
        if is_cut and not self._has_own_cap(request):
            return Answered(reply, cut_at=cap)
        if reply.finish == "other" and not (reply.text or reply.tool_calls):
            return Answered(reply, problem="The reply was empty, as it is when a tool call is malformed.")
        try:
            return Answered(reply, None if reply.tool_calls else output.read(reply))
        except InvalidOutput as error:
            return Answered(reply, problem=str(error))


def replied(turn: Turn, reply: Reply) -> facts.ModelReplied:
    # Providers reuse call ids, or send none. Ours is also the tool's idempotency key.
    calls = [
        ToolCall(id=f"call_{digest(f'{turn.id} {turn.steps} {n}')}", name=call.name, arguments=call.arguments)
        for n, call in enumerate(reply.tool_calls)
    ]
    return facts.ModelReplied(
        run_id=turn.id,
        text=reply.text,
        thinking=reply.thinking,
        tool_calls=calls,
        usage=reply.usage,
        finish=reply.finish,
        echo=reply.echo,
    )
