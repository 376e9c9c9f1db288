"""`Agent`: a definition that workers can host, and that a script can run by itself."""

from collections.abc import AsyncGenerator, Generator
from typing import Unpack

from trouper.actors.agent.spec import AgentSpec
from trouper.actors.runs.result import Result
from trouper.bus.events import Event
from trouper.runtime import background, script
from trouper.runtime.submitting import Submission, TaskOptions


class Agent(AgentSpec):
    """A model with instructions and tools.

    Args:
        name: its address. Tasks go to `trouper.task.<name>`.
        model: a `Model`, a name such as "openai:gpt-4o", a tier, or a list to fall back through. By default, the
            configured one, or that of the last login, or of a key that is at hand.
        instructions: text, a Path, a function of a `Context` that is called before each model call, or a list.
        tools: functions, `@tool`s, `Toolset`s and `remote(...)` toolsets.
        input: the type of its input, if that is not text.
        output: the type of its answer, if that is not text.
        context: the type of the `context=` that its runs must carry.
        limits: on steps, time, parallel calls, the size of results, runs at once and outages.
        budgets: `Budget`s and `RateLimit`s, which hold across all workers.
        state: the type of what its tools keep for each session, as `ctx.state`.
        history: what the model is shown of a long conversation. By default it is summed up before it overflows.
        hooks: `@hook`s, permission policies and guardrails.
        skills: `Skill`s, and folders of them.
        plugins: `Plugin`s, and the names of installed ones.
    """

    async def arun(self, input: object, *, deps: object = None, **options: Unpack[TaskOptions]) -> Result:
        """Run in this process, durably. Cancelling the call cancels the run.

        A turn that a crash left open in the session is finished first, and the same `id` resumes a run.
        Raises `RunFailed` if the run does not complete, and `RunWaiting` if it needs a person.
        """
        return await script.run(self, Submission.of(self, input, **options), deps)

    def astream(self, input: object, *, deps: object = None, **options: Unpack[TaskOptions]) -> AsyncGenerator[Event]:
        """`arun`, yielding the run's events and tokens. Closing the stream early cancels the run."""
        return script.stream(self, Submission.of(self, input, **options), deps)

    def run(self, input: object, *, deps: object = None, **options: Unpack[TaskOptions]) -> Result:
        """`arun`, blocking. It works in a notebook too, and Ctrl-C cancels the run."""
        return background.wait(self.arun(input, deps=deps, **options))

    def stream(self, input: object, *, deps: object = None, **options: Unpack[TaskOptions]) -> Generator[Event]:
        """`astream`, blocking."""
        return background.iterate(self.astream(input, deps=deps, **options))
