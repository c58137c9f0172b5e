"""HTTP: agents as the tools of an MCP server."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from tailrace_gateway.restating import load
from tailrace_gateway.routes_runs import MAX_WAIT_SECONDS
from tailrace_gateway.routing import Call, Route


class McpOptions(Struct, forbid_unknown_fields=True):
    wait: Annotated[
        float, Meta(ge=0, le=MAX_WAIT_SECONDS, description="Seconds that a call waits for its run.")
    ] = 50  # Many clients give up after a minute.
    untrusted: Annotated[bool, Meta(description="Every task is marked as an outsider's.")] = False


async def mcp(call: Call) -> Response:
    """MCP over streamable HTTP, with no session. Each agent is a tool.

    Starting, reading and cancelling a run need the same scopes here as at their own routes.
    """
    await load("tailrace_gateway.mcp_door")
    from tailrace_gateway.mcp_door import answer

    return await answer(call)


ROUTES = [
    Route("POST", "/mcp", mcp, query=McpOptions, scope="agents:read", users=True, audit="no"),
]
