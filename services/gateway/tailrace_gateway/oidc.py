"""JWTs from an OpenID Connect issuer, and what their claims stand for here."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import jwt

from tailrace.config import IssuerConfig
from tailrace.tasks import Spawned
from tailrace_gateway.identity import Caller, Standing, hashed, unauthenticated
from tailrace_gateway.issuer_keys import IssuerKeys
from tailrace_schemas import scopes
from tailrace_schemas.identity import SCOPE, granted
from tailrace_schemas.task import is_label

type Claims = dict[str, Any]

_CLOCK_SKEW = timedelta(seconds=30)


class Issuer:
    def __init__(
        self,
        name: str,
        config: IssuerConfig,
        roles: Mapping[str, tuple[str, ...]],
        spawned: Spawned,
    ) -> None:
        self.principal = f"oidc:{name}"
        self.tenants = config.tenants
        self.standing = Standing(config.max_scopes, hashed(f"{config.url} {config.audience}"))
        self._config = config
        self._roles = roles
        self._keys = IssuerKeys(config, spawned)

    def is_named_in(self, claims: Claims) -> bool:
        audience = claims.get("aud")
        audiences = audience if isinstance(audience, list) else [audience]
        return claims.get("iss") == self._config.url and self._config.audience in audiences

    async def holder_of(self, token: str, header: Claims) -> Caller:
        config = self._config
        if header.get("alg") not in config.algorithms:
            raise unauthenticated(f"The token must be signed with {', '.join(config.algorithms)}.")
        claims = jwt.decode(
            token,
            await self._keys.find(header.get("kid"), header["alg"]),
            config.algorithms,
            audience=config.audience,
            issuer=config.url,
            leeway=_CLOCK_SKEW,
            options={"require": ["exp"], "enforce_minimum_key_length": True},
        )
        person = self._person_in(claims)
        return Caller(
            self._tenant_in(claims),
            self.principal,
            self._scopes_in(claims),
            person if config.bind_user else None,
            person,
            expires_at=datetime.fromtimestamp(int(claims["exp"]), UTC) + _CLOCK_SKEW,
        )

    def _tenant_in(self, claims: Claims) -> str:
        claim = self._config.tenant_claim
        tenant = self.tenants[0] if claim is None else _claimed(claims, claim)
        if tenant not in self.tenants:
            raise unauthenticated(f"The claim {claim} names no tenant that its issuer speaks for.")
        return str(tenant)

    def _person_in(self, claims: Claims) -> str:
        claim = self._config.user_claim
        named = _claimed(claims, claim)
        if not (is_label(named) and is_label(person := self._config.user_prefix + named)):
            raise unauthenticated(f"The claim {claim} must be text of 1 to 256 characters.")
        # Many issuers let anyone enter any address, and say only here whether it was checked.
        if claim == "email" and claims.get("email_verified") is not True:
            raise unauthenticated("The token's e-mail address is not verified.")
        return person

    def _scopes_in(self, claims: Claims) -> tuple[str, ...]:
        config = self._config
        roles = _listed(_claimed(claims, config.roles_claim))
        if config.role_map is not None:
            roles = [config.role_map[role] for role in roles if role in config.role_map]
        listed = _claimed(claims, config.scopes_claim)
        named = listed.split() if isinstance(listed, str) else _listed(listed)
        held = granted([*config.roles, *roles], filter(SCOPE.fullmatch, named), self._roles)
        return scopes.intersection(held, config.max_scopes)


def _claimed(claims: Claims, name: str | None) -> object:
    """A claim's name may hold dots, as a URL does, or be a path such as `realm_access.roles`."""
    if name is None:
        return None
    if name in claims:
        return claims[name]
    value: object = claims
    for step in name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _listed(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is str]
