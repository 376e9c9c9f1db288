"""Skills: instructions, tools, hooks and files that cost a line of the prompt until they are loaded."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

from pydantic import Field

from trouper.actors.hooks.plugin import HookSource, Plugin, ToolSource, flattened
from trouper.actors.plugins.front_matter import read_front_matter
from trouper.actors.plugins.skill_folder import SkillFolder
from trouper.actors.runs.task import Brief
from trouper.actors.tools.context import Context
from trouper.actors.tools.notebook import SKILLS, SWITCHED_OFF, Pages
from trouper.actors.tools.tool import by_name, listed, tool
from trouper.actors.tools.toolset import Remote, Toolset
from trouper.errors import UsageError

LOADED = "skills.loaded"  # A page.
_SKILL_MD = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"
_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_ALLOWED_TOOL = re.compile(r"[^\s,(]+(?:\([^()]*\))?")  # As in `Read, Bash(git add:*)`.
_LONGEST_NAME, _LONGEST_DESCRIPTION = 64, 4096
_NAMING_FILES = {"list_skill_files": "path", "read_skill_file": "file", "run_skill_script": "script"}
_OFFER = "# Skills\n\nWhen one of these fits the task, call `load_skill` first, and then follow its instructions.\n"


class Skill:
    folder: SkillFolder | None = None
    allowed_tools: tuple[str, ...] = ()
    """What its `SKILL.md` asks for. That grants nothing: only the agent's own policy does."""

    def __init__(
        self,
        name: str,
        description: str,
        instructions: str = "",
        *,
        tools: Iterable[ToolSource] = (),
        hooks: HookSource = (),
    ) -> None:
        for field, text in {"name": name, "description": description, "instructions": instructions}.items():
            if not isinstance(text, str):
                raise UsageError(f"A skill's `{field}` must be text, not {text!r:.60}.")
        self.name = unicodedata.normalize("NFC", name.strip())
        self.description = " ".join(description.split())
        self.instructions = instructions
        if not (len(self.name) <= _LONGEST_NAME and _NAME.fullmatch(self.name) and self.name == self.name.lower()):
            raise UsageError(
                f"A skill needs a `name` of up to {_LONGEST_NAME} lower-case letters, digits and single hyphens, "
                f"such as 'pdf-forms', not {name!r:.80}."
            )
        owner = f"The skill {self.name!r}"
        if not 0 < len(self.description) <= _LONGEST_DESCRIPTION:
            raise UsageError(
                f"{owner} needs a `description` that says when to use it, in up to {_LONGEST_DESCRIPTION:,} characters."
            )
        self.tools = listed(tools, owner)
        self.hooks = flattened(hooks, owner)
        if any(isinstance(each, Remote) for each in self.tools):
            raise UsageError(f"{owner} cannot hold back remote(...), whose tools it does not know. Pass the Toolset.")

    def __repr__(self) -> str:
        return f"Skill({self.name!r})"

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        *,
        tools: Iterable[ToolSource] = (),
        hooks: HookSource = (),
        script_timeout: float = 120,
    ) -> Self:
        """From an Agent Skills folder. Its `SKILL.md` is read now, and its other files when they are asked for."""
        if not (isinstance(script_timeout, int | float) and script_timeout > 0):
            raise UsageError(f"`script_timeout` must be a number of seconds above zero, not {script_timeout!r}.")
        if (file := _skill_md(Path(folder).expanduser())) is None:
            raise UsageError(f"There is no SKILL.md in {Path(folder).absolute()}. Name a skill's folder.")
        fields, body = read_front_matter(file)
        try:
            skill = cls(fields.get("name", ""), fields.get("description", ""), body, tools=tools, hooks=hooks)
        except UsageError as error:
            raise UsageError(f"{file}: {error}") from None
        allowed = fields.get("allowed-tools", "")
        allowed = allowed if isinstance(allowed, list) else [allowed]
        if not all(isinstance(each, str) for each in allowed):
            raise UsageError(f"{file}: `allowed-tools` must be names, on one line or in a list.")
        skill.allowed_tools = tuple(name for each in allowed for name in _ALLOWED_TOOL.findall(each))
        skill.folder = SkillFolder(file.parent, script_timeout)
        return skill


Skills: TypeAlias = Skill | str | PathLike[str] | Iterable["Skills"]


def skills_in(given: Skills) -> list[Skill]:
    if isinstance(given, Skill):
        return [given]
    if isinstance(given, str | PathLike):
        path = Path(given).expanduser()
        if not (files := [path] if _skill_md(path) else sorted(path.glob(f"[!.]*/{_SKILL_MD}"))):
            raise UsageError(
                f"There is no SKILL.md in {path.absolute()}, or in a folder in it. "
                "Name a skill's folder, or a folder of those."
            )
        return [Skill.load(each) for each in files]
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise UsageError(f"`skills` takes Skills and folders, not {given!r:.60}.")
    return [skill for each in given for skill in skills_in(each)]


def _skill_md(path: Path) -> Path | None:
    return path if path.match(_SKILL_MD) else min(path.glob(_SKILL_MD), default=None)


