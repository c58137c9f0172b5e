"""Short-lived tokens for one user. They are signed and not stored, so minting writes nothing."""

import hmac
import secrets
from datetime import UTC, datetime, timedelta
from typing import Any

import jwt

from tailrace.bus import Bus
from tailrace.bus.control import Mirrored
from tailrace.errors import RequestError
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import until_available
from tailrace_gateway.identity import Caller, Standing
from tailrace_schemas import names, scopes
from tailrace_schemas.identity import NewToken, Token

ISSUER = "tailrace"

_ALGORITHM = "HS256"
_USUAL_SECONDS = 900


def maker_in(claims: dict[str, Any]) -> tuple[str, str]:
    """The tenant and the principal that a token claims to come from."""
    return str(claims.get("tenant")), str(claims.get("principal"))


class Mint:
    def __init__(self, bus: Bus) -> None:
        self._config = bus.settings.identity
        self._secret = Mirrored(bus, "token_secret", bytes)

    async def load(self) -> None:
        """The first gateway makes the deployment's secret."""
        made = [secrets.token_bytes(32)]
        await until_available(lambda: self._secret.change(lambda existing: existing or made))

    def token(self, maker: Caller, standing: Standing, wanted: NewToken) -> Token:
        roles = self._config.all_roles
        if wanted.roles or wanted.scopes:
            held = maker.handing_on(wanted.roles, wanted.scopes, roles)
        else:
            held = maker.shared(roles["user"])
        for agent in wanted.agents or ():
            if not names.AGENT.fullmatch(agent):
                raise RequestError(f"No agent can be named {agent[:80]!r}.")
        expires_at = self._expiry(maker, wanted.expires_in)
        claims = {
            "iss": ISSUER,
            "tenant": maker.tenant,
            "principal": maker.principal,
            "sub": wanted.user,
            "scopes": held,
            "agents": wanted.agents,
            "exp": expires_at,
        }
        token = jwt.encode(claims, self._key(standing), _ALGORITHM)
        return Token(token, wanted.user, held, wanted.agents, expires_at)

    def holder_of(self, token: str, standing: Standing) -> Caller:
        """`standing` is that of the token's maker, which may have lost scopes since."""
        claims = jwt.decode(token, self._key(standing), [_ALGORITHM], options={"require": ["exp"]})
        return Caller(
            *maker_in(claims),
            scopes.intersection(claims["scopes"], standing.scopes),
            claims["sub"],
            agents=None if claims["agents"] is None else tuple(claims["agents"]),
            expires_at=datetime.fromtimestamp(claims["exp"], UTC),
        )

    def _expiry(self, maker: Caller, seconds: float | None) -> datetime:
        longest = self._config.longest_token
        if seconds is not None and seconds > longest:
            raise RequestError(f"A token lasts {longest:g} s at most (identity.longest_token).")
        asked = SYSTEM_CLOCK.now() + timedelta(seconds=seconds or min(_USUAL_SECONDS, longest))
        return min(asked, maker.expires_at or asked).replace(microsecond=0)

    def _key(self, standing: Standing) -> bytes:
        # The secret is in NATS and a key's digest in Postgres: a copy of one store forges nothing.
        return hmac.digest(self._secret.items[0], standing.digest, "sha256")
