"""What the parts of a session share: its agent, its state, and the means to call the user's code."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from trouper import patch
from trouper.actors.agent import facts
from trouper.actors.agent.state import SessionState
from trouper.actors.agent.transcript import transcript
from trouper.actors.agent.turn import Turn
from trouper.actors.hooks.chain import Ruling, consult
from trouper.actors.hooks.hook import Hook, HookEvent
from trouper.actors.kernel.behavior import Decision, Decisions, Fact
from trouper.actors.kernel.effects import current_bus
from trouper.actors.runs.task import Origin
from trouper.actors.tools.context import Context, Recall
from trouper.actors.tools.executor import context_for
from trouper.actors.tools.notebook import STATE, Notebook, Pages, with_changes
from trouper.actors.tools.tool import ToolSpec
from trouper.bus.address import Address
from trouper.errors import InvalidOutput, UsageError, explain
from trouper.providers.output import Output
from trouper.values import digest, typed

if TYPE_CHECKING:
    from trouper.actors.agent.spec import AgentSpec, Limits


@dataclass(slots=True)
class Scene:
    agent: "AgentSpec"
    limits: "Limits"
    state: SessionState
    address: Address
    deps: object
    script: str | None
    """The process, if it is a script that hosts the session."""
    end: Callable[..., Decisions]
    expected: dict[str, Output] = field(default_factory=dict)
    """The type of a script's run, which its task can carry only as a schema."""

    def output(self, turn: Turn) -> Output:
        return self.expected.get(turn.id) or self.agent.output_for(turn.start)

    def misfit(self, turn: Turn, output: object) -> str | None:
        """Of an output that the model did not give."""
        try:
            if not (wanted := self.output(turn)).is_plain:
                wanted.typed(output)
        except InvalidOutput as error:
            return str(error)
        return None

    def complete(self, turn: Turn, output: object, source: str) -> Decisions:
        if problem := self.misfit(turn, output):
            return self.end(turn.id, "failed", error=f"{source} has ended the run. {problem}", cause=InvalidOutput.kind)
        return self.end(turn.id, "completed", output=output)

    def tools(self) -> dict[str, tuple[ToolSpec, str | None]]:
        """Each tool's spec, and the toolset that runs it if it does not run here."""
        tools = self.agent.kit.known_tools
        for name in self.agent.kit.remotes:
            listed = self.state.remote_tools.get(name, {})
            tools = {each.name: (each, name) for each in listed.values()} | tools
        return tools

    def spec(self, tool: str) -> ToolSpec | None:
        return self.tools().get(tool, (None, None))[0]

    def offered(self) -> dict[str, tuple[ToolSpec, str | None]]:
        tools, hidden = self.tools(), self.agent.kit.hidden(self.state.pages)
        return {name: each for name, each in tools.items() if name not in hidden} if hidden else tools

    def hooks(self, point: str, tool: str | None = None) -> list[Hook]:
        return self.agent.kit.hooks.at(point, self.state.pages, tool)

    def errand(self, run_id: str, origin: Origin, changes: Sequence[patch.Change] = ()) -> "Errand":
        """`changes` are a tool's, which its hooks are to see."""
        return Errand(self, run_id, origin, changes)

    def recall(self) -> Recall:
        return partial(transcript, current_bus.get(), self.address)

    def keep(self, run_id: str, changes: Sequence[patch.Change]) -> Generator[Decision, None, str | None]:
        """Journal what has been written on the session's pages. Returns why not, if the state would be invalid."""
        pages = self.state.pages
        touched = with_changes(pages, changes)
        try:
            if STATE in touched:
                typed(self.agent.types.state or Any, touched[STATE])
        except Exception as error:  # noqa: BLE001 - Validators are the user's code.
            return f"The session's state would not be valid, so it is as it was. {explain(error)}"
        if found := [
            each for name, new in sorted(touched.items()) for each in patch.diff(pages.get(name), new, [name])
        ]:
            yield facts.PagesChanged(run_id=run_id, patch=found)
        return None


class Errand:
    """One effect's dealings with the user's code: the context that it gets, and what is to be journaled of it."""

    def __init__(
        self,
        scene: Scene,
        run_id: str,
        origin: Origin,
        changes: Sequence[patch.Change] = (),
        pages: Pages | None = None,
    ) -> None:
        self._pages = scene.state.pages if pages is None else pages
        self._changes = changes
        self._scene = scene
        self._run_id = run_id
        self._origin = origin
        self._opened: tuple[Context, Notebook] | None = None
        self._facts: list[Fact] = []

    @property
    def ctx(self) -> Context:
        if self._opened is None:
            scene, types = self._scene, self._scene.agent.types
            pages = {**self._pages, **with_changes(self._pages, self._changes)}
            notebook = Notebook(Notebook.copy_of(pages), types.state)
            key = digest(self._run_id)
            ctx = context_for(
                self._run_id, key, self._origin, scene.deps, types.context, None, notebook, scene.recall()
            )
            self._opened = ctx, notebook
        return self._opened[0]

    async def consult(self, point: str, value: Any = None, tool: ToolSpec | None = None, **about: Any) -> Ruling:
        if not (hooks := self._scene.agent.kit.hooks.at(point, self._pages, tool.name if tool else None)):
            return Ruling(value)
        turn, attachments = self._scene.state.turn, about.pop("attachments", [])
        step = turn.steps + point.startswith(("llm.", "agent.step.before")) if turn and turn.id == self._run_id else 0
        event = HookEvent(
            point,
            self.ctx,
            value,
            tool,
            step,
            attachments,
            about.pop("may_retry", False),
            _about=about,
            _locate=self._scene.agent.kit.located,
        )
        ruling = await consult(hooks, event)
        self._facts += ruling.facts
        return ruling

    def report(self, *, keeps: bool = True) -> Generator[Decision, None, str | None]:
        """Returns what is wrong with what was written, if anything."""
        yield from self._facts
        if not keeps:
            return None
        try:
            changes = [*self._changes, *(self._opened[1].changes() if self._opened else ())]
        except UsageError as error:
            return str(error)
        return (yield from self._scene.keep(self._run_id, changes)) if changes else None
