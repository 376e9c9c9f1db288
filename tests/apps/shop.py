"""The app of the tests that kill processes. Its model is scripted by each run's input.

An input is a list of steps, such as `charge a; hold b`. Each step is a call, and the answer lists the results.
Every effect, and every reply that the model is asked for, is appended to a file in the current folder.
"""

import asyncio
import os
import time
from pathlib import Path

from pydantic import BaseModel

from trouper import Actor, Agent, Context, Toolset, handler, remote, tool
from trouper.testing import ScriptedModel, call

PAUSE = float(os.environ.get("PAUSE", "0"))


def note(line, file="effects"):
    with Path(file).open("a") as log:
        log.write(line + "\n")


async def wait_for_release():
    while not Path("release").exists():
        await asyncio.sleep(0.02)


@tool
async def charge(item: str) -> str:
    note(f"charge {item}")
    await asyncio.sleep(PAUSE)
    return f"charged {item}"


@tool(idempotent=True)
async def fetch(item: str, ctx: Context) -> str:
    note(f"fetch {item} {ctx.idempotency_key}")
    await asyncio.sleep(PAUSE)
    return f"fetched {item}"


async def hold(item: str, ctx: Context) -> str:
    note(f"hold {item} {ctx.idempotency_key} {os.getpid()}")
    await wait_for_release()
    return f"held {item}"


@tool(idempotent=True)
async def linger(item: str) -> str:
    await asyncio.sleep(float(item))
    return "lingered"


@tool
async def block(item: str) -> str:
    note(f"block {item}")
    time.sleep(float(item))
    return "unblocked"


@tool(idempotent=True)
def explode(item: str) -> str:
    note(f"explode {item}")
    if not Path("release").exists():
        os._exit(9)
    return "defused"


async def script(request):
    start = max(at for at, message in enumerate(request.messages) if message.role == "user")
    task, results = request.messages[start].text, [m.text for m in request.messages[start:] if m.role == "tool"]
    steps = [step.split() for step in task.split(";") if " " in step.strip()]
    note(f"{task} | {len(results)}", "bought")
    await asyncio.sleep(PAUSE)
    if task == "implode":
        os._exit(9)
    if task == "think":
        await wait_for_release()
    if len(results) < len(steps):
        name, item = steps[len(results)]
        return call(name, item=item)
    return "; ".join(results) or f"{task} after {start // 2} turns"


tools = [
    charge,
    fetch,
    block,
    linger,
    explode,
    tool(explode, name="explode_once", idempotent=False),
    tool(hold),
    tool(hold, name="hold_again", idempotent=True),
    tool(hold, name="hold_asking", on_crash="ask"),
]
model = ScriptedModel(script, delay=float(os.environ.get("WORD_PAUSE", "0")))
shop = Agent("shop", model=model, tools=tools)
till = Toolset("till", tools)
front = Agent("front", model=model, tools=[remote("till")])


class Append(BaseModel):
    item: str


class Read(BaseModel):
    pass


class Log(Actor):
    items: list[str] = []

    @handler
    def append(self, message: Append) -> int:
        if message.item == "explode":
            explode(message.item)
        self.items.append(message.item)
        return len(self.items)

    @handler
    def read(self, message: Read) -> list[str]:
        return self.items
