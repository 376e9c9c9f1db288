"""The `trouper` command. Each command imports the runtime only when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from trouper.runtime.cli import (
    approvals,
    backup,
    broker,
    budgets,
    demo,
    dlq,
    fleet,
    groups,
    providers,
    runs,
    schedules,
    sessions,
    tasks,
    worker,
)

app = typer.Typer(
    help="LLM agents as durable actors on NATS. Start with `trouper demo`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, broker.broker, worker.worker, tasks.submit, tasks.tap, fleet.ps, fleet.backlog):
    app.command()(command)
for command in (fleet.doctor, fleet.prune, fleet.unsubscribe, backup.backup, backup.restore):
    app.command()(command)
for command in (providers.providers, providers.login, providers.logout):
    app.command()(command)
app.add_typer(runs.app, name="runs")
app.add_typer(sessions.app, name="sessions")
app.add_typer(approvals.app, name="approvals")
app.add_typer(budgets.app, name="budgets")
app.add_typer(dlq.app, name="dlq")
app.add_typer(groups.app, name="groups")
app.add_typer(schedules.app, name="schedules")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"trouper {version('trouper')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="trouper")
