"""The app of the stored fixtures. A fixture is never changed, so neither is what this does for its inputs."""

import asyncio
from pathlib import Path

from pydantic import BaseModel

from trouper import Actor, Agent, Limits, PlanMode, Supervisor, Toolset, handler, subscribe, tool, workflow
from trouper.guardrails import redact
from trouper.history import Summary
from trouper.testing import ScriptedModel, call

done = []
seen = []


@tool
def charge() -> str:
    done.append("charge")
    return "charged"


@tool(idempotent=True)
async def hold() -> str:
    done.append("hold")
    while not Path("release").exists():
        await asyncio.sleep(0.02)
    return "held"


@tool(approval=True)
def refund() -> str:
    return "refunded"


def script(request):
    """Calls the tools that the input names, and then lists their results."""
    start = max(at for at, message in enumerate(request.messages) if message.role == "user")
    results = [each.text for each in request.messages[start:] if each.role == "tool"]
    steps = [word for word in request.messages[start].text.split() if word in ("charge", "hold", "refund")]
    return call(steps[len(results)]) if len(results) < len(steps) else " ".join(results) or "nothing"


model = ScriptedModel(script)
till = Toolset("till", [charge, hold])
shop = Agent("shop", model=model, tools=[charge, hold, refund])
front = Agent("front", model=model, tools=[till])
scarce = Agent("scarce", model=model, tools=[hold], limits=Limits(concurrency=1))
boss = Supervisor("boss", [shop, front])
diary = Agent(
    "diary",
    model=ScriptedModel(lambda request: f"I recall: {request.messages[0].text[-20:]}", summary="Many days."),
    history=Summary(messages=20),
    hooks=[redact()],
)
planned = call("propose_plan", steps=[{"title": "Refund"}]), call("update_plan", done=[1]), "Refunded."
planner = Agent("planner", model=ScriptedModel(*planned), plugins=[PlanMode()])


@workflow
async def errand(ctx, text: str) -> list[str]:
    first = await ctx.gather(ctx.step(charge), ctx.run(shop, text))
    await ctx.now()
    return [*first, await ctx.signal("late"), await ctx.signal("early")]


@subscribe("agent.run.after")
def audit(event):
    seen.append(event.run_id)


class Add(BaseModel):
    item: str


class Basket(Actor):
    items: list[str] = []

    @handler
    def add(self, message: Add) -> list[str]:
        self.items.append(message.item)
        return self.items


HOSTED = (till, shop, front, scarce, boss, diary, planner, errand, Basket)
