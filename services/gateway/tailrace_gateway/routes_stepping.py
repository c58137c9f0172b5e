"""HTTP: stepped runs."""

from tailrace_gateway import stepping
from tailrace_gateway.routes_runs import MAX_WAIT_SECONDS, Waiting
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.stepping import Advance, Position


async def position(call: Call) -> Position:
    """Where a run stands, in ids and codes only. `wait` holds while it is `working`."""
    gateway, wait = call.gateway, min(call.query.wait, MAX_WAIT_SECONDS)
    return await stepping.position(gateway.bus, gateway.watcher, call.tenant, call.path("id"), wait)


async def advance(call: Call) -> None:
    """Let a stepped run take the step that it waits at. Sending this again does nothing."""
    await stepping.advance(call.gateway.bus, call.caller, call.path("id"), call.body.ordinal)


ROUTES = [
    Route(
        "GET",
        "/v1/runs/{id}/position",
        position,
        Position,
        query=Waiting,
        scope="runs:read",
        users=True,
    ),
    # Like a task, it is on the journal's record and not in the audit log.
    Route(
        "POST",
        "/v1/runs/{id}/advance",
        advance,
        status=204,
        body=Advance,
        scope="runs:submit",
        users=True,
        audit="no",
    ),
]
