"""MCP servers' tools as native tools. The MCP library is imported by the first call, not here.

`tailrace.mcp.serving` is the other direction.
"""

from tailrace.mcp.pins import pinning
from tailrace.mcp.server_tools import McpServer

__all__ = ["McpServer", "pinning"]
