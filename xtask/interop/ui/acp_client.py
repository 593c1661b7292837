"""Drives `chat --acp` with the official Python client. acp.test.mjs scripts the model."""

import asyncio
import os
import sys
from contextlib import AbstractAsyncContextManager
from typing import Any, cast

import acp
from acp import schema
from acp.core import ClientSideConnection


class Editor:
    """Keeps what the agent shows, and allows every call."""

    def __init__(self) -> None:
        self.updates: list[object] = []
        self.questions: list[schema.ToolCallUpdate] = []

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        self.updates.append(update)

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        self.questions.append(tool_call)
        allow = next(option for option in options if option.kind == "allow_once")
        outcome = schema.AllowedOutcome(option_id=allow.option_id)
        return schema.RequestPermissionResponse(outcome=outcome)

    def text(self, kind: type[schema.ContentChunk]) -> str:
        chunks = [update.content for update in self.updates if isinstance(update, kind)]
        return "".join(c.text for c in chunks if isinstance(c, schema.TextContentBlock))

    def finished_calls(self) -> int:
        changes = [u for u in self.updates if isinstance(u, schema.ToolCallProgress)]
        return sum(change.status == "completed" for change in changes)

    def start(
        self, chat: str
    ) -> AbstractAsyncContextManager[
        tuple[ClientSideConnection, asyncio.subprocess.Process]
    ]:
        # An editor needs only the methods of the capabilities that it offers.
        client = cast(acp.Client, self)
        return acp.spawn_agent_process(client, chat, "--acp", env=os.environ)


async def ask(agent: ClientSideConnection, session_id: str, text: str) -> str:
    response = await agent.prompt(session_id, [schema.TextContentBlock(text=text)])
    return response.stop_reason


async def main(chat: str, root: str) -> None:
    editor = Editor()
    async with asyncio.timeout(120), editor.start(chat) as (agent, _):
        await agent.initialize(acp.PROTOCOL_VERSION)
        session_id = (await agent.new_session(root)).session_id
        assert await ask(agent, session_id, "Edit.") == "end_turn"
        assert editor.text(schema.AgentThoughtChunk) == "Hm."
        assert editor.finished_calls() == 2
        [question] = editor.questions
        path = os.path.join(root, "a.txt")
        assert question.content == [
            schema.FileEditToolCallContent(
                path=path, old_text="one\n", new_text="two\n"
            )
        ], question

        waiting = asyncio.create_task(ask(agent, session_id, "More."))
        while editor.text(schema.AgentMessageChunk) != "Done.Wait":
            await asyncio.sleep(0.02)
        await agent.cancel(session_id)
        assert await waiting == "cancelled"

    editor = Editor()
    async with asyncio.timeout(120), editor.start(chat) as (agent, _):
        await agent.initialize(acp.PROTOCOL_VERSION)
        await agent.load_session(root, session_id)
        assert editor.text(schema.UserMessageChunk) == "Edit.More."
        assert editor.text(schema.AgentMessageChunk) == "Done.Wait"
        assert editor.finished_calls() == 2


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
