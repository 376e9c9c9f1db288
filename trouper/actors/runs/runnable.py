"""Anything that takes tasks."""

from typing import TypeAlias

from trouper.bus.address import check_name
from trouper.providers.output import Output


class Definition:
    """An agent, a supervisor or a workflow."""

    name: str
    answers: Output | None = None
    """The type of its output, if it declares one."""


Runnable: TypeAlias = str | Definition


def runnable_name(runnable: Runnable) -> str:
    return runnable.name if isinstance(runnable, Definition) else check_name(runnable)


def output_of(runnable: Runnable, output: object) -> Output | None:
    """The type that the caller expects, if it knows one."""
    if output is not None:
        return Output.of(output)
    return runnable.answers if isinstance(runnable, Definition) else None
