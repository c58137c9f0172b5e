"""A service's schema as rows alone, so that no `pg_dump` of the server's version is needed."""

import gzip
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from graphlib import TopologicalSorter
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import BinaryIO, cast

import asyncpg

from tailrace.config import Settings
from tailrace.errors import ConfigError
from tailrace.postgres import Connection, reachable, rows_in
from tailrace_cli.backup.manifest import Schema, Table, new_file

# `vectors_N` is pgvector's index, which memory builds again from its chunks.
_TABLES = """
SELECT relname, array_agg(attname ORDER BY attnum) FROM pg_class
JOIN pg_attribute ON attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped
WHERE relnamespace = to_regnamespace($1) AND relkind = 'r' AND attgenerated = ''
    AND relname !~ '^vectors_[0-9]+$'
GROUP BY relname ORDER BY relname
"""
_SEQUENCES = """
SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = $1 AND last_value IS NOT NULL
"""
_REFERENCES = """
SELECT conrelid::regclass::text, confrelid::regclass::text FROM pg_constraint
WHERE contype = 'f' AND connamespace = to_regnamespace($1) AND conrelid <> confrelid
"""
_OWNER = "SELECT nspowner::regrole::text FROM pg_namespace WHERE nspname = $1"
_MIGRATIONS = (
    "CREATE TABLE migrations (name text PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
)
# So that the text means the same on any server, and no limit of its own cuts a long copy short.
_SESSION = {
    "application_name": "tailrace backup",
    "timezone": "UTC",
    "datestyle": "ISO",
    "intervalstyle": "postgres",
    "extra_float_digits": "3",
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
}


@asynccontextmanager
async def connected(settings: Settings, schema: str) -> AsyncIterator[Connection]:
    """As the service's own role if there is a URL for that, or else by `postgres_url`."""
    if (url := settings.for_service(schema).postgres_url) is None:
        raise ConfigError("No Postgres is configured. Set TAILRACE_POSTGRES_URL to its owner's.")
    session = _SESSION | {"search_path": schema}
    try:
        with reachable():
            db = await asyncpg.connect(url.get_secret_value(), timeout=10, server_settings=session)
    except asyncpg.PostgresError as error:
        raise ConfigError(f"Postgres refused postgres_url: {error}") from None
    try:
        yield db
    finally:
        db.terminate()


def migrations_of(schema: str) -> dict[str, Traversable]:
    return {
        each.name: each for each in files(f"tailrace_{schema}").joinpath("migrations").iterdir()
    }


async def tables_in(db: Connection, schema: str) -> dict[str, list[str]]:
    """Each one's columns."""
    return {row[0]: row[1] for row in await db.fetch(_TABLES, schema)}


async def save_schema(db: Connection, name: str, folder: Path) -> Schema:
    async with db.transaction(isolation="repeatable_read", readonly=True):
        applied = await db.fetch("SELECT name FROM migrations ORDER BY applied_at, name")
        schema = Schema(name, [row["name"] for row in applied], [], {})
        for table, columns in (await tables_in(db, name)).items():
            with (
                new_file(folder / schema.file_of(table)) as file,
                gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
            ):
                output = cast("BinaryIO", packed)
                copied = await db.copy_from_table(table, columns=columns, output=output)
            schema.tables.append(Table(table, columns, rows_in(copied)))
        # Read last: a sequence is outside the transaction, and must be past every row's number.
        schema.sequences.update(map(tuple, await db.fetch(_SEQUENCES, name)))
    return schema


async def load_schema(db: Connection, schema: Schema, folder: Path) -> None:
    """In the caller's transaction. Newer migrations are left to the service, as in an upgrade."""
    if (owner := await db.fetchval(_OWNER, schema.name)) is None:
        await db.execute(f"CREATE SCHEMA {schema.name}")
    else:  # The service must own its tables, whoever restores them.
        await db.execute(f"SET LOCAL ROLE {owner}")
    await db.execute(_MIGRATIONS)
    scripts = migrations_of(schema.name)
    for name in schema.migrations:
        await db.execute(scripts[name].read_text(encoding="utf-8"))

    tables = {table.name: table for table in schema.tables}
    order = TopologicalSorter[str](dict.fromkeys(tables, ()))
    for table, needs in await db.fetch(_REFERENCES, schema.name):
        order.add(table, needs)
    quoted = [f'"{name}"' for name in tables]
    await db.execute("".join(f"ALTER TABLE {each} DISABLE TRIGGER USER;" for each in quoted))
    await db.execute(f"TRUNCATE {', '.join(quoted)}")  # Migrations put rows into some.
    for name in order.static_order():
        with gzip.open(folder / schema.file_of(name)) as rows:
            await db.copy_to_table(
                name, columns=tables[name].columns, source=cast("BinaryIO", rows)
            )
    await db.execute("".join(f"ALTER TABLE {each} ENABLE TRIGGER USER;" for each in quoted))
    await db.executemany("SELECT setval(quote_ident($1), $2)", schema.sequences.items())
    await db.execute(f"ANALYZE {', '.join(quoted)}")
