"""An agent that asks for three refunds at once. Run as a script, it asks a question first."""

from shop import note

from trouper import Agent, ask_person, tool
from trouper.testing import ScriptedModel, call


@tool(approval=True)
def refund(order: str) -> str:
    note(f"refund {order}")
    return f"refunded {order}"


def results(request):
    return "; ".join(each.text.splitlines()[-1] for each in request.messages if each.role == "tool")


refunds = [call("refund", order=each) for each in ("a", "b", "c\x1b[2J")]
desk = Agent("desk", model=ScriptedModel(refunds, results), tools=[refund])

if __name__ == "__main__":
    model = ScriptedModel(call("ask_person", question="Which?"), refunds, results)
    print(desk.replace(model=model, tools=[refund, ask_person]).run("Go", id="r").output)
