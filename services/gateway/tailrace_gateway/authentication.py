"""From a bearer token to a caller, and from a run's principal to what it may do now."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import jwt

from tailrace.bus import Bus
from tailrace.bus.authority import RIGHTS
from tailrace.bus.calls import each, serve
from tailrace.config.webhooks import principal_of
from tailrace.errors import AccessDenied
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import Spawned
from tailrace_gateway import minting
from tailrace_gateway.identity import OPERATOR, Caller, Standing, hashed, unauthenticated
from tailrace_gateway.keyring import KEY_PREFIX, Keyring
from tailrace_gateway.oidc import Issuer
from tailrace_gateway.roster import Roster
from tailrace_schemas.identity import KEY_ID, NewToken, Rights, RightsQuery, Token
from tailrace_schemas.scopes import ANY

_LONGEST_JWT = 32 << 10
_SEND_A_TOKEN = "Send a valid token in the header `Authorization: Bearer TOKEN`."
_REVOKED = "The credential has been revoked, or its tenant disabled."
_ON_NATS = Standing((ANY,), b"")


class Identities:
    def __init__(self, bus: Bus, roster: Roster, keyring: Keyring, spawned: Spawned) -> None:
        self._bus = bus
        self._keyring = keyring
        settings, identity = bus.settings, bus.settings.identity
        self._tenants = roster
        self._mint = minting.Mint(bus)
        self._issuers = [
            Issuer(name, config, identity.all_roles, spawned)
            for name, config in identity.issuers.items()
        ]
        tokens = {Caller(name, f"tenant:{name}"): t.token for name, t in settings.tenants.items()}
        tokens[Caller(None, OPERATOR)] = settings.operator_token
        self._configured = {
            hashed(token.get_secret_value()): caller for caller, token in tokens.items() if token
        }
        self._standings = {
            (caller.acts_for, caller.principal): Standing((ANY,), digest)
            for digest, caller in self._configured.items()
        }
        for issuer in self._issuers:
            for tenant in issuer.tenants:
                self._standings[tenant, issuer.principal] = issuer.standing
        for name, sender in settings.webhooks.senders.items():
            self._standings[sender.tenant, principal_of(name)] = Standing(sender.all_scopes, b"")

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Be ready for callers, and answer the runners that ask before a write."""
        await self._mint.load()
        async with self._keyring.mirroring(), serve(self._bus, RIGHTS, each(self._rights)):
            yield

    async def identify(self, authorization: str, named_tenant: str | None) -> Caller:
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            raise unauthenticated(_SEND_A_TOKEN)
        caller = await self._holder_of(token.strip())
        if named_tenant is None or named_tenant == caller.acts_for:
            return caller
        if not caller.is_operator:
            raise AccessDenied(f"This token is {caller.acts_for}'s, and cannot act for another.")
        self._tenants.named(named_tenant)
        return replace(caller, acts_for=named_tenant)

    async def confirm(self, caller: Caller) -> None:
        """Raise if the credential has ended. A stream or a long wait can outlast it."""
        if caller.expires_at is not None and caller.expires_at <= SYSTEM_CLOCK.now():
            raise unauthenticated("The credential has expired.")
        # The operator can still look after a disabled tenant.
        if caller.acts_for is not None and not caller.is_operator:
            await self._required_standing(caller)

    async def mint(self, maker: Caller, wanted: NewToken) -> Token:
        return self._mint.token(maker, await self._required_standing(maker), wanted)

    async def _holder_of(self, token: str) -> Caller:
        digest = hashed(token)
        if caller := self._configured.get(digest):
            await self.confirm(caller)
            return caller
        if token.startswith(KEY_PREFIX):
            caller = await self._keyring.holder_of(digest)
        elif len(token) <= _LONGEST_JWT:
            caller = await self._named_by(token)
        if caller is None:
            raise unauthenticated(_SEND_A_TOKEN)
        await self.confirm(caller)
        return caller

    async def _named_by(self, token: str) -> Caller | None:
        try:
            # Read only to choose the key that must have signed it.
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            return None
        claims = unverified["payload"]
        try:
            if claims.get("iss") == minting.ISSUER:
                standing = await self.standing(*minting.maker_in(claims))
                return None if standing is None else self._mint.holder_of(token, standing)
            for issuer in self._issuers:
                if issuer.is_named_in(claims):
                    return await issuer.holder_of(token, unverified["header"])
        except (jwt.PyJWTError, OverflowError, TypeError, ValueError) as error:
            raise unauthenticated(f"The token is not valid: {str(error)[:200]}.") from None
        raise unauthenticated("No configured issuer has this token's issuer and audience.")

    async def standing(self, tenant: str, principal: str) -> Standing | None:
        """None if the principal is revoked, or its tenant is not active."""
        if tenant not in self._tenants:
            return None
        if KEY_ID.fullmatch(principal):
            return await self._keyring.standing(tenant, principal)
        if principal == Caller.on_nats(tenant).principal:
            return _ON_NATS
        return self._standings.get((None if principal == OPERATOR else tenant, principal))

    async def _required_standing(self, caller: Caller) -> Standing:
        standing = await self.standing(caller.tenant, caller.principal)
        if standing is None:
            raise unauthenticated(_REVOKED)
        return standing

    async def _rights(self, asked: RightsQuery) -> Rights:
        """Expiry plays no part: a run may last far longer than the token that began it."""
        standing = await self.standing(asked.tenant, asked.principal)
        return Rights(None if standing is None else standing.scopes)
