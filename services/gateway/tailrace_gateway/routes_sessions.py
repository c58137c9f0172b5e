"""HTTP: sessions."""

from tailrace.bus.journal import JetStreamJournal
from tailrace.postgres import reachable
from tailrace_gateway.routing import Call, Route
from tailrace_gateway.session_listing import (
    MessageFilter,
    SessionFilter,
    list_messages,
    list_sessions,
)
from tailrace_schemas.api import MessageList, SessionList


async def sessions(call: Call) -> SessionList:
    """List sessions, the one with the latest task first."""
    with reachable():
        return await list_sessions(call.gateway.pool, call.tenant, call.query)


async def messages(call: Call) -> MessageList:
    """A session's tasks and their results, oldest first."""
    pool, journal = call.gateway.pool, JetStreamJournal(call.gateway.bus)
    with reachable():
        return await list_messages(pool, journal, call.tenant, call.path("session"), call.query)


ROUTES = [
    Route(
        "GET",
        "/v1/sessions",
        sessions,
        SessionList,
        query=SessionFilter,
        scope="runs:read",
        users=True,
    ),
    Route(
        "GET",
        "/v1/sessions/{session}/messages",
        messages,
        MessageList,
        query=MessageFilter,
        scope="runs:read",
        users=True,
        takes_slashes=True,
    ),
]
