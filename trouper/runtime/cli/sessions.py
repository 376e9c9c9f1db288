"""`trouper sessions`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from trouper.runtime.cli import output
from trouper.runtime.cli.command import Json, with_client

if TYPE_CHECKING:
    from trouper.runtime.client import Client
    from trouper.runtime.sessions.session import Session

app = Typer(help="List, read, change, copy and fork sessions.", no_args_is_help=True)
Name = Annotated[str, Argument(metavar="NAME", help="The agent.")]
Id = Annotated[str, Argument(metavar="SESSION", help="As `sessions list` shows it.")]
Step = Annotated[int | None, Option(min=1, help="Just before this model call of the run.")]
Cursor = Annotated[str | None, Option(help="Just after the event that has this cursor.")]


@app.command("list")
@with_client
async def list_sessions(
    client: "Client",
    name: Annotated[str | None, Option(help="Only this agent's.")] = None,
    user: Annotated[str | None, Option(help="Only this user's.")] = None,
    limit: Annotated[int, Option(min=0, help="How many. 0 lists all.")] = 50,
    as_json: Json = False,
) -> None:
    """List sessions, the latest to change first."""
    sessions = await client.sessions(name=name, user=user, limit=limit or None)
    if as_json:
        for session in sessions:
            output.say_json(session)
    else:
        rows = (
            (s.name, _line(s.id), _line(s.user or ""), output.clock(s.updated), "busy" if s.busy else "idle")
            for s in sessions
        )
        output.table(("AGENT", "SESSION", "USER", "UPDATED", "STATUS"), rows, if_empty="No sessions.")
    if len(sessions) == limit > 0:
        output.note(f"These are the latest {limit}. `--limit 0` lists all.")


@app.command()
@with_client
async def show(client: "Client", name: Name, id: Id, as_json: Json = False) -> None:
    """Show a session's user, pages and conversation."""
    data = await client.session(name, id).export()
    if as_json:
        output.say_json(data)
        return
    said = [("of user", data.get("user")), *(("page", {page: held}) for page, held in data["pages"].items())]
    for message in data["messages"]:
        said.append((message["role"], message["text"]))
        said += [("attached", each["name"] or each["media_type"]) for each in message.get("attachments", ())]
        said += [("call", f"{c['name']} {output.whole(c['arguments'])}") for c in message.get("tool_calls", ())]
    for label, value in said:  # Indented, so that no text can pass for another message.
        output.fields({label: value and output.whole(value).replace("\n", "\n" + 10 * " ")})


@app.command()
@with_client
async def append(
    client: "Client",
    name: Name,
    id: Id,
    text: str,
    role: Annotated[Literal["user", "assistant"], Option(help="Who has said it.")] = "user",
    as_json: Json = False,
) -> None:
    """Add a message, without starting a run."""
    await (session := await _old_or_new(client, name, id)).append({"role": role, "text": text})
    _done(session, as_json)


@app.command()
@with_client
async def export(client: "Client", name: Name, id: Id, as_json: Json = False) -> None:
    """Print a session as JSON that `sessions import` reads."""
    print_export(await client.session(name, id).export(), as_json)


@app.command("import")
@with_client
async def import_session(
    client: "Client",
    name: Name,
    id: Annotated[str, Argument(metavar="SESSION", help="An id that is not taken.")],
    file: Annotated[Path, Argument(help="From `sessions export`, or a JSON list of messages.")],
    user: Annotated[str | None, Option(help="Whose it is, in place of the file's user.")] = None,
    as_json: Json = False,
) -> None:
    """Make a session from a file."""
    _done(await client.import_session(name, id, file, user=user), as_json)


@app.command()
@with_client
async def clear(client: "Client", name: Name, id: Id, as_json: Json = False) -> None:
    """Empty a session's conversation and pages. Its events stay until they are pruned."""
    await (session := client.session(name, id)).clear()
    _done(session, as_json)


@app.command()
@with_client
async def fork(
    client: "Client",
    name: Name,
    id: Id,
    new_id: Annotated[str, Argument(metavar="NEW", help="The copy's id.")],
    run: Annotated[str | None, Option(help="As of the end of this run.")] = None,
    step: Step = None,
    cursor: Cursor = None,
    as_json: Json = False,
) -> None:
    """Copy a session. From the middle of a run, this prints the new run that carries on."""
    _done(await client.session(name, id).fork(new_id, run, step=step, cursor=cursor), as_json)


@app.command()
@with_client
async def instruct(client: "Client", name: Name, id: Id, text: str, as_json: Json = False) -> None:
    """Add to the instructions, for the rest of the session."""
    await (session := await _old_or_new(client, name, id)).instruct(text)
    _done(session, as_json)


@app.command()
@with_client
async def skill(
    client: "Client", name: Name, id: Id, skill: str, switch: Literal["on", "off"], as_json: Json = False
) -> None:
    """Switch a skill on or off for a session."""
    await (session := await _old_or_new(client, name, id)).switch_skill(skill, switch == "on")
    _done(session, as_json)


def print_export(data: object, as_json: bool) -> None:
    import json

    print(output.to_json(data) if as_json else json.dumps(data, indent=2))


async def _old_or_new(client: "Client", name: str, id: str) -> "Session":
    if not await (session := client.session(name, id)).exists():
        output.note(f"{session.address} is a new session.")
    return session


def _done(session: "Session", as_json: bool) -> None:
    if as_json:
        output.say_json({"name": session.name, "id": session.id, "run_id": session.run and session.run.id})
    elif session.run:
        output.say(session.run.id)


def _line(text: str) -> str:
    return text.replace("\n", "\\n")
