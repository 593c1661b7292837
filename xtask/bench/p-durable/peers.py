"""The peers of `tool-turns`: peers.py langgraph|dbos URL LANES TURNS_IN_A_LANE.

It prints turns a second, and needs the packages of requirements.txt.
"""

import asyncio
import contextlib
import os
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

Turn = Callable[[], Awaitable[str]]

MESSAGES_BEFORE_ANSWER = 7
os.environ["LANGSMITH_TRACING"] = "false"


async def act(n: int) -> str:
    """Acts."""
    return "x" * 1000


@contextlib.asynccontextmanager
async def langgraph_turn(url: str) -> AsyncIterator[Turn]:
    from langchain_core.messages import AIMessage, HumanMessage
    from langchain_core.runnables import RunnableConfig
    from langgraph import graph, prebuilt
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg_pool import AsyncConnectionPool

    async def reply(state: graph.MessagesState) -> dict[str, list[AIMessage]]:
        step = len(state["messages"])
        if step == MESSAGES_BEFORE_ANSWER:
            return {"messages": [AIMessage("done")]}
        call = {"id": f"call_{step}", "name": "act", "args": {"n": 1}}
        return {"messages": [AIMessage("", tool_calls=[call])]}

    loop = graph.StateGraph(graph.MessagesState)
    loop.add_node("reply", reply)
    loop.add_node("tools", prebuilt.ToolNode([act]))
    loop.set_entry_point("reply")
    loop.add_conditional_edges("reply", prebuilt.tools_condition)
    loop.add_edge("tools", "reply")
    pool: AsyncConnectionPool[Any] = AsyncConnectionPool(
        url, max_size=10, kwargs={"autocommit": True}, open=False
    )
    async with pool:
        checkpointer = AsyncPostgresSaver(pool)
        await checkpointer.setup()
        agent = loop.compile(checkpointer=checkpointer)

        async def turn() -> str:
            thread: RunnableConfig = {"configurable": {"thread_id": str(uuid.uuid4())}}
            state = await agent.ainvoke(
                {"messages": [HumanMessage("go")]}, thread, durability="sync"
            )
            return str(state["messages"][-1].content)

        yield turn


@contextlib.asynccontextmanager
async def dbos_turn(url: str) -> AsyncIterator[Turn]:
    from dbos import DBOS
    from pydantic_ai import Agent, messages
    from pydantic_ai.durable_exec.dbos import DBOSDurability
    from pydantic_ai.models.function import FunctionModel

    async def reply(
        history: list[messages.ModelMessage], _: object
    ) -> messages.ModelResponse:
        is_last = len(history) == MESSAGES_BEFORE_ANSWER
        part = (
            messages.TextPart("done")
            if is_last
            else messages.ToolCallPart("act", {"n": 1})
        )
        return messages.ModelResponse(parts=[part])

    url = url.replace("postgres://", "postgresql://")
    DBOS(config={"name": "peer", "system_database_url": url, "log_level": "ERROR"})
    tools = [DBOS.step()(act)]
    agent = Agent(
        FunctionModel(reply), name="peer", tools=tools, capabilities=[DBOSDurability()]
    )

    @DBOS.workflow()
    async def turn() -> str:
        result = await agent.run("go")
        return result.output

    DBOS.launch()
    yield turn
    DBOS.destroy()


async def main(peer: str, url: str, lanes: int, turns: int) -> None:
    async with {"langgraph": langgraph_turn, "dbos": dbos_turn}[peer](url) as turn:

        async def lane(count: int) -> None:
            answers = [await turn() for _ in range(count)]
            if answers != ["done"] * count:
                raise ValueError(f"wrong answers: {answers}")

        await lane(1)
        started = time.monotonic()
        await asyncio.gather(*[lane(turns) for _ in range(lanes)])
        print(lanes * turns / (time.monotonic() - started))


asyncio.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
