"""What an agent is: its model, instructions, tools and limits."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from cachetools import LRUCache
from pydantic import PydanticUserError, ValidationError

from trouper.actors.agent.instructions import Instructions, Maker, joined, parts_of
from trouper.actors.agent.kit import Kit
from trouper.actors.agent.session import Session
from trouper.actors.agent.state import RESULT_CHARS
from trouper.actors.budgets import budget
from trouper.actors.history.strategies import DEFAULT
from trouper.actors.history.strategy import Strategy
from trouper.actors.hooks.plugin import HookSource, Plugin, ToolSource, flattened
from trouper.actors.plugins.loading import plugin_of
from trouper.actors.plugins.skills import Shelf, Skills, skills_in
from trouper.actors.runs.runnable import Definition
from trouper.actors.runs.task import Brief, Task
from trouper.actors.tools.context import Types
from trouper.actors.tools.tool import listed
from trouper.bus.address import Address, check_name
from trouper.errors import UsageError, explain
from trouper.providers import catalog, tokens
from trouper.providers.base import LanguageModel
from trouper.providers.messages import Request
from trouper.providers.output import REPAIRS, Output
from trouper.providers.routing import ModelChoice, model_of
from trouper.values import adapter, plain, typed, typed_or_parsed

_MOST_SECONDS = 10**9  # About thirty years. The broker's timers overflow not far beyond.


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    steps: int = 50
    """Model calls in one run. One that needs more fails."""

    seconds: float | None = None
    """From a run's start to its end, waits included. One that takes longer is stopped, and fails."""

    parallel_tools: int = 8
    """Tool calls in flight at once. The rest wait their turn."""

    result_chars: int = RESULT_CHARS
    """How much of a tool's result the model sees. The journal keeps all of it."""

    approval: float | None = None
    """For how many seconds a call waits for a person. After that it counts as denied."""

    repairs: int = REPAIRS
    """How often the model may correct an answer that does not fit the output type, or that a hook turns down."""

    concurrency: int | None = None
    """Runs at work at once, across all workers. One that is paused, parked or waits for a person does not count."""

    outage: float = 3600
    """For how many seconds a worker parks a run whose provider keeps failing, before it gives the run up."""

    def __post_init__(self) -> None:
        if not (isinstance(self.outage, int | float) and 0 <= self.outage <= _MOST_SECONDS):
            raise UsageError(f"Limits(outage=...) must be a number of seconds from 0 to {_MOST_SECONDS:,}.")
        for name in ("steps", "parallel_tools", "result_chars", *["concurrency"] * (self.concurrency is not None)):
            if not (isinstance(value := getattr(self, name), int) and value > 0):
                raise UsageError(f"Limits({name}=...) must be a whole number above zero, not {value!r}.")
        if not (isinstance(self.repairs, int) and self.repairs >= 0):
            raise UsageError(f"Limits(repairs=...) must be a whole number from 0 up, not {self.repairs!r}.")
        for name in ("seconds", "approval"):
            span = getattr(self, name)
            if span is not None and not (isinstance(span, int | float) and 0 < span <= _MOST_SECONDS):
                raise UsageError(
                    f"Limits({name}=...) must be None, or seconds above zero and at most {_MOST_SECONDS:,}."
                )


