"""One-time links, and the sessions that they are exchanged for.

Either is a random secret that stands for a credential. Postgres has the credential only encrypted
under that secret, so any gateway can serve a browser, and a copy of the table signs nobody in.
The credential is presented anew for every request, so a session can never outlive or outrank it.
"""

import hmac
import secrets
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tailrace.postgres import Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_schemas import names

MOST_FOR_A_CREDENTIAL = 200
"""Of each kind. Past it the oldest ends."""

_NONCE = bytes(12)  # Each key encrypts one message.
_ISSUE = f"""
WITH ended AS (
    DELETE FROM console_passes WHERE expires_at <= $5 OR id = ANY (ARRAY(
        SELECT id FROM console_passes WHERE holder = $2
        ORDER BY expires_at DESC OFFSET {MOST_FOR_A_CREDENTIAL - 1}
    ))
)
INSERT INTO console_passes VALUES ($1, $2, $3, $4)
"""
_LOOK = "SELECT sealed, expires_at FROM console_passes WHERE id = $1"
_TAKE = "DELETE FROM console_passes WHERE id = $1 RETURNING sealed, expires_at"


class Kind(NamedTuple):
    name: str
    lasts: timedelta


LINK = Kind("link", timedelta(minutes=15))
SESSION = Kind("session", timedelta(hours=12))


class Pass(msgspec.Struct, frozen=True):
    authorization: str
    tenant: str | None
    """Matters only for the operator, who may act for any."""


def derived(secret: str, purpose: str) -> bytes:
    return hmac.digest(secret.encode(errors="replace"), purpose.encode(), "sha256")


class Passes:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def issue(self, kind: Kind, held: Pass, latest: datetime | None) -> tuple[str, datetime]:
        secret, now = secrets.token_urlsafe(32), SYSTEM_CLOCK.now()
        until = min(now + kind.lasts, latest or now + kind.lasts)
        sealed = AESGCM(derived(secret, "key")).encrypt(_NONCE, msgspec.json.encode(held), None)
        holder = names.digest(kind.name, held.authorization.split()[-1])
        with reachable():
            await self._pool.execute(_ISSUE, _id(kind, secret), holder, sealed, until, now)
        return secret, until

    async def look(self, kind: Kind, secret: str) -> Pass | None:
        return await self._open(_LOOK, kind, secret)

    async def take(self, kind: Kind, secret: str) -> Pass | None:
        """Only one caller ever gets it."""
        return await self._open(_TAKE, kind, secret)

    async def _open(self, query: str, kind: Kind, secret: str) -> Pass | None:
        with reachable():
            row = await self._pool.fetchrow(query, _id(kind, secret))
        if row is None or row["expires_at"] <= SYSTEM_CLOCK.now():
            return None
        plain = AESGCM(derived(secret, "key")).decrypt(_NONCE, row["sealed"], None)
        return msgspec.json.decode(plain, type=Pass)


def _id(kind: Kind, secret: str) -> str:
    return derived(secret, kind.name).hex()
