"""Three levels: a workflow of workflows of an agent, whose model is scripted."""

from pathlib import Path

from trouper import Agent, Context, tool, workflow
from trouper.testing import ScriptedModel


@tool(idempotent=True)
def file_away(ctx: Context, text: str) -> str:
    with Path("effects").open("a") as effects:
        effects.write(f"{text} {ctx.idempotency_key}\n")
    return text


clerk = Agent("clerk", model=ScriptedModel(lambda asked: asked.messages[0].text.upper()))


@workflow
async def department(ctx, name: str) -> str:
    return await ctx.step(file_away, await ctx.run(clerk, name))


@workflow
async def company(ctx) -> str:
    reports = await ctx.gather(ctx.run(department, "a"), ctx.run(department, "b"))
    await ctx.sleep(0.01)
    return await ctx.step(file_away, "+".join(reports))
