"""Putting a backup into an empty NATS and Postgres: all of it, or none."""

from contextlib import AsyncExitStack, suppress
from datetime import datetime
from pathlib import Path

import asyncpg
from msgspec import Struct

from tailrace.bus import connect
from tailrace.bus.connection import Bus
from tailrace.config import Settings
from tailrace.errors import ConfigError, Conflict, RequestError, Unavailable
from tailrace.postgres import Connection, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_cli.backup.manifest import Manifest
from tailrace_cli.backup.saving import stores
from tailrace_cli.backup.streams import load_stream, stream_configs
from tailrace_cli.backup.tables import load_schema, migrations_of, tables_in
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_gateway.restoring import begin_restore, finish_restore, reopen
from tailrace_memory.restoring import leave_old_indexes
from tailrace_schemas import subjects

_CONTROL = f"KV_{subjects.CONTROL_BUCKET}"
_SERVICES_CONNECTED = """
SELECT DISTINCT application_name FROM pg_stat_activity
WHERE datname = current_database() AND application_name = ANY ($1)
"""


class Restored(Struct, frozen=True):
    lost_since: datetime
    """What happened from then on may be missing."""
    unfinished_runs: int
    held_deliveries: int
    unreadable_runs: list[str]


def require_fit(manifest: Manifest, settings: Settings) -> None:
    """All that can be judged with no server."""
    for schema in manifest.schemas:
        known = migrations_of(schema.name) if schema.name in WITH_SCHEMAS else {}
        if unknown := [name for name in schema.migrations if name not in known]:
            raise RequestError(
                f"The backup is of a newer release: it has {schema.name}'s migration {unknown[0]}. "
                f"Restore it with Tailrace {manifest.release} or later."
            )
    storage = settings.storage
    if storage.partitions != manifest.partitions:
        raise ConfigError(
            f"storage.partitions is {storage.partitions}, but the backup's journal has "
            f"{manifest.partitions}. Set it to that."
        )
    if storage.replicas < (had := max(each.config["num_replicas"] for each in manifest.streams)):
        raise ConfigError(
            f"storage.replicas is {storage.replicas}, but the backup's streams have {had}. "
            "Set it to that, and restore into a cluster."
        )


async def put_back(
    settings: Settings, manifest: Manifest, folder: Path, *, is_copy: bool = False
) -> Restored:
    """`manifest` is what `verified` gave for the folder. A copy's original goes on running."""
    require_fit(manifest, settings)
    async with stores(settings) as (bus, schemas):
        try:
            with reachable():
                await _require_ready(bus, schemas, manifest)
                return await _fill(bus, schemas, manifest, folder, is_copy)
        except asyncpg.PostgresError as error:
            raise ConfigError(f"Postgres refused the restore: {error}") from None


async def _require_ready(bus: Bus, schemas: dict[str, Connection], manifest: Manifest) -> None:
    server = bus.nc.connected_server_version
    if (server.major, server.minor) < manifest.nats_version:
        made_by = ".".join(map(str, manifest.nats_version))
        raise ConfigError(
            f"The backup is from nats-server {made_by}, and this is {server.major}.{server.minor}, "
            f"which may misread it. Restore into {made_by} or later."
        )
    refusal = "A restore needs empty stores and stopped services, but"
    if streams := await stream_configs(bus):
        raise Conflict(f"{refusal} NATS has {len(streams)} streams, such as {min(streams)}.")
    for name, db in schemas.items():
        if tables := await tables_in(db, name):
            raise Conflict(f"{refusal} Postgres has the table {name}.{min(tables)}.")
        if await db.fetch(_SERVICES_CONNECTED, [f"tailrace-{name}"]):
            raise Conflict(f"{refusal} the {name} service is connected to Postgres.")


async def _fill(
    bus: Bus, schemas: dict[str, Connection], manifest: Manifest, folder: Path, is_copy: bool
) -> Restored:
    # No run in the backup may seem newer than its restore, whichever clock is wrong.
    now = max(SYSTEM_CLOCK.now(), manifest.finished_at)
    reason = (
        f"Restored to {manifest.began_at:%F %T} UTC. What happened since must be entered again."
    )
    async with AsyncExitStack() as on_failure:
        on_failure.push_async_callback(_remove_streams, bus)
        for schema in manifest.schemas:  # Rolled back when the connection ends.
            await schemas[schema.name].execute("BEGIN")
            await load_schema(schemas[schema.name], schema, folder)
            if schema.name == "memory":
                await leave_old_indexes(schemas[schema.name], is_copy=is_copy)
        for stream in sorted(manifest.streams, key=lambda each: each.name != _CONTROL):
            await load_stream(bus, stream, folder)
            if stream.name == _CONTROL:
                await begin_restore(bus, now, reason)
        async with connect(bus.settings, "restore") as owner:
            found = await reopen(owner, schemas["gateway"], [s.name for s in manifest.streams])
        # From here on a failure leaves the unfinished mark, which keeps every gateway out.
        on_failure.pop_all()
    for schema in manifest.schemas:
        await schemas[schema.name].execute("COMMIT")
    await finish_restore(bus, now)
    return Restored(manifest.began_at, found.runs, found.deliveries, found.unreadable)


async def _remove_streams(bus: Bus) -> None:
    """There were none before. The control bucket goes last, as it says that the rest is partial."""
    with suppress(Unavailable):
        for name in sorted(await stream_configs(bus), key=lambda name: name == _CONTROL):
            await bus.api(f"STREAM.DELETE.{name}")
