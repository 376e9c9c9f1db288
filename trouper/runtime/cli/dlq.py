"""`trouper dlq`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from trouper.errors import TrouperError
from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, fail, json_option, with_client

if TYPE_CHECKING:
    from trouper.actors.kernel.dead import DeadLetter
    from trouper.runtime.client import Client

app = Typer(help="Dead letters: mail that could not be handled.", no_args_is_help=True)
Letters = Annotated[list[str] | None, Argument(metavar="LETTER...", help="As `dlq list` shows them.")]
All = Annotated[bool, Option("--all", help="Every dead letter.")]


@app.command("list")
@with_client
async def list_letters(client: "Client", as_json: Json = False) -> None:
    """List dead letters, oldest first, each with its cause."""
    letters = await client.dead_letters()
    if as_json:
        for letter in letters:
            output.say_json(_fields(letter))
        return
    rows = ((e.id, output.clock(e.time), e.run_id or e.to, e.attempts, output.brief(e.cause, 300)) for e in letters)
    output.table(("LETTER", "TIME", "FOR", "ATTEMPTS", "CAUSE"), rows, if_empty="No dead letters.")


def _fields(letter: "DeadLetter") -> dict[str, object]:
    return {**letter.model_dump(), "to": str(letter.to)}


@app.command()
@with_client
async def show(client: "Client", id: Annotated[str, Argument(metavar="LETTER")], as_json: Json = False) -> None:
    """Show a dead letter with its traceback and its original bytes."""
    letter = await client.dead_letter(id)
    if as_json:
        return output.say_json(_fields(letter))
    original = letter.original.decode(errors="backslashreplace")
    shown = {"letter": letter.id, "time": output.clock(letter.time), "to": str(letter.to), "run": letter.run_id}
    output.fields(shown | {"attempts": letter.attempts, "cause": letter.cause, "original": original})
    return output.say(f"\n{letter.traceback}") if letter.traceback else None


@app.command()
@with_client
async def retry(
    client: "Client",
    ids: Letters = None,
    every: All = False,
    input: Annotated[str | None, Option(help="A corrected input: text, or JSON for a type or a message.")] = None,
    as_json: Json = False,
) -> None:
    """Make the next attempt, which repeats no call that had finished, and drop the letter."""
    letters = await _chosen(client, ids, every)
    if input is not None and len(letters) > 1:
        fail("--input corrects one letter at a time.")
    if not letters:
        output.note("No dead letters.")
    left = 0
    for letter in letters:
        corrected = json_option(input, "--input") if letter.kind == "message" else input
        try:
            run = await client.retry_dead_letter(letter.id, corrected)
        except TrouperError as error:
            left += 1
            output.note(f"trouper: {letter.id}: {error}")
            continue
        told = run.id if run else f"Sent again to {letter.to}."
        output.say(output.to_json({"letter": letter.id, "id": run.id if run else None}) if as_json else told)
    if left:
        fail(f"{left} of {len(letters)} could not be retried.")


@app.command()
@with_client
async def drop(client: "Client", ids: Letters = None, every: All = False) -> None:
    """Delete dead letters. Their runs stay, until they are pruned."""
    for letter in (letters := await _chosen(client, ids, every)):
        await client.drop_dead_letter(letter.id)
    output.note(f"Dropped {len(letters):,}.")


async def _chosen(client: "Client", ids: list[str] | None, every: bool) -> list["DeadLetter"]:
    if bool(ids) == every:
        fail("Name the letters, or pass --all.")
    return await client.dead_letters() if every else [await client.dead_letter(id) for id in dict.fromkeys(ids or ())]
