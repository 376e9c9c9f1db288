"""`trouper budgets`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, with_client

if TYPE_CHECKING:
    from trouper.runtime.budgeting import BudgetInfo
    from trouper.runtime.client import Client

app = Typer(help="See what budgets and rate limits have used, and raise them.", no_args_is_help=True)
Id = Annotated[str, Argument(metavar="BUDGET", help="As `budgets list` or a run's error shows it.")]


@app.command("list")
@with_client
async def list_budgets(client: "Client", as_json: Json = False) -> None:
    """List those that have been used, but for those of single runs."""
    _print(await client.budgets(), as_json)


@app.command()
@with_client
async def show(client: "Client", id: Id, as_json: Json = False) -> None:
    """Show one."""
    _print([await client.budget(id)], as_json)


@app.command("raise")
@with_client
async def raise_budget(
    client: "Client",
    id: Id,
    usd: Annotated[float | None, Option(help="The new cap, in US dollars.")] = None,
    tokens: Annotated[int | None, Option(help="The new cap on tokens.")] = None,
    requests: Annotated[int | None, Option(help="The new cap on requests.")] = None,
    as_json: Json = False,
) -> None:
    """Set a higher cap than the code's, and wake the runs that are parked for it."""
    _print([await client.raise_budget(id, usd=usd, tokens=tokens, requests=requests)], as_json)


def _print(budgets: list["BudgetInfo"], as_json: bool) -> None:
    from trouper.actors.budgets.account import shown

    def amounts(amount: Mapping[str, float]) -> str:
        return ", ".join(shown(*each) for each in amount.items())

    if as_json:
        for budget in budgets:
            output.say_json(budget)
        return
    rows = (
        (b.id, *map(amounts, (b.cap, b.spent, b.held)), output.clock(b.renews) if b.renews else "", b.waiting, b.parked)
        for b in budgets
    )
    headings = ("BUDGET", "CAP", "SPENT", "HELD", "RENEWS", "WAITING", "PARKED")
    output.table(headings, rows, if_empty="No budget has been used.")
