"""What every service with a Postgres schema needs: a pool, migrations, and one leader."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, NoReturn

import asyncpg

from tailrace.config import Settings
from tailrace.errors import ConfigError, Unavailable
from tailrace.tasks import until_available
from tailrace.telemetry.health import needing

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record]
    Pool = asyncpg.Pool[asyncpg.Record]
else:
    Connection, Pool = asyncpg.Connection, asyncpg.Pool

log = logging.getLogger("tailrace.postgres")

LEASE_SECONDS = 10
"""A leader that sends Postgres nothing for this long (it froze, say) loses its place."""

_COMMAND_SECONDS = 30
_STANDBY_SECONDS = 0.25
_MIGRATION_SECONDS = 3600
_TRY_TO_LEAD = "SELECT pg_try_advisory_lock(hashtext($1))"
_OUTAGES = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.TransactionRollbackError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.LockNotAvailableError,
    asyncpg.InvalidCachedStatementError,  # A newer replica has just changed a table.
)


@contextmanager
def reachable() -> Iterator[None]:
    """Report an outage as Unavailable. A mistake in a query still comes out as it is."""
    try:
        yield
    except _OUTAGES as error:
        raise Unavailable(f"Postgres is not answering: {error or type(error).__name__}") from error


def rows_in(status: str) -> int:
    """How many rows a command touched, from its status, such as `DELETE 3`."""
    return int(status.split()[-1])


def _url(settings: Settings) -> str:
    if settings.postgres_url is None:
        raise ConfigError(
            "No Postgres is configured. Start `tailrace dev` in this folder, "
            "or set TAILRACE_POSTGRES_URL."
        )
    return settings.postgres_url.get_secret_value()


def _session(schema: str) -> dict[str, str]:
    return {
        "search_path": schema,
        "application_name": f"tailrace-{schema}",
        "timezone": "UTC",
        "jit": "off",
        "idle_in_transaction_session_timeout": f"{LEASE_SECONDS}s",
    }


async def _keep_session(_: object) -> None:
    """No service leaves state on a pooled session, so the usual reset would waste a round trip."""


@asynccontextmanager
async def open_schema(settings: Settings, schema: str, package: str) -> AsyncIterator[Pool]:
    """A pool on `schema`, once the SQL files in the package's `migrations` folder are applied."""
    async with asyncpg.create_pool(
        _url(settings),
        min_size=0,
        max_size=8,
        timeout=5,
        command_timeout=_COMMAND_SECONDS,
        server_settings=_session(schema),
        reset=_keep_session,
    ) as pool:
        try:
            await until_available(lambda: _migrate(pool, schema, package))
        except (
            asyncpg.InvalidAuthorizationSpecificationError,
            asyncpg.InvalidCatalogNameError,
            asyncpg.InsufficientPrivilegeError,
            asyncpg.InvalidSchemaNameError,
        ) as e:
            raise ConfigError(f"Postgres refused postgres_url: {e}") from e
        with needing("Postgres", lambda: pool.execute("SELECT")):
            yield pool


async def _migrate(pool: Pool, schema: str, package: str) -> None:
    """Older replicas go on serving meanwhile. One that starts later ignores the newer scripts."""
    scripts = sorted(files(package).joinpath("migrations").iterdir(), key=lambda file: file.name)
    with reachable():
        async with pool.acquire() as db:
            while await _apply_next(db, schema, scripts):
                pass


async def _apply_next(
    db: "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]", schema: str, scripts: list[Traversable]
) -> bool:
    """Each has a transaction of its own, so that its locks are not held through the next."""
    async with db.transaction():
        await db.execute("SELECT pg_advisory_xact_lock(hashtext($1))", f"migrate {schema}")
        # Asked first, since a service's own role may not even say IF NOT EXISTS.
        if not await db.fetchval("SELECT to_regnamespace($1)::oid", schema):
            await db.execute(f"CREATE SCHEMA {schema}")
        await db.execute(
            "CREATE TABLE IF NOT EXISTS migrations"
            " (name text PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
        )
        applied = {row["name"] for row in await db.fetch("SELECT name FROM migrations")}
        script = next((each for each in scripts if each.name not in applied), None)
        if script is None:
            return False
        # Every query of a table waits behind a migration that waits for it. So give way, and retry.
        await db.execute("SET LOCAL lock_timeout = '250ms'")
        await db.execute(script.read_text(encoding="utf-8"), timeout=_MIGRATION_SECONDS)
        await db.execute("INSERT INTO migrations (name) VALUES ($1)", script.name)
        return True


async def lead(
    settings: Settings, schema: str, work: Callable[[Connection], Awaitable[object]]
) -> NoReturn:
    """Run `work` in one replica at a time, and again from the start after any outage.

    The lock lives on the connection that `work` is given, so a deposed leader can commit nothing.
    `work` must use that connection at least every few seconds.
    """
    session = _session(schema) | {"idle_session_timeout": f"{LEASE_SECONDS}s"}
    while True:
        try:
            with reachable():
                db = await asyncpg.connect(
                    _url(settings),
                    timeout=5,
                    command_timeout=_COMMAND_SECONDS,
                    server_settings=session,
                )
                try:
                    # Asked again and again: one long wait would never notice a vanished host.
                    while not await db.fetchval(_TRY_TO_LEAD, f"lead {schema}"):  # noqa: ASYNC110
                        await asyncio.sleep(_STANDBY_SECONDS)
                    await work(db)
                finally:
                    db.terminate()
        except Unavailable as error:
            log.warning("The %s stops leading for now: %s", schema, error)
        await asyncio.sleep(_STANDBY_SECONDS)


async def load_cursors(db: Connection | Pool) -> dict[int, int]:
    """How far this schema has followed each journal partition."""
    rows = await db.fetch("SELECT partition, position FROM cursors")
    return {row["partition"]: row["position"] for row in rows}
