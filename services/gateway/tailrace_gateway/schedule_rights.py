"""A schedule acts with the rights of whoever made it, for as long as that credential stands."""

from hashlib import sha256

from msgspec import Struct

from tailrace.errors import AccessDenied
from tailrace.postgres import Pool
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.authentication import Identities
from tailrace_gateway.identity import Caller, Standing, unauthenticated
from tailrace_schemas import scopes
from tailrace_schemas.identity import KEY_ID


class Maker(Struct, frozen=True):
    """It names no person, so that erasing one need not look here."""

    principal: str
    scopes: tuple[str, ...]
    is_user: bool
    """The credential was bound to the schedule's user."""
    mark: bytes
    """Differs once a configured token has been replaced, so a leaked one leaves nothing running."""
    until: float | None
    """When its key expires. A token's own expiry ends only one sign-in."""


class Lapsed(AccessDenied):
    """The maker's credential has ended."""


class Makers:
    def __init__(self, pool: Pool, identities: Identities) -> None:
        self._pool = pool
        self._identities = identities

    async def of(self, caller: Caller) -> Maker:
        standing = await self._identities.standing(caller.tenant, caller.principal)
        if standing is None:
            raise unauthenticated("The credential has been revoked, or its tenant disabled.")
        until = None
        if KEY_ID.fullmatch(caller.principal):
            expiry = "SELECT extract(epoch FROM expires_at)::float8 FROM keys WHERE id = $1"
            until = await self._pool.fetchval(expiry, caller.principal)
        is_user = caller.user is not None
        return Maker(caller.principal, caller.scopes, is_user, _mark(standing), until)

    async def acting(self, tenant: str, user: str, maker: Maker) -> Caller:
        """With what the maker held then and still holds. The tenant must be active."""
        standing = await self._identities.standing(tenant, maker.principal)
        if standing is None or _mark(standing) != maker.mark:
            raise Lapsed(f"Its maker's credential, {maker.principal}, was revoked or replaced.")
        if maker.until is not None and maker.until <= SYSTEM_CLOCK.now().timestamp():
            raise Lapsed(f"Its maker's key, {maker.principal}, has expired.")
        held = scopes.intersection(maker.scopes, standing.scopes)
        return Caller(tenant, maker.principal, held, user if maker.is_user else None)


def _mark(standing: Standing) -> bytes:
    return sha256(b"schedule" + standing.digest).digest()
