"""`LanguageModel`: one method to write, and all that is built on it."""

import asyncio
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias, Unpack, runtime_checkable

from trouper.errors import CircuitOpen, InvalidOutput, ModelError, UsageError
from trouper.loops import each_of
from trouper.providers import tokens
from trouper.providers.messages import Message, Reply, Request, ToolSchema, Usage, UserMessage
from trouper.providers.options import ModelOptions, Options
from trouper.providers.output import REPAIRS, Output, asking_for, feedback, may_repair
from trouper.providers.prices import Price

_LONGEST_PAUSE = 120
_MARGIN = 1.6


@runtime_checkable
class _Tool(Protocol):
    @property
    def spec(self) -> ToolSchema: ...


OnText: TypeAlias = Callable[[str], None] | None
Prompt: TypeAlias = str | Sequence[Message]


class Asking(ModelOptions, total=False):
    tools: Sequence[ToolSchema | _Tool]
    instructions: str
    output: Any


class LanguageModel(ABC):
    """To write a model of your own, subclass this and define `attempt`."""

    name = "custom"
    retries = 0
    options = Options()
    price: Price | None = None
    context_window: int | None = None

    @abstractmethod
    async def attempt(self, request: Request, on_text: OnText = None) -> Reply:
        """Ask once, passing text to `on_text` as it comes. Raises `ModelError`."""

    async def complete(self, messages: Prompt, *, repairs: int = REPAIRS, **asking: Unpack[Asking]) -> Reply:
        """One reply, with retries. Nothing is stored, and no broker or budget is involved."""
        request, output = _request(messages, **asking)
        usage = Usage()
        for made in itertools.count():
            reply = await self._persist(request)
            usage += reply.usage
            try:
                answer = None if reply.tool_calls else output.typed(output.read(reply))
                break
            except InvalidOutput as error:
                if not may_repair(reply, made, repairs):
                    raise
                said = [reply.message] if reply.text else []
                request = replace(request, messages=[*request.messages, *said, feedback(str(error))])
        return replace(reply, usage=usage, output=answer)

    async def complete_many(
        self, prompts: Iterable[Prompt], *, concurrency: int = 8, repairs: int = REPAIRS, **asking: Unpack[Asking]
    ) -> list[Reply | ModelError]:
        """`complete` for each prompt, so many at once. A failure takes its reply's place, and stops no other."""
        if isinstance(prompts, str) or concurrency < 1:
            raise UsageError("`complete_many` takes a list of prompts, and a `concurrency` of 1 or more.")
        numbered, outcomes = enumerate(prompts), dict[int, Reply | ModelError]()

        async def work(_: int) -> None:
            for number, prompt in numbered:
                try:
                    outcomes[number] = await self.complete(prompt, repairs=repairs, **asking)
                except ModelError as error:
                    outcomes[number] = error

        await each_of(range(concurrency), work, concurrency)
        return [outcomes[number] for number in range(len(outcomes))]

    def estimate(self, messages: Prompt, **asking: Unpack[Asking]) -> Usage:
        """About how many tokens the prompt has, and what they cost. No request is made."""
        request, model = _request(messages, **asking)[0], self.members[0]
        usage = Usage(input_tokens=model.tokens_in(request))
        return usage.model_copy(update={"cost": model.cost_of(usage)})

    # What a model may know better.

    def check(self) -> None:  # noqa: B027
        """Raise `UsageError` if no call could succeed, for want of a key, say."""

    def enforces_output(self, request: Request) -> bool:
        """Whether the reply will be held to `request.output`. If not, the instructions ask for it."""
        return False

    def tokens_in(self, request: Request) -> int:
        return tokens.in_request(request)

    def most_tokens_in(self, request: Request) -> int:
        """With a margin, for budgets."""
        return math.ceil(_MARGIN * self.tokens_in(request))

    def cost_of(self, usage: Usage) -> float | None:
        return self.price.of(usage) if self.price else None

    # The steps of `complete`, which an agent takes one by one so that each is journaled.
    # A round asks the members in turn. After a round has failed there is a pause, and then another.

    @property
    def members(self) -> Sequence["LanguageModel"]:
        return (self,)

    def pick(self, start: int) -> int | None:
        """The place of the first member, from `start` on, that is worth asking."""
        return start if start < len(self.members) else None

    def passed_over(self) -> list[ModelError]:
        """Why members are not worth asking for now."""
        return []

    async def ask(self, place: int, request: Request, on_text: OnText = None) -> Reply:
        """One attempt by one member, with its own options, and priced."""
        model = self.members[place]
        if model.options.model_fields_set:
            request = replace(request, options=model.options.under(request.options))
        if request.output and not model.enforces_output(request):
            request = replace(request, instructions=f"{request.instructions}\n\n{asking_for(request.output)}".lstrip())
        reply = await model.attempt(request, on_text)
        counts = reply.billed or reply.usage
        if reply.usage.cost is not None and reply.usage.requests:
            return reply
        cost = model.cost_of(counts) if counts.total_tokens else None
        if cost is None and reply.usage.requests:
            return reply
        return replace(reply, usage=reply.usage.model_copy(update={"requests": 1, "cost": cost}))

    def pause_after(self, error: ModelError, rounds: int) -> float | None:
        """How long to wait after so many failed rounds, or None to give up."""
        if not error.transient or rounds > self.retries or isinstance(error, CircuitOpen):
            return None
        if error.retry_after is not None:
            return max(error.retry_after, 0) if error.retry_after <= _LONGEST_PAUSE else None
        return min(0.25 * (1 << rounds), 8) * random.uniform(0.75, 1)

    async def round(self, request: Request) -> Reply:
        errors: list[ModelError] = []
        place: int | None = self.pick(0) or 0
        while place is not None:
            try:
                return await self.ask(place, request)
            except ModelError as error:
                errors.append(error)
            place = self.pick(place + 1)
        raise summed_up(errors, self.passed_over())

    async def _persist(self, request: Request) -> Reply:
        rounds = itertools.count(1)
        while True:
            try:
                return await self.round(request)
            except ModelError as error:
                if (pause := self.pause_after(error, next(rounds))) is None:
                    raise
            await asyncio.sleep(pause)


def summed_up(errors: Sequence[ModelError], passed_over: Sequence[ModelError]) -> ModelError:
    """A round's failure tells of them all, and is of the kind that leaves most hope."""
    if not any(each.transient for each in errors):
        errors = [*errors, *(each for each in passed_over if each.transient)]
    leading = min(errors, key=lambda each: (not each.transient, each.retry_after or 0))
    if len(errors) == 1:
        return leading
    told = " ".join(f"({number}) {each}" for number, each in enumerate(errors, 1))
    return ModelError.of_kind(leading.kind)(
        f"Every model failed. {told}", transient=leading.transient, retry_after=leading.retry_after
    )


def _request(
    messages: Prompt,
    tools: Sequence[ToolSchema | _Tool] = (),
    instructions: str = "",
    output: Any = str,
    **options: Any,
) -> tuple[Request, Output]:
    history = [UserMessage(messages)] if isinstance(messages, str) else messages
    if not (isinstance(history, Sequence) and all(isinstance(each, Message) for each in history)):
        raise UsageError("A prompt is text, or a list of UserMessage, AssistantMessage and ToolMessage.")
    if not all(isinstance(each, ToolSchema | _Tool) for each in tools):
        raise UsageError("`complete` takes tools made by @tool. Write tools=[tool(function)].")
    schemas, wanted = [each if isinstance(each, ToolSchema) else each.spec for each in tools], Output.of(output)
    return Request(history, schemas, instructions, Options.of(options), wanted.wanted), wanted
