"""HTTP: erasing a user, or all of a tenant's data."""

from tailrace.errors import RequestError
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.erasure import Receipt
from tailrace_schemas.task import is_label

_WAIT_SECONDS = 50  # Clients and proxies commonly give up on a silent minute.


async def erase_user(call: Call) -> Receipt:
    """Cancel the user's runs, and remove all that is kept of the user. Repeating it is safe.

    It answers when done. After 50 s it answers 503 and goes on: ask again for the receipt.
    """
    if not is_label(user := call.path("user")):
        raise RequestError("A user's id is 1 to 256 characters, with no control code.")
    return await _erase(call, user)


async def erase_tenant(call: Call) -> Receipt:
    """As for a user, but of every run and memory of the tenant. The tenant itself stays."""
    return await _erase(call, None)


async def _erase(call: Call, user: str | None) -> Receipt:
    call.noted["erasure"] = erasure = await call.gateway.erasures.ask(call.tenant, user)
    return await call.gateway.erasures.receipt(erasure, _WAIT_SECONDS)


ROUTES = [
    Route(
        "DELETE",
        "/v1/users/{user}",
        erase_user,
        Receipt,
        scope="users:erase",
        takes_slashes=True,
        private_path=True,
    ),
    # Not /v1/users, which a request with an empty id could be normalised to.
    Route("DELETE", "/v1/data", erase_tenant, Receipt, operator_only=True),
]
