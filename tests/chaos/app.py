"""What the chaos workers host. The model is scripted by each run's input, which lists the tools to call in turn.

Every effect, and every reply that is bought, is first appended to a file in the current folder. Its line carries
a random receipt, which is also the result, so whatever the journal records can be traced to one line.
"""

import asyncio
import json
import os
import random
import secrets
from pathlib import Path

from pydantic import BaseModel

from trouper import Actor, Agent, Context, Toolset, handler, tool
from trouper.bus.connection import Connection
from trouper.testing import ScriptedModel, call

LONGEST_CALL = 0.2


async def happen(file, **fields):
    receipt = secrets.token_hex(6)
    with Path(file).open("a") as log:
        log.write(json.dumps({**fields, "receipt": receipt, "pid": os.getpid()}) + "\n")
    await asyncio.sleep(random.uniform(0, LONGEST_CALL))
    return receipt


def effect(name, *, idempotent):
    async def act(step: int, receipt: str, ctx: Context) -> str:
        return await happen("effects", run=ctx.run_id, step=step, idempotent=idempotent, key=ctx.idempotency_key)

    return tool(act, name=name, idempotent=idempotent)


async def script(request):
    starts = [at for at, message in enumerate(request.messages) if message.role == "user"]
    task = json.loads(request.messages[starts[-1]].text)
    results = [message.text for message in request.messages[starts[-1] :] if message.role == "tool"]
    step = len(results)
    receipt = await happen("bought", run=task["run"], step=step)
    if step < len(task["tools"]):
        return call(task["tools"][step], step=step, receipt=receipt)
    earlier = [json.loads(request.messages[at].text)["run"] for at in starts[:-1]]
    return json.dumps({"receipt": receipt, "results": results, "earlier": earlier})


till = Toolset("till", [effect("till_charge", idempotent=False), effect("till_fetch", idempotent=True)])
beside = [effect("charge", idempotent=False), effect("fetch", idempotent=True)]
clerk = Agent("clerk", model=ScriptedModel(script), tools=beside)
front = Agent("front", model=ScriptedModel(script), tools=[*beside, till])


class Add(BaseModel):
    pass


class Tally(Actor):
    count: int = 0

    @handler
    async def add(self, message: Add) -> int:
        self.count += 1
        await asyncio.sleep(random.uniform(0, LONGEST_CALL))
        return self.count


def remove_the_fence():
    """The broker then takes any append from anyone, which the checker must notice."""
    publish = Connection.publish

    async def unfenced(self, subject, payload=b"", reply="", headers=None):
        kept = {name: value for name, value in (headers or {}).items() if not name.startswith("Nats-Expected-")}
        return await publish(self, subject, payload, reply, kept or None)

    Connection.publish = unfenced


if os.environ.get("CHAOS_UNFENCED"):
    remove_the_fence()
