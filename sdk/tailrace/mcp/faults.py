"""How a call can break once it has been sent. None of these says that nothing happened."""

from tailrace.errors import TailraceError
from tailrace_schemas.errors import ErrorCode


class McpError(TailraceError):
    code = ErrorCode.UNAVAILABLE


class ServerLost(McpError):
    """The process ended, or the connection broke."""


class AnswerTooLarge(McpError):
    """The answer passed `max_answer_bytes`, and the rest was not read."""


class ServerFailed(McpError):
    """The server reported a fault of its own, or its answer was not MCP."""