class Shelf(Plugin):
    """An agent's skills. `beside` are the tools that it has anyway, which no skill holds back."""

    def __init__(self, skills: Sequence[Skill], beside: Iterable[ToolSource]) -> None:
        self._skills: dict[str, Skill] = {}
        for each in skills:
            if self._skills.setdefault(each.name, each) is not each:
                raise UsageError(f"Two skills are named {each.name!r}. Rename one, or leave it out.")
        always, brought = _names_of(beside), {each.name: [*each.tools] for each in skills}
        readers: list[ToolSource] = [self.list_skill_files, self.read_skill_file]
        runner = self.run_skill_script
        for name, tools in brought.items():
            if folder := self._skills[name].folder:
                tools += readers * folder.has_files + [runner] * folder.has_scripts
        self._held_back = {name: _names_of(tools) - always for name, tools in brought.items()}
        self._all_held_back = {name for names in self._held_back.values() for name in names}
        super().__init__(
            "skills",
            tools=[self.load_skill, *(each for tools in brought.values() for each in tools)],
            hooks=[hook.only(partial(_is_active, name)) for name, each in self._skills.items() for hook in each.hooks],
        )

    def instruct(self, ctx: Context) -> str:
        """A loaded skill's body is here and not in a tool's result, so that no cut or summary can lose it."""
        pages = _pages(ctx)
        usable = [self._skills[name] for name in self._switched_on(pages)]
        offers = [f"- {each.name}: {each.description}" for each in usable if not _is_active(each.name, pages)]
        loaded = [
            f"# Loaded skill: {each.name}\n\n{each.instructions or each.description}"
            for each in usable
            if _is_active(each.name, pages)
        ]
        return "\n\n".join(["\n".join([_OFFER, *offers]), *loaded] if offers else loaded)

    def hidden(self, pages: Pages) -> Collection[str]:
        usable = self._switched_on(pages)
        offered = {each for name in usable if _is_active(name, pages) for each in self._held_back[name]}
        return (self._all_held_back - offered) | (set() if usable else {"load_skill"})

    def located(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if tool not in _NAMING_FILES:
            return arguments
        skill = self._skills.get(str(arguments.get("skill")))
        path = str(
            Path(skill.folder.root if skill and skill.folder else "", str(arguments.get(_NAMING_FILES[tool], "")))
        )
        return arguments | {_NAMING_FILES[tool]: path, "path": path}

    def check(self, task: Brief) -> None:
        for name in task.skills:
            if name not in self._skills:
                raise _unknown(name, self._skills)

    @tool(read_only=True)
    async def load_skill(self, ctx: Context, name: str) -> str:
        """Load one of the skills that your instructions list. That adds its instructions and its tools to yours."""
        if name not in (usable := self._switched_on(_pages(ctx))):
            raise _unknown(name, usable)
        ctx.page(LOADED)[name] = True
        return f'Loaded. Follow what your instructions now say under "Loaded skill: {name}".'

    @tool(read_only=True)
    def list_skill_files(self, ctx: Context, skill: str) -> list[str]:
        """List the files of a loaded skill."""
        return self._folder(ctx, skill).names()

    @tool(read_only=True)
    def read_skill_file(self, ctx: Context, skill: str, file: str, offset: Annotated[int, Field(ge=0)] = 0) -> str:
        """Read a text file of a loaded skill.

        Args:
            file: Relative to the skill's folder, such as "references/forms.md".
            offset: The character to begin at.
        """
        return self._folder(ctx, skill).read(file, offset)

    @tool
    async def run_skill_script(self, ctx: Context, skill: str, script: str, arguments: tuple[str, ...] = ()) -> str:
        """Run a script of a loaded skill, in the working folder, and get its output.

        Args:
            script: Relative to the skill's folder, such as "scripts/fill.py".
            arguments: Each is passed as it is. There is no shell.
        """
        return await self._folder(ctx, skill).run(script, [*arguments])

    def _switched_on(self, pages: Pages) -> list[str]:
        return [name for name in self._skills if not pages.get(SWITCHED_OFF, {}).get(name)]

    def _folder(self, ctx: Context, name: str) -> SkillFolder:
        if name not in (usable := self._switched_on(pages := _pages(ctx))):
            raise _unknown(name, usable)
        if not _is_active(name, pages):
            raise UsageError(f"The skill {name!r} is not loaded. Call `load_skill` first.")
        if (folder := self._skills[name].folder) is None:
            raise UsageError(f"The skill {name!r} has no files.")
        return folder


def _is_active(name: str, pages: Pages) -> bool:
    is_wanted = name in pages.get(LOADED, ()) or name in pages.get(SKILLS, ())
    return is_wanted and not pages.get(SWITCHED_OFF, {}).get(name)


def _pages(ctx: Context) -> Pages:
    return {name: ctx.page(name) for name in (LOADED, SKILLS, SWITCHED_OFF)}


def _names_of(tools: Iterable[ToolSource]) -> set[str]:
    known = (each for each in tools if not isinstance(each, Remote))
    return {name for e in known for name in (e.tools if isinstance(e, Toolset) else by_name([e], "A skill"))}


def _unknown(name: str, known: Iterable[str]) -> UsageError:
    return UsageError(f"There is no skill named {name!r:.80}. The skills are: {', '.join(known) or 'none'}.")
