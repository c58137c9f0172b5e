"""MCP servers' tools as native tools. The MCP library is imported by the first call, not here.

`tailrace.mcp.serving` is the other direction.
"""

from tailrace.mcp.faults import AnswerTooLarge, McpError, ServerFailed, ServerLost
from tailrace.mcp.pins import pinning
from tailrace.mcp.server_tools import McpServer

__all__ = ["AnswerTooLarge", "McpError", "McpServer", "ServerFailed", "ServerLost", "pinning"]
