"""Loading a user's app: all that a worker can host, at the top level of a file or a module."""

import importlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from trouper.actors.agent.spec import AgentSpec
from trouper.actors.custom.actor import Actor, handlers_of, name_of
from trouper.actors.supervisor.spec import Supervisor
from trouper.errors import UsageError, explain
from trouper.runtime.worker import Hostable, Hosted
from trouper.values import accepts


class App(NamedTuple):
    hosted: list[Hostable]
    lifespan: Callable[[], Any] | None


def load(source: str, only: Sequence[str] = ()) -> App:
    module = _import(source)
    found: list[Hostable] = [each for each in vars(module).values() if _is_hostable(each)]
    for each in found:  # It grows as it is read.
        found += [part for part in _parts(each) if part not in found]
    if not found:
        raise UsageError(
            f"{source} has no Agent, workflow, Toolset or Actor at its top level. Define or import one there."
        )
    names = {_name(each) for each in found}
    if unknown := set(only) - names:
        raise UsageError(f"{source} has nothing named {min(unknown)!r}. Choose from: {', '.join(sorted(names))}.")
    lifespan = getattr(module, "lifespan", None)  # One that takes an argument is a web framework's.
    hosted = [each for each in found if not only or _name(each) in only]
    return App(hosted, lifespan if accepts(lifespan, 0) else None)


def _is_hostable(thing: object) -> bool:
    if isinstance(thing, type) and issubclass(thing, Actor):
        return bool(handlers_of(thing))
    return isinstance(thing, Hosted)


def _parts(thing: Hostable) -> list[Hostable]:
    if isinstance(thing, Supervisor):
        return [child for child in thing.children if isinstance(child, Hosted)]
    return list(thing.kit.toolsets.values()) if isinstance(thing, AgentSpec) else []


def _name(thing: Hostable) -> str:
    return name_of(thing) if isinstance(thing, type) else thing.name


def _import(source: str) -> ModuleType:
    path = Path(source)
    if ":" in path.name:
        raise UsageError(f"Write {source} as: {source.rpartition(':')[0]} --only NAME")
    is_file = path.suffix == ".py" or len(path.parts) > 1
    if is_file and not path.is_file():
        raise UsageError(f"There is no file {source}. Give the path of a Python file, or a module's name.")
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - It is the user's code.
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if Path(each.filename).is_file() and not _is_library(each.filename)]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        is_relative = is_file and isinstance(error, ImportError) and "relative import" in str(error)
        advice = (
            f"Name it as a module: {'.'.join(path.with_suffix('').parts)}" if is_relative else "Fix that and retry."
        )
        raise UsageError(f"Cannot import {source}: {explain(error).rstrip('.')}{place}. {advice}") from None


def _is_library(file: str) -> bool:
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), Path(__file__).parents[1])
    return any(Path(file).is_relative_to(str(each)) for each in libraries)


def _import_file(path: Path) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"_app_{path.stem}"
    loader = SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
