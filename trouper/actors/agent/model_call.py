"""One call to the model: the effect, and the text that has come from it so far."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from trouper.actors.agent import facts
from trouper.actors.agent.state import Turn
from trouper.actors.tools.executor import context_for
from trouper.errors import ModelError, explain
from trouper.loops import is_being_cancelled
from trouper.providers.messages import Message, Reply, Request, ToolCall, ToolSchema
from trouper.values import digest

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec


class ModelCall:
    def __init__(self, agent: "AgentSpec", turn: Turn, deps: object) -> None:
        self._agent = agent
        self._turn = turn
        self._deps = deps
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

    async def ask(
        self, messages: list[Message], tools: Sequence[ToolSchema], notify: Callable[[], None]
    ) -> facts.ModelReplied | ModelError:
        def on_text(text: str) -> None:
            self._pieces.append(text)
            notify()

        # Instructions and models may be the user's code, and raise anything.
        source = "The instructions"
        try:
            request = Request(messages, tools, await self._instructions())
            source = "The model"
            return self._replied(await self._agent.model.attempt(request, on_text))
        except ModelError as error:
            return error
        except (Exception, asyncio.CancelledError) as error:
            if is_being_cancelled():
                raise
            return ModelError(f"{source} raised {explain(error)}").with_traceback(error.__traceback__)

    async def _instructions(self) -> str:
        if isinstance(instructions := self._agent.instructions, str):
            return instructions
        turn = self._turn
        made = instructions(context_for(turn.id, digest(turn.id), turn.start, self._deps, self._agent.context))
        return await made if inspect.isawaitable(made) else made

    def _replied(self, reply: Reply) -> facts.ModelReplied:
        turn = self._turn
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
