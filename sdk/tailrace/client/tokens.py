"""`Client.mint_token`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tailrace_schemas.identity import Token

if TYPE_CHECKING:
    from tailrace.client.client import Client


async def mint_token(
    client: "Client",
    user: str,
    *,
    roles: Sequence[str] = (),
    scopes: Sequence[str] = (),
    agents: Sequence[str] | None = None,
    expires_in: float | None = None,
) -> Token:
    """A token for one user's browser, with no more than this client holds.

    With neither roles nor scopes it gets the role `user`. It lasts 15 minutes, or `expires_in`
    seconds, and ends early if this client's key is revoked.
    """
    held = {"roles": roles, "scopes": scopes, "agents": agents}
    body = {"user": user, "expires_in": expires_in, **held}
    return await client.request("POST", "/v1/tokens", Token, body=body, repeatable=True)
