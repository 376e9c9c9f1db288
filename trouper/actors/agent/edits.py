"""What is done to a session from outside its runs. docs/events.md is the reference of these events."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, Field

from trouper import patch
from trouper.actors.agent.facts import PagesChanged
from trouper.actors.kernel.behavior import Fact
from trouper.actors.tools.notebook import Page, Pages
from trouper.actors.tools.tool import ToolSpec
from trouper.providers.messages import Message, ToolMessage

EDIT = "edit"
Messages: TypeAlias = list[Annotated[Message, Field(discriminator="role")]]


class Edit(BaseModel, frozen=True):
    """A change to a page. A busy session is sent it as mail."""

    page: str
    value: Page
    is_whole: bool = False
    """Otherwise other keys stay, and those whose value is None go."""

    def facts(self, pages: Pages) -> Iterator[PagesChanged]:
        old, new = pages.get(self.page), self.value
        if not self.is_whole:
            new = {key: each for key, each in ((old or {}) | new).items() if each is not None or key not in self.value}
        if (old or new) and (changes := list(patch.diff(old, new, [self.page]))):
            yield PagesChanged(patch=changes)


class Opened(Fact, frozen=True):
    """A session that is imported or forked has its user before any run."""

    type = "session.opened"
    user: str | None


class Appended(Fact, frozen=True, defer_build=True):
    type = "session.appended"
    messages: Messages


class Cleared(Fact, frozen=True):
    type = "session.cleared"


class Forked(Fact, frozen=True, defer_build=True):
    """The state of `source` as of the event at `cursor`. In the middle of a run, it follows the new run's start."""

    type = "session.forked"
    source: str
    cursor: str
    transcript: tuple[Messages, int]
    """With the place of the run's task."""
    conversation: tuple[Messages, int] | None
    """Likewise what the model sees, if there have been cuts."""
    pages: dict[str, Page]
    windows: dict[str, int]
    remote_tools: dict[str, dict[str, ToolSpec]]
    steps: int = 0
    repairs: int = 0
    consulted: dict[str, int] = Field(default_factory=dict)
    answers: list[ToolMessage] = Field(default_factory=list)
    """Of the last reply's calls, while others are open."""
    final: dict[str, Any] | None = None
