"""What a strategy for a conversation implements."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trouper.actors.tools.context import Context
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Message, Reply, Request


class History(NamedTuple):
    messages: Sequence[Message]
    """What is left after earlier cuts. It is the session's own list: do not change it."""
    task: int
    """The place of the message that began this run."""
    tokens: int
    """Of the next prompt: as last reported, with an estimate for what has been added."""
    window: int | None
    """The tokens that the model takes, if that is known or an overflow has shown it."""
    overflows: int
    """How often the provider has refused this step's prompt as too long."""
    can_summarise: bool
    """False once a summary has failed in this run."""


class Cut(NamedTuple):
    """Forget the messages before `until`, for good. The journal keeps them.

    The run's task always stays, and `until` is moved so that no call is parted from its results.
    """

    until: int
    summarise: bool = False
    """First have a model sum them up, and keep that in their place."""
    clip: int | None = None
    """Shorten each result that stays to so many characters."""


class Rejected(Exception):
    """From `Strategy.read`: the reply is not acted on, and the model is asked again with this reason."""


class Strategy:
    """The whole conversation, always. Subclasses show the model less."""

    tools: Sequence[Callable[..., Any]] = ()
    model: LanguageModel | None = None
    """Writes the summaries, if the agent's own model is not to."""
    state: Any = None
    """The type of the session's state, if the strategy has one and the agent none."""
    holds_text = False
    """Whether `read` may change a reply's text, which then is not streamed."""

    def cut(self, history: History) -> Cut | None:
        """Asked before each step, and again after an overflow. It must be quick, and change nothing."""
        return None

    def summary_request(self, messages: Sequence[Message], history: History) -> Request:
        raise NotImplementedError("A strategy that summarises must define `summary_request`.")

    def prompt(self, request: Request, history: History, ctx: Context) -> Request:
        """What is sent for this step. Nothing of it is stored."""
        return request

    def read(self, reply: Reply, ctx: Context) -> Reply:
        """What is made of the reply. Changes to `ctx.state` are stored with it, before its calls start."""
        return reply
