"""An MCP server that does what real servers do to their clients. It speaks both protocol eras."""

import argparse
import asyncio
import base64
import os
import sys
import time
from typing import Literal

os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"
os.environ["FASTMCP_TELEMETRY_MODE"] = "off"

import mcp_types as types
from fastmcp import Context, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.tools import ToolResult
from pydantic import BaseModel

# The SDK points descriptor 1 away from the client while it serves, so noise needs its own copy.
WIRE = os.dup(1)
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
LONG = (
    "a_very_long_tool_name_that_goes_on_well_past_the_limit_of_sixty_four_characters_"
)

mcp = FastMCP(
    "awkward",
    instructions="Call files.read first.",
    dereference_schemas=False,
    list_page_size=5,
)
slow_calls = {"started": 0, "finished": 0, "cancelled": 0}


def add_named(name: str) -> None:
    mcp.tool(
        lambda: name, name=name, description="Returns its own name.", output_schema=None
    )


# The first three collide once punctuation is replaced, and the last two once they are cut to 64.
for tool_name in [
    "files.read",
    "files/read",
    "files_read",
    "2nd tool é",
    LONG + "one",
    LONG + "two",
]:
    add_named(tool_name)


class Node(BaseModel):
    label: str
    colour: Literal["red", "green"] | None = None
    children: list["Node"] = []


class Count(BaseModel):
    nodes: int


@mcp.tool(annotations={"readOnlyHint": True})
def count_nodes(tree: Node) -> Count:
    """Takes a recursive $ref schema, and returns the result as both structured content and text."""
    return Count(nodes=1 + sum(count_nodes(child).nodes for child in tree.children))


@mcp.tool
def structured_only() -> ToolResult:
    """Returns structured content beside an empty content list."""
    return ToolResult(content=[], structured_content={"answer": 42})


@mcp.tool(output_schema=None)
def nothing() -> None:
    pass


@mcp.tool
def image() -> ToolResult:
    """Returns a PNG of one pixel and no text."""
    return ToolResult(content=[types.ImageContent(data=PNG, mime_type="image/png")])


@mcp.tool
def mixed() -> ToolResult:
    """Returns every kind of content, with an image type that models refuse."""
    svg = base64.b64encode(b"<svg/>").decode()
    text = types.TextResourceContents(uri="memo://text", text="embedded text")
    blob = types.BlobResourceContents(
        uri="memo://blob", blob=PNG, mime_type="image/png"
    )
    return ToolResult(
        content=[
            types.TextContent(text=""),
            types.ImageContent(data=svg, mime_type="image/svg+xml"),
            types.AudioContent(data="UklGRg==", mime_type="audio/wav"),
            types.ResourceLink(uri="memo://link", name="link"),
            types.EmbeddedResource(resource=text),
            types.EmbeddedResource(resource=blob),
        ]
    )


@mcp.tool(output_schema=None)
def big(size: int = 1_000_000) -> str:
    """Returns this many bytes of text."""
    return "x" * size


@mcp.tool
def fail() -> str:
    """Returns a result with isError."""
    raise ToolError("the disk is full")


@mcp.tool
async def slow(
    ctx: Context, steps: int = 5, seconds: float = 0.2, progress: bool = True
) -> str:
    """Waits this many seconds in each step, and reports progress after it."""
    slow_calls["started"] += 1
    try:
        for step in range(1, steps + 1):
            await asyncio.sleep(seconds)
            if progress:
                await ctx.report_progress(step, steps, f"step {step}")
    except asyncio.CancelledError:
        slow_calls["cancelled"] += 1
        raise
    slow_calls["finished"] += 1
    return "done"


@mcp.tool
def slow_counts() -> dict[str, int]:
    """Counts the calls to slow, which shows whether a cancellation arrived."""
    return slow_calls


@mcp.tool
def crash() -> str:
    """Ends the server with status 3 and no answer."""
    print("awkward: crashing on purpose", file=sys.stderr, flush=True)
    os._exit(3)


@mcp.tool
def noise() -> str:
    """Writes two lines that are not MCP to stdout, and more than a pipe holds to stderr."""
    os.write(WIRE, b'Loading...\n{"level":"info"}\n')
    print("log line\n" * 30_000, file=sys.stderr, flush=True)
    return "quiet now"


@mcp.tool
def has_env(name: str) -> bool:
    """Says whether the server was given this variable."""
    return name in os.environ


@mcp.tool
async def grow(ctx: Context) -> str:
    """Adds the tool grown, and announces that the list changed."""
    add_named("grown")
    assert ctx.request_context is not None
    if ctx.request_context.protocol_version >= "2026-07-28":
        await mcp.notify_tools_changed()
    else:
        await ctx.send_notification(types.ToolListChangedNotification())
    return "added"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--http",
        type=int,
        metavar="PORT",
        help="serve http://127.0.0.1:PORT/mcp instead of stdio",
    )
    parser.add_argument(
        "--banner", action="store_true", help="print a line to stdout before serving"
    )
    parser.add_argument("--start-delay", type=float, default=0, metavar="SECONDS")
    options = parser.parse_args()
    if options.banner:
        os.write(WIRE, b"Starting the awkward server\n")
    time.sleep(options.start_delay)
    if options.http is None:
        mcp.run(show_banner=False)
    else:
        mcp.run("http", host="127.0.0.1", port=options.http, show_banner=False)
