"""Making, listing and revoking API keys. Postgres holds only their hashes."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import Annotated

import asyncpg
from msgspec import Meta, Struct, structs

from tailrace.config import IdentityConfig
from tailrace.errors import AccessDenied, Conflict, NotFound, RequestError
from tailrace.postgres import Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.identity import Caller, hashed
from tailrace_gateway.keyring import KEY_PREFIX, Keyring, scopes_of
from tailrace_schemas.erasure import ERASED
from tailrace_schemas.identity import KEY_ID, CreatedKey, Key, KeyList, NewKey
from tailrace_schemas.task import Label

MAX_KEYS = 10_000
"""For each tenant, revoked ones aside. Every gateway keeps them all in memory."""

# By the clock too, so that a database that lost its latest commits reuses no number.
_NEXT_REVISION = """(
    SELECT greatest(max(revision) + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint)
    FROM keys
)"""


class KeyPage(Struct, forbid_unknown_fields=True):
    revoked: Annotated[bool, Meta(description="Include revoked keys.")] = False
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Annotated[Label | None, Meta(description="`next` of the page before.")] = None


class Keys:
    def __init__(self, pool: Pool, keyring: Keyring, config: IdentityConfig) -> None:
        self._pool = pool
        self._keyring = keyring
        self._config = config

    async def create(self, maker: Caller, wanted: NewKey) -> CreatedKey:
        if not (wanted.roles or wanted.scopes):
            roles = ", ".join(self._config.all_roles)
            raise RequestError(f"Give the key a role or a scope. The roles are {roles}.")
        maker.handing_on(wanted.roles, wanted.scopes, self._config.all_roles)
        expires_at = _expiry(maker, wanted.expires_in)
        token = KEY_PREFIX + secrets.token_hex(32)
        async with self._changing() as db:
            live = "SELECT count(*) FROM keys WHERE tenant = $1 AND revoked_at IS NULL"
            if await db.fetchval(live, maker.tenant) >= MAX_KEYS:
                raise Conflict(f"A tenant has at most {MAX_KEYS:,} keys; revoke some first.")
            [row] = await db.fetch(
                "INSERT INTO keys (id, tenant, digest, name, roles, scopes, ceiling, user_id,"
                " created_by, expires_at, revision)"
                f" VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, {_NEXT_REVISION}) RETURNING *",
                f"key_{secrets.token_hex(8)}",
                maker.tenant,
                hashed(token),
                wanted.name,
                wanted.roles,
                wanted.scopes,
                maker.scopes,
                wanted.user,
                maker.name,
                expires_at,
            )
        await self._keyring.announce()
        return CreatedKey(**structs.asdict(self._described(row)), token=token)

    async def page(self, tenant: str, wanted: KeyPage) -> KeyList:
        with reachable():
            rows = await self._pool.fetch(
                "SELECT * FROM keys WHERE tenant = $1 AND ($2 OR revoked_at IS NULL)"
                " AND ($3::text IS NULL OR (created_at, id) <"
                "  (SELECT created_at, id FROM keys WHERE tenant = $1 AND id = $3))"
                " ORDER BY created_at DESC, id DESC LIMIT $4",
                tenant,
                wanted.revoked,
                wanted.after,
                wanted.limit + 1,
            )
        keys = [self._described(row) for row in rows[: wanted.limit]]
        return KeyList(keys, keys[-1].id if len(rows) > wanted.limit else None)

    async def revoke(self, tenant: str, key: str) -> Key:
        row = None
        if KEY_ID.fullmatch(key):
            async with self._changing() as db:
                row = await db.fetchrow(
                    "UPDATE keys SET revoked_at = coalesce(revoked_at, now()),"
                    f" revision = {_NEXT_REVISION} WHERE tenant = $1 AND id = $2 RETURNING *",
                    tenant,
                    key,
                )
        if row is None:
            raise NotFound("There is no key with this id. An id is key_ and 16 hex digits.")
        await self._keyring.announce(revoked=key)
        return self._described(row)

    async def erase(self, tenant: str, user: str | None) -> int:
        """Revoke the keys of the user, or of every user, and keep nobody's name in them."""
        theirs = "FROM keys WHERE tenant = $1 AND user_id = coalesce($2, user_id)"
        with reachable():
            keys = [key for (key,) in await self._pool.fetch(f"SELECT id {theirs}", tenant, user)]
            for key in keys:
                await self.revoke(tenant, key)
            await self._pool.execute(
                "UPDATE keys SET user_id = NULL, name = $2 WHERE id = ANY ($1)", keys, ERASED
            )
            # As `Caller.name` writes it: the person, and then the credential in brackets.
            await self._pool.execute(
                "UPDATE keys SET created_by = $3 WHERE tenant = $1"
                " AND substring(created_by FROM '^(.*) [(][^()]*[)]$') = coalesce($2,"
                "  substring(created_by FROM '^(.*) [(][^()]*[)]$'))",
                tenant,
                user,
                ERASED,
            )
        return len(keys)

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator["asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"]:
        """One change at a time, so that revisions commit in order and a reader skips none."""
        with reachable():
            async with self._pool.acquire() as db, db.transaction():
                await db.execute("LOCK TABLE keys IN SHARE ROW EXCLUSIVE MODE")
                yield db

    def _described(self, row: asyncpg.Record) -> Key:
        return Key(
            row["id"],
            row["name"],
            tuple(row["roles"]),
            scopes_of(row, self._config),
            row["user_id"],
            row["created_at"],
            row["created_by"],
            row["expires_at"],
            row["revoked_at"],
        )


def _expiry(maker: Caller, seconds: float | None) -> datetime | None:
    # A key's expiry limits its holder. An issuer's token ends only one sign-in.
    latest = maker.expires_at if KEY_ID.fullmatch(maker.principal) else None
    if seconds is None:
        return latest
    asked = SYSTEM_CLOCK.now() + timedelta(seconds=seconds)
    if latest is not None and asked > latest:
        raise AccessDenied(f"A key cannot outlast its maker, which ends at {latest:%F %T} UTC.")
    return asked
