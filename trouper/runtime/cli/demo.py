"""`trouper demo`."""

from typing import Annotated

from typer import Option

from trouper.runtime.cli.command import Json, stoppable


@stoppable
async def demo(
    model: Annotated[str | None, Option(help="A real model, such as openai:gpt-4o-mini, for the scripted one.")] = None,
    runs: Annotated[int | None, Option(min=1, max=10_000, help="By default 60, or 12 with a real model.")] = None,
    as_json: Json = False,
) -> None:
    """Start workers, submit a batch, kill a worker, and count what happened. It needs no key."""
    from trouper.runtime.demo.show import show

    await show(model, runs or (12 if model else 60), as_json=as_json)
