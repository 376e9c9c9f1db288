"""One call to the model, with the hooks around it: the effect, and the text that has come from it so far."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from trouper.actors.agent import compacting, facts, instructions
from trouper.actors.agent.prompting import Planned
from trouper.actors.agent.scene import Scene
from trouper.actors.agent.spending import Allowance
from trouper.actors.agent.turn import Turn
from trouper.actors.history.strategy import Rejected, Strategy
from trouper.actors.hooks.chain import Ruling
from trouper.actors.tools.notebook import INSTRUCTIONS
from trouper.errors import InvalidOutput, ModelError, TransientError, explain
from trouper.loops import is_being_cancelled
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Reply, Request, ToolCall, Usage
from trouper.providers.options import Options
from trouper.values import digest

_LONGEST_REPLY = 128_000
_AFTER = "llm.call.after"


class Outgrown(TransientError):
    """The prompt is larger than what was reserved for it."""

    def __init__(self, growth: int) -> None:
        super().__init__("The prompt has outgrown what was reserved for it, so more is reserved.", unsent=True)
        self.growth = growth


@dataclass(slots=True)
class Outcome:
    """It has a `reply`, or else one of the fields that say why not."""

    used: Usage | ModelError = Usage()  # noqa: RUF009
    """What budgets are to go by."""
    reply: Reply | None = None
    output: Any = None
    problem: str | None = None
    """Why the reply is not a valid answer."""
    error: ModelError | None = None
    veto: str | None = None
    retry: str | None = None
    cut_at: int = 0
    """The cap on output that the reply ran into, if that was set for a budget's sake."""


class ModelCall:
    def __init__(
        self, scene: Scene, turn: Turn, model: LanguageModel, place: int, allowance: Allowance, planned: Planned
    ) -> None:
        self.place = place
        self.planned = planned
        self.sent: Planned | None = None  # As the instructions and the strategy have made it.
        self.errand = scene.errand(turn.id, turn.start)
        self._scene = scene
        self._turn = turn
        self._model = model
        self._allowance = allowance
        self._outcome = Outcome()
        self._source = "The instructions"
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

    async def ask(self, notify: Callable[[], None]) -> Outcome:
        """Instructions, strategies and models may be the user's code, and raise anything."""
        outcome, planned = self._outcome, self.planned.request
        try:
            request = planned if self._turn.compacting else await self._prompt(planned)
            self.sent = self.planned if request is planned else self.planned._replace(request=request)
            before = await self.errand.consult("llm.call.before", request)
            if self._stands(before) and (reply := await self._reply(before, planned, notify)):
                after = await self.errand.consult(_AFTER, reply, request=before.value if not before.action else request)
                if self._stands(after):
                    self._read(after.value)
        except Rejected as rejected:
            outcome.retry = str(rejected)
        except (Exception, asyncio.CancelledError) as error:
            if is_being_cancelled():
                raise
            told = ModelError(f"{self._source} raised {explain(error)}").with_traceback(error.__traceback__)
            outcome.error = error if isinstance(error, ModelError) else told
        return outcome

    def _stands(self, ruling: Ruling) -> bool:
        self._outcome.veto = ruling.reason if ruling.action == "veto" else None
        self._outcome.retry = ruling.reason if ruling.action == "retry" else None
        return ruling.action not in ("veto", "retry")

    async def _prompt(self, request: Request) -> Request:
        agent, added = self._scene.agent, self._scene.state.pages.get(INSTRUCTIONS, {})
        if agent.makers:
            made = await instructions.made(agent.makers, self.errand.ctx)
            request = replace(request, instructions=instructions.joined([*made, *added.values()]))
        if compacting.writes_prompts(agent.history):
            self._source = "The history's strategy"
            history = compacting.history(self._scene, self._turn, self._model)
            request = agent.history.prompt(request, history, self.errand.ctx)
        return request

    async def _reply(self, before: Ruling, planned: Request, notify: Callable[[], None]) -> Reply | None:
        def on_text(text: str) -> None:
            self._pieces.append(text)
            notify()

        if before.action == "answer":
            return _given(before.value)
        outcome, request, self._source = self._outcome, self._capped(before.value, planned), "The model"
        is_held = self._turn.compacting or self._scene.agent.history.holds_text or self._is_guarded()
        outcome.used = ModelError("Its use is unknown until it answers.")
        try:
            reply = await self._model.ask(self.place, request, None if is_held else on_text)
        except ModelError as error:
            outcome.used = outcome.error = error
            return await self._on_error(error, request)
        outcome.used, outcome.cut_at = reply.usage, self._cut_at(reply, before.value)
        return None if outcome.cut_at else reply

    def _is_guarded(self) -> bool:
        """Text is streamed only if no hook may withhold it, or put other text in its place."""
        return any(not each.observe for point in (_AFTER, "llm.call.error") for each in self._scene.hooks(point))

    async def _on_error(self, error: ModelError, request: Request) -> Reply | None:
        ruling = await self.errand.consult("llm.call.error", explain(error), request=request)
        if self._stands(ruling) and ruling.action == "answer":
            self._outcome.error = None
            return _given(ruling.value)
        error.args = (ruling.value,) if isinstance(ruling.value, str) and ruling.facts else error.args
        return None

    def _capped(self, request: Request, planned: Request) -> Request:
        if self._allowance.input_tokens is None:
            return request
        size, most = self._model.members[self.place].most_tokens_in, self._allowance.output_tokens or 0
        if (needed := size(request)) > self._allowance.input_tokens:
            raise Outgrown(max(needed - size(planned), 0) * 5 // 4)
        if 0 < self._own_cap(request) <= most:
            return request
        return replace(request, options=request.options.under(Options(max_tokens=most)))

    def _own_cap(self, request: Request) -> int:
        return self._model.members[self.place].options.under(request.options).most_output or 0

    def _cut_at(self, reply: Reply, request: Request) -> int:
        cap, used = self._allowance.output_tokens or _LONGEST_REPLY, reply.usage.output_tokens
        is_cut = reply.finish == "length" and cap < _LONGEST_REPLY and (not used or used >= 0.9 * cap)
        return cap if is_cut and not self._own_cap(request) else 0

    def _read(self, reply: Reply) -> None:
        outcome, history = self._outcome, self._scene.agent.history
        if not self._turn.compacting and type(history).read is not Strategy.read:
            self._source = "The history's strategy"
            reply = history.read(reply, self.errand.ctx)
        outcome.reply = reply = replace(reply, usage=outcome.used if isinstance(outcome.used, Usage) else Usage())
        if reply.finish == "other" and not (reply.text or reply.tool_calls):
            outcome.problem = "The reply was empty, as it is when a tool call is malformed."
        elif not (reply.tool_calls or self._turn.compacting):
            try:
                outcome.output = self._scene.output(self._turn).read(reply)
            except InvalidOutput as error:
                outcome.problem = str(error)


def _given(by_a_hook: Reply) -> Reply:
    return replace(by_a_hook, usage=Usage())


def replied(turn: Turn, reply: Reply, saw_all: bool) -> facts.ModelReplied:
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
        saw_all=saw_all,
    )
