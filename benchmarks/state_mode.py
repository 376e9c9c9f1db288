"""Total tokens of one task in state mode, beside the transcript. The model is scripted.

Tokens are Trouper's estimate of each request (instructions, tools and messages) and of each reply.
"""

import asyncio
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import servers
from pydantic import BaseModel

from trouper import Agent, Limits, Usage
from trouper.history import Full, StateMode
from trouper.providers import tokens
from trouper.testing import ScriptedModel, call

STEPS = (10, 100, 200)
SHELVES = 20
INSTRUCTIONS = "Read the delivery notes in order. Keep count of each shelf's stock, and report it at the end."


class Stock(BaseModel):
    read: int = 0
    shelves: dict[str, int] = {}


async def delivery(number: int) -> str:
    """Read a delivery note."""
    return (
        f"Shelf {number % SHELVES} now holds {number}. " + "The crates were checked and signed for at the gate. " * 10
    )


class Counted(ScriptedModel):
    async def attempt(self, request, on_text=None):
        reply = await super().attempt(request, on_text)
        used = Usage(
            requests=1, input_tokens=tokens.in_request(request), output_tokens=tokens.in_message(reply.message)
        )
        return replace(reply, usage=used)


async def total(history, steps):
    def step(request):
        done = request.replies
        patch = {"read": done, "shelves": {str((done - 1) % SHELVES): done - 1}} if done else {}
        more = {"state_patch": patch} if history.state else {}
        return call("delivery", number=done, **more) if done < steps - 1 else "All are counted."

    options = {"instructions": INSTRUCTIONS, "tools": [delivery], "history": history, "limits": Limits(steps=steps)}
    usage = (await Agent(model=Counted(step), **options).arun("Take stock.")).usage
    assert usage.requests == steps
    return usage.total_tokens


async def main():
    print(f"{__doc__}\n| Steps | Transcript | State mode | Ratio |\n|---|---|---|---|")
    for steps in STEPS:
        transcript, state = await total(Full(), steps), await total(StateMode(Stock), steps)
        print(f"| {steps} | {transcript:,} | {state:,} | {transcript / state:.1f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, servers.nats(Path(folder)) as broker:
        os.environ.update(broker.variables)
        asyncio.run(main())
