"""Agno, storing nothing, with the OpenAI SDK on aiohttp."""

from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from load import MODEL, PROMPT, add, drive
from openai import AsyncOpenAI, DefaultAioHttpClient


@asynccontextmanager
async def agno():
    async def run():
        return (await agent.arun(PROMPT)).content

    async with AsyncOpenAI(http_client=DefaultAioHttpClient()) as sdk:
        agent = Agent(model=OpenAIChat(MODEL, async_client=sdk), tools=[add], telemetry=False)
        yield run


drive(agno())
