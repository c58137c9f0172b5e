"""HTTP: agents behind AG-UI front ends."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.responses import Response

from tailrace_gateway.restating import load
from tailrace_gateway.routing import Call, Route


class AgUiOptions(Struct, forbid_unknown_fields=True):
    untrusted: Annotated[bool, Meta(description="Every task is marked as an outsider's.")] = False


async def ag_ui(call: Call) -> Response:
    """AG-UI: takes a `RunAgentInput`, and streams the run as server-sent events.

    Starting a run, reading it and deciding for it need the same scopes as at their own routes.
    """
    await load("tailrace_gateway.agui_door")
    from tailrace_gateway.agui_door import answer

    return await answer(call)


ROUTES = [
    Route(
        "POST",
        "/ag-ui/{agent}",
        ag_ui,
        query=AgUiOptions,
        scope="runs:read",
        users=True,
        audit="no",
    ),
]