class AgentSpec(Definition):
    kind: ClassVar = "agent"
    answers: Output

    def __init__(
        self,
        name: str = "agent",
        *,
        model: ModelChoice | None = None,
        instructions: Instructions = "",
        tools: Iterable[ToolSource] = (),
        input: Any = str,
        output: Any = str,
        context: Any = Any,
        limits: Limits = Limits(),
        budgets: budget.Budgets = (),
        state: Any = None,
        history: Strategy = DEFAULT,
        hooks: HookSource = (),
        skills: Skills = (),
        plugins: Iterable[Plugin | str] = (),
    ) -> None:
        self.name = check_name(name, "agent name")
        owner = f"The agent {name!r}"
        self._named_model = None if model is None else model_of(model)
        self._other_models: LRUCache[str, LanguageModel] = LRUCache(64)
        self.instructions = instructions
        own = Plugin(name, tools=listed(tools, owner), hooks=flattened(hooks, owner))
        self.tools = own.tools
        self.input = input
        self.output = output
        self.answers = Output.of(output)
        self.context = context
        self.limits = limits
        self.budgets = budget.listed(budgets, "agent")
        self.state = state
        self.history = history
        self.hooks = own.hooks
        self.plugins = listed(plugins, owner)
        self.skills = tuple(skills_in(skills))
        if not isinstance(history, Strategy):
            raise UsageError(f"The history of {name!r} must be a strategy, such as trouper.history.Window(20).")
        if state and history.state and state != history.state:
            raise UsageError(f"{owner} and its history's strategy have different types of state. Leave out `state`.")
        self.types = Types(context, state or history.state)
        if not isinstance(limits, Limits):
            raise UsageError(f"The limits of {name!r} must be a Limits, such as Limits(steps=200).")
        try:
            adapter(input), adapter(context)
        except (PydanticUserError, TypeError):
            raise UsageError(f"`input` and `context` of {name!r} must be types that pydantic knows.") from None
        _check_state(self.types.state, name)

        extras = [*map(plugin_of, self.plugins), Plugin("history", tools=history.tools)]
        if self.skills:
            extras.append(Shelf(self.skills, [each for plugin in (own, *extras) for each in plugin.tools]))
        self.kit = Kit(name, [own, *extras])
        for toolset in self.kit.toolsets.values():
            toolset.types[name] = self.types
        parts = [*parts_of(instructions, name), *(_instructions_of(each) for each in extras)]
        self.fixed_instructions = joined(each for each in parts if isinstance(each, str))
        self.makers = [] if all(isinstance(each, str) for each in parts) else parts
        """All the parts of the instructions, if some must be made for each call."""

    def __repr__(self) -> str:
        return f"Agent({self.name!r}, model={self._named_model and self._named_model.name!r})"

    @cached_property
    def model(self) -> LanguageModel:
        """If none was named, the default, which is looked up on first use."""
        return self._named_model or model_of(None)

    def check(self, task: Brief | None = None) -> None:
        """Raise `UsageError` if no run could succeed, or a budget could never apply."""
        model = self.model_for(task) if task else self.model
        model.check()
        for each in (*self.budgets, *(task.budgets if task else ())):
            provider, colon, _ = (each.model or "").partition(":")
            if colon and provider.isidentifier() and not any(each.covers(member.name) for member in model.members):
                catalog.find(str(each.model))

    @cached_property
    def framing_tokens(self) -> int:
        """Of a prompt with no messages."""
        return tokens.in_request(
            Request([], [spec for spec, _ in self.kit.known_tools.values()], self.fixed_instructions)
        )

    def model_for(self, task: Brief) -> LanguageModel:
        """Raises `UsageError`."""
        if task.model is None or (self._named_model and task.model == self._named_model.name):
            return self.model
        if (key := repr(task.model)) not in self._other_models:
            self._other_models[key] = model_of(task.model)
        return self._other_models[key]

    def output_for(self, task: Brief) -> Output:
        """A schema that is the agent's own stands for its type, whose validators then apply."""
        schema = task.output_schema
        return self.answers if schema is None or schema == self.answers.schema else Output.of(schema)

    def replace(self, **changes: Any) -> Self:
        """A variant, with some of the constructor's arguments changed."""
        own = {name: getattr(self, name) for name in inspect.signature(AgentSpec).parameters if name != "model"}
        own["model"] = self._named_model
        return type(self)(**own | changes)

    def activate(self, address: Address, deps: object) -> Session:
        return Session(self, self.limits, address, deps)

    def checked(self, task: Task) -> Task:
        """The task, with its input and context as their declared types make them."""
        self.output_for(task)
        if task.skills and not self.skills:
            raise UsageError(f"{self.name!r} has no skills, so {task.skills[0]!r} cannot be invoked.")
        for plugin in self.kit.plugins:
            plugin.check(task)
        if self.context is not Any:
            task = task.model_copy(update={"context": self._check("context", self.context, task.context)})
        if self.input is not str:
            return task.model_copy(update={"input": self._check("input", self.input, task.input)})
        if not isinstance(task.input, str):
            how = "Name the column or key that holds it `input`" if task.group else "Send text"
            raise UsageError(f"{self.name!r} takes text as input. {how}, or declare Agent(input=TYPE).")
        if not task.input.strip() and not task.attachments:
            raise UsageError(f"The input for {self.name!r} is empty. Send some text.")
        return task

    def misfit(self, accepted: Brief) -> str | None:
        """Why this code cannot carry on with a run that other code accepted."""
        try:
            if self.context is not Any:
                self._check("context", self.context, accepted.context)
        except UsageError as error:
            return (
                f"This worker's code does not fit the run. {str(error).rstrip('.')}. Deploy code for it, or cancel it."
            )
        return None

    def _check(self, what: str, annotation: Any, value: Any) -> Any:
        try:
            return plain(typed_or_parsed(annotation, value), f"The {what}")
        except Exception as error:  # noqa: BLE001 - Validators are the user's code.
            expected = getattr(annotation, "__name__", annotation)
            raise UsageError(f"The {what} for {self.name!r} must be a valid {expected}. {explain(error)}") from None


def _instructions_of(plugin: Plugin) -> str | Maker:
    return plugin.instructions if type(plugin).instruct is Plugin.instruct else plugin.instruct


def _check_state(kind: Any, agent: str) -> None:
    try:
        if kind is not None:
            typed(kind, {})
    except (PydanticUserError, TypeError, ValidationError) as error:
        raise UsageError(
            f"The state of {agent!r} must be the class of a model whose fields all have defaults. {explain(error)}"
        ) from None
