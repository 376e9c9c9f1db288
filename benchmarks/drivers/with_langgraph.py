"""LangGraph's prebuilt agent, checkpointing each step to Postgres before it takes the next.

It gets its best settings: a pool of connections, the OpenAI SDK on aiohttp, and a delta channel,
without which each checkpoint would repeat the whole conversation.
"""

import os
import uuid
from contextlib import asynccontextmanager
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph.message import add_messages
from load import MAX_STEPS, MODEL, PROMPT, add, drive
from openai import DefaultAioHttpClient
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool


class State(AgentState):
    messages: Annotated[list, DeltaChannel(lambda known, batches: add_messages(known, sum(batches, [])))]  # noqa: RUF017


@asynccontextmanager
async def langgraph():
    async def run():
        config = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": MAX_STEPS}
        final = await agent.ainvoke({"messages": [("user", PROMPT)]}, config, durability="sync")
        return final["messages"][-1].content

    options = {"row_factory": dict_row, "autocommit": True, "prepare_threshold": 0}
    pool = AsyncConnectionPool(os.environ["BENCH_POSTGRES"], kwargs=options, min_size=10, open=False)
    async with pool, DefaultAioHttpClient() as http:
        await pool.wait()
        checkpoints = AsyncPostgresSaver(pool)
        await checkpoints.setup()
        model = ChatOpenAI(model=MODEL, http_async_client=http, use_responses_api=False)
        agent = create_agent(model, [add], state_schema=State, checkpointer=checkpoints)
        yield run


drive(langgraph())
