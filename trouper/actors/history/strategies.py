"""The built-in strategies that show a model its conversation, or the latest part of it."""

from trouper.actors.history.fitting import DEEP, to_messages, to_tokens
from trouper.actors.history.strategy import SUMMARY_PROMPT, Cut, History, Strategy
from trouper.errors import UsageError
from trouper.providers.routing import ModelChoice, model_of

_SHALLOW = 0.75


class Full(Strategy):
    """The whole conversation, always. A run whose prompt overflows fails."""


class Window(Strategy):
    """The task and the latest `messages`, or fewer if those do not fit the model."""

    def __init__(self, messages: int) -> None:
        self.messages = counted(messages, "Window(messages=...)")

    def cut(self, history: History) -> Cut | None:
        return _deeper(to_tokens(history, history.room, _SHALLOW), to_messages(history, self.messages))


class TokenBudget(Strategy):
    """Prompts of about `tokens` at most. A cut frees a quarter of the room, so that prompt caches hold for a while."""

    def __init__(self, tokens: int) -> None:
        self.tokens = counted(tokens, "TokenBudget(tokens=...)")

    def cut(self, history: History) -> Cut | None:
        return to_tokens(history, _least(self.tokens, history.room), _SHALLOW)


class Summary(Strategy):
    """The whole conversation until it nears the model's window, or passes `tokens` or `messages`.

    Then a summary, which `model` writes as `prompt` tells it to, replaces most of it.
    """

    def __init__(
        self,
        *,
        model: ModelChoice | None = None,
        prompt: str = SUMMARY_PROMPT,
        tokens: int | None = None,
        messages: int = 1000,
    ) -> None:
        if not (isinstance(prompt, str) and prompt.strip()):
            raise UsageError(f"Summary(prompt=...) must be some text, not {prompt!r:.60}.")
        self.model = None if model is None else model_of(model)
        self.summary_prompt = prompt
        self.tokens = None if tokens is None else counted(tokens, "Summary(tokens=...)")
        self.messages = counted(messages, "Summary(messages=...)")

    def cut(self, history: History) -> Cut | None:
        cut = to_tokens(history, _least(self.tokens, history.room), DEEP if history.can_summarise else _SHALLOW)
        if len(history.messages) > self.messages and history.can_summarise:
            cut = _deeper(cut, to_messages(history, self.messages // 5))
        return cut and cut._replace(summarise=True)


def _deeper(cut: Cut | None, until: int) -> Cut | None:
    if cut is None:
        return Cut(until) if until else None
    return cut._replace(until=max(cut.until, until))


def _least(own: int | None, room: int | None) -> int | None:
    return min(own, room) if own and room else own or room


def counted(value: int, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UsageError(f"{what} must be a whole number above zero, not {value!r:.60}.")
    return value


DEFAULT = Summary()
