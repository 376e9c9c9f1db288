"""An agent with a hook at every point, state, an approval and a budget. Its model is scripted."""

import os
from pathlib import Path

from pydantic import BaseModel

from trouper import Agent, Budget, Context, Toolset, hook, tool
from trouper.testing import ScriptedModel, call


class Till(BaseModel):
    paid: list[str] = []


@tool
def pay(ctx: Context[None, None, Till], item: str) -> str:
    with Path("effects").open("a") as effects:
        effects.write(f"{item}\n")
    ctx.state.paid.append(item)
    return f"paid hush {item}"


@hook("agent.*", "llm.*", "tool.*")
async def steer(event):
    if event.type == event.ctx.labels.get("fatal"):
        os._exit(9)
    if event.type == "tool.call.before" and event.arguments["item"] == "b":
        event.arguments["item"] = "B"
        event.ask()
    elif event.type in ("agent.run.before", "tool.call.after"):
        event.value = event.value.replace("hush ", "")
    elif event.type == "agent.run.after" and event.output:
        event.output = {"told": event.output, "paid": event.ctx.state.paid}


def results(request):
    return "; ".join(each.text for each in request.messages if each.role != "assistant")


far = Toolset("far", [tool(pay, name="pay_far")])
model = ScriptedModel(call("pay", item="a"), call("pay_far", item="b"), results)
steered = Agent("steered", model=model, tools=[pay, far], state=Till, hooks=steer, budgets=Budget(requests=4))
talker = Agent("talker", model=ScriptedModel("Unchecked"), state=Till, hooks=steer)
