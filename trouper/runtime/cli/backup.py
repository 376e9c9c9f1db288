"""`trouper backup` and `trouper restore`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, Namespace, Url, stoppable

if TYPE_CHECKING:
    from trouper.bus.archive import Manifest


@stoppable
async def backup(
    file: Annotated[Path, Argument(readable=False, help="The tar file to write. An older backup there is replaced.")],
    as_json: Json = False,
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Save everything in the namespace to one file. Stop busy workers first."""
    from trouper.bus.backup import backup
    from trouper.runtime.broker import reach
    from trouper.runtime.settings import Settings

    settings = Settings.load(url=url, namespace=namespace)
    async with reach(settings) as access:
        manifest = await backup(access, settings.namespace, file)
    _report(manifest, file, f"Saved {_contents(manifest)} to {file}.", as_json=as_json)


@stoppable
async def restore(
    file: Annotated[Path, Argument(readable=False, help="A file that `trouper backup` wrote.")],
    as_json: Json = False,
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Fill an empty namespace from a backup. Start the workers afterwards."""
    from trouper.bus.backup import restore
    from trouper.runtime.broker import reach
    from trouper.runtime.settings import Settings

    settings = Settings.load(url=url, namespace=namespace)
    async with reach(settings) as access:
        manifest = await restore(access, settings.namespace, file, replicas=settings.replicas)
    when = output.clock(manifest.time.timestamp())
    _report(manifest, file, f"Restored {_contents(manifest)}, as of {when}.", as_json=as_json)
    output.hint("On a cluster, restart each node in turn: NATS may fail its health check until then.")


def _contents(manifest: "Manifest") -> str:
    return f"the namespace {manifest.namespace} ({sum(each.state['messages'] for each in manifest.streams):,} messages)"


def _report(manifest: "Manifest", file: Path, text: str, *, as_json: bool) -> None:
    if as_json:
        messages = {each.name: each.state["messages"] for each in manifest.streams}
        output.say_json({"file": file, "namespace": manifest.namespace, "time": manifest.time, "messages": messages})
    else:
        output.say(text)
