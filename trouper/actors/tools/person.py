"""A question to a person is a call that waits for approval, and whose answer takes the place of its result."""

from trouper.actors.tools.tool import tool


@tool(approval=True, read_only=True)
async def ask_person(question: str) -> str:
    """Ask a person something that you cannot find out yourself, and wait for the answer."""
    return "Yes."  # They have approved it, and written nothing.


def question_in(tool: str, arguments: object) -> str | None:
    return str(arguments.get("question")) if tool == ask_person.name and isinstance(arguments, dict) else None
