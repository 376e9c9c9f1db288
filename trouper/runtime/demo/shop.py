"""The app that the demo's workers host. Its tools append to files, so that their effects can be counted."""

import asyncio
import os
import re
import threading
import time
from pathlib import Path

from trouper.actors.tools.tool import tool
from trouper.actors.tools.toolset import Toolset, remote
from trouper.providers.messages import Request, ToolCall
from trouper.runtime.agent import Agent
from trouper.testing.scripted import ScriptedModel, call


@tool(idempotent=True)
async def look_up(order: int) -> dict[str, int]:
    """Find what an order cost."""
    await asyncio.sleep(0.2)
    return {"order": order, "cents": 500 + order}


@tool
def refund(order: int) -> str:
    """Refund an order in full."""
    with Path(os.environ["TROUPER_DEMO_FOLDER"], "refunds").open("a") as ledger:
        ledger.write(f"{order}\n")
    time.sleep(0.2)
    return "refunded"


def _script(request: Request) -> ToolCall | str:
    order = int(re.findall(r"\d+", request.messages[0].text)[0])
    steps = (call("look_up", order=order), call("refund", order=order))
    made = len(request.messages) // 2
    return steps[made] if made < len(steps) else f"Order {order} has been refunded in full. We are sorry about it."


def _exit_with_the_demo() -> None:
    os.read(0, 1)  # A pipe from the demo, which closes however that ends.
    os._exit(0)


threading.Thread(target=_exit_with_the_demo, daemon=True).start()
billing = Toolset("billing", [refund])
support = Agent(
    "support",
    model=os.environ.get("TROUPER_DEMO_MODEL") or ScriptedModel(_script, delay=0.03),
    instructions="Look the order up, refund it once, and then confirm in one sentence.",
    tools=[look_up, remote("billing")],
)
