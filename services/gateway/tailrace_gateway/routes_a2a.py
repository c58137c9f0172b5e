"""HTTP: agents as A2A peers."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from tailrace_gateway.gateway import Gateway
from tailrace_gateway.restating import load
from tailrace_gateway.routing import Call, Route

_DOOR = "tailrace_gateway.a2a_door"
_CARD = "/.well-known/agent-card.json"


class A2aOptions(Struct, forbid_unknown_fields=True):
    wait: Annotated[
        float, Meta(ge=0, le=3600, description="Seconds that SendMessage waits for its task.")
    ] = 300
    untrusted: Annotated[bool, Meta(description="Every task is marked as an outsider's.")] = False


async def a2a(call: Call) -> Response:
    """A2A 1.0 and 0.3, over JSON-RPC. A task is a run of this agent.

    Starting, reading and cancelling a run need the same scopes here as at their own routes.
    """
    await load(_DOOR)
    from tailrace_gateway.a2a_door import answer

    return await answer(call)


async def a2a_card(call: Call) -> Response:
    """An agent's A2A card. Without a credential it says only where to call, and how."""
    await load(_DOOR)
    from tailrace_gateway.a2a_cards import card_for, served

    return served(await card_for(call))


async def default_a2a(call: Call) -> Response:
    """A2A, for the default agent."""
    return await a2a(call)


async def default_a2a_card(call: Call) -> Response:
    """The default agent's A2A card."""
    return await a2a_card(call)


async def _blank_card(gateway: Gateway, request: Request) -> Response:
    await load(_DOOR)
    from tailrace_gateway.a2a_cards import blank_card, served

    return served(blank_card(gateway, request))


ROUTES = [
    *(
        Route("POST", path, handler, query=A2aOptions, scope="agents:read", users=True, audit="no")
        for path, handler in [("/a2a/{agent}", a2a), ("/a2a", default_a2a)]
    ),
    *(
        Route("GET", path, handler, scope="agents:read", users=True, anonymous=_blank_card)
        for path, handler in [("/a2a/{agent}" + _CARD, a2a_card), (_CARD, default_a2a_card)]
    ),
]
