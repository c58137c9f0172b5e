"""Every version of every policy that was set while running."""

from collections.abc import Mapping

import asyncpg
import msgspec

from tailrace.postgres import Pool, reachable
from tailrace_schemas.policy import HistoryQuery, Policy, PolicyKey, PolicyVersion


class PolicyStore:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def history(self, query: HistoryQuery) -> list[PolicyVersion]:
        with reachable():
            rows = await self._pool.fetch(
                "SELECT * FROM policy_versions WHERE tenant = $1 AND owner = $2"
                " AND ($3::bigint IS NULL OR version < $3) ORDER BY version DESC LIMIT $4",
                *_columns(query.key),
                query.before,
                query.limit,
            )
        return [_version(row) for row in rows]

    async def newer_than(self, known: Mapping[PolicyKey, int]) -> list[PolicyVersion]:
        """The versions in force that differ from those known."""
        with reachable():
            rows = await self._pool.fetch(
                "SELECT * FROM (SELECT tenant, owner, version FROM policies EXCEPT"
                " SELECT * FROM unnest($1::text[], $2::text[], $3::int[])) AS changed"
                " JOIN policy_versions USING (tenant, owner, version)",
                [key.tenant or "" for key in known],
                [key.owner for key in known],
                list(known.values()),
            )
        return [_version(row) for row in rows]

    async def add(self, key: PolicyKey, policy: Policy, author: str) -> PolicyVersion:
        """The policy that is already in force makes no new version, so a retry is harmless."""
        document, columns = msgspec.json.encode(policy).decode(), _columns(key)
        with reachable():
            async with self._pool.acquire() as db, db.transaction():
                await db.execute(
                    "SELECT pg_advisory_xact_lock(hashtext($1), hashtext($2))", *columns
                )
                row = await db.fetchrow(
                    "SELECT * FROM policies JOIN policy_versions USING (tenant, owner, version)"
                    " WHERE tenant = $1 AND owner = $2",
                    *columns,
                )
                if row is None or row["document"] != document:
                    row = await db.fetchrow(
                        "WITH head AS (INSERT INTO policies VALUES ($1, $2, $3)"
                        " ON CONFLICT (tenant, owner) DO UPDATE SET version = $3)"
                        " INSERT INTO policy_versions VALUES ($1, $2, $3, $4, $5) RETURNING *",
                        *columns,
                        row["version"] + 1 if row else 1,
                        document,
                        author,
                    )
        assert row is not None
        return _version(row)


def _columns(key: PolicyKey) -> tuple[str, str]:
    return key.tenant or "", key.owner


def _version(row: asyncpg.Record) -> PolicyVersion:
    return PolicyVersion(
        row["tenant"] or None,
        row["owner"],
        row["version"],
        msgspec.json.decode(row["document"]),
        row["author"],
        row["created_at"],
    )
