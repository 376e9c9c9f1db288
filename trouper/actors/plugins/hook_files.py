"""`load_hooks`: hooks and a permission policy from a TOML or YAML file."""

import pkgutil
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field

from trouper.actors.hooks.hook import Hook, hook
from trouper.actors.hooks.plugin import flattened
from trouper.actors.plugins.commands import Command
from trouper.actors.plugins.permissions import Policy, Rule, ask_for_writes
from trouper.errors import UsageError, explain
from trouper.values import digest

_SHELL_ONLY = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"}


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True, defer_build=True)


class _Entry(_Table):
    points: str | list[str] = []
    python: str | None = None
    command: str | list[str] | None = None
    name: str | None = None
    tools: str | list[str] | None = Field(default=None, min_length=1)
    observe: bool = False
    guard: bool = False
    timeout: float = 30


class _Rule(_Table):
    tools: str | list[str] = "*"
    # Not optional: a key left blank must not widen the rule.
    path: str | list[str] = []
    url: str | list[str] = []
    argument: str | list[str] = []
    reason: str = ""


class _Permissions(_Table):
    default: Literal["allow", "ask", "deny", "ask_for_writes"]
    root: str | None = None
    allow: list[Any] = []
    ask: list[Any] = []
    deny: list[Any] = []


class _File(_Table):
    hooks: list[Any] = []
    permissions: dict[str, Any] | None = None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two `deny` lists, and say nothing."""
        keys = [key.value for key, _ in node.value]
        for n, (key, _) in enumerate(node.value):
            if key.value in keys[:n]:
                raise UsageError(f"Line {key.start_mark.line + 1} repeats the key `{key.value}`. Merge the two.")
            if key.value == "on":  # YAML reads it as true.
                raise UsageError(f"Line {key.start_mark.line + 1} has the key `on`. Call it `points`.")
        return super().construct_mapping(node, deep)


def load_hooks(path: str | PathLike[str]) -> list[Hook]:
    """For `Agent(hooks=...)`. The file names code to run, so trust it as you do code."""
    file = Path(path).expanduser().absolute()
    with _blaming(f"Cannot read {file}"):
        found = _File.model_validate(_parsed(file))
    hooks: list[Hook] = []
    for number, entry in enumerate(found.hooks, 1):
        with _blaming(f"{file}, hook {number}"):
            hooks += _hooks_of(_Entry.model_validate(entry), file.parent)
    if found.permissions is not None:
        hooks += _policy_of(found.permissions, file)
    return hooks


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Importing runs the user's code.
        raise UsageError(f"{place}: {explain(error)}") from error


def _parsed(file: Path) -> object:
    if (suffix := file.suffix.lower()) not in (".toml", ".yaml", ".yml"):
        raise UsageError("Its name must end in .toml, .yaml or .yml.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise UsageError("It is not in UTF-8. Save it as that.") from None
    parsed = tomllib.loads(text) if suffix == ".toml" else yaml.load(text, _Loader)
    if not (isinstance(parsed, dict) and any(each is not None for each in parsed.values())):
        raise UsageError("It must have `hooks`, `permissions` or both at its top level.")
    return parsed


def _hooks_of(entry: _Entry, folder: Path) -> tuple[Hook, ...]:
    if bool(entry.python) == bool(entry.command):
        raise UsageError("Give either `python` or `command`.")
    target = _imported(entry.python, folder) if entry.python else _command(entry.command or "", folder)
    if isinstance(target, Hook | Policy | Rule | list | tuple):
        if extra := entry.model_fields_set - {"python"}:
            raise UsageError(f"{entry.python} is a hook already, with settings of its own. Remove `{min(extra)}`.")
        return flattened(target, str(entry.python))
    if not entry.points:
        raise UsageError('Give its `points`, such as "tool.call.before".')
    points = [entry.points] if isinstance(entry.points, str) else entry.points
    name = entry.name or entry.python or Path(target.words[0]).name
    return (hook(*points, name=name, **entry.model_dump(include={"tools", "observe", "guard", "timeout"}))(target),)


def _command(given: str | list[str], folder: Path) -> Command:
    words = shlex.split(given) if isinstance(given, str) else given
    if isinstance(given, str) and (found := _SHELL_ONLY.intersection(words)):
        raise UsageError(f"No shell runs the command, so `{min(found)}` would not work. Put it in a script.")
    if not shutil.which(folder / words[0] if "/" in words[0] else words[0]):
        raise UsageError(f"{words[0]!r} is not found, or not executable. One beside the file is written ./NAME.")
    return Command(tuple(words), folder)


def _imported(path: str, folder: Path) -> Any:
    module, _, name = (each.strip() for each in path.partition(":"))
    if not (module and name) or "/" in module or module.endswith(".py"):
        raise UsageError(f"`python` must be written module:function, not {path!r}.")
    top, dot, rest = module.partition(".")
    beside = PathFinder.find_spec(top, [str(folder)])
    sys.path.append(str(folder))
    try:
        if beside and beside.origin and (usual := find_spec(top)) and usual.origin != beside.origin:
            top = _loaded_apart(f"{top}_{digest(beside.origin)}", beside.origin)
        return pkgutil.resolve_name(f"{top}{dot}{rest}:{name}")
    finally:
        del sys.path[~sys.path[::-1].index(str(folder))]  # The last, since it may have been there before.


def _loaded_apart(alias: str, origin: str) -> str:
    """Another module has its name, and must not be taken for it."""
    if alias not in sys.modules and (spec := spec_from_file_location(alias, origin)) and spec.loader:
        sys.modules[alias] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[alias]
            raise
    return alias


def _policy_of(table: dict[str, Any], file: Path) -> Policy:
    with _blaming(f"{file}, permissions"):
        given = _Permissions.model_validate(table)
    rules = []
    for action in ("allow", "ask", "deny"):
        for number, each in enumerate(getattr(given, action), 1):
            with _blaming(f"{file}, {action} rule {number}"):
                rule = _Rule.model_validate({"tools": each} if isinstance(each, str) else each)
                rules.append(Rule(action, rule.tools, **rule.model_dump(exclude={"tools"}, exclude_unset=True)))
    root = given.root and file.parent / Path(given.root).expanduser()
    return Policy(*rules, default=ask_for_writes if given.default == "ask_for_writes" else given.default, root=root)
