"""A support agent and its billing toolset. The model is scripted, so this needs no key.

trouper worker examples/support.py
trouper submit support "Refund order 17" --wait
"""

import re

from trouper import Agent, Toolset, tool
from trouper.testing import ScriptedModel, call


@tool(idempotent=True)
def look_up(order: int) -> dict:
    """Find an order."""
    return {"order": order, "cents": 1250}


def refund(order: int) -> str:
    """Refund an order in full."""
    return f"Order {order} has been refunded."


def script(request):
    task = next(message for message in reversed(request.messages) if message.role == "user")
    last = request.messages[-1]
    if not (numbers := re.findall(r"\d+", task.text)):
        return "Which order is it about?"
    if last is task:
        return call("look_up", order=int(numbers[0]))
    return call("refund", order=int(numbers[0])) if last.name == "look_up" else last.text


billing = Toolset("billing", [refund])
support = Agent("support", model=ScriptedModel(script), tools=[look_up, billing])  # Or model="openai:gpt-4o".

if __name__ == "__main__":
    print(support.run("Refund order 17").output)
