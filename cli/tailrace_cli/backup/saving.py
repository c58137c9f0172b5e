"""Taking a backup of a running deployment. No two stores can be copied at one instant.

So whatever follows the journal is copied before it, and catches up after a restore. So is whatever
feeds it: a task that has left its intake stream by then is in the journal. Whatever the journal
relies on is copied after it: a payload is stored before its record, and a memory or a business key
is written before the record that says so.
"""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version
from pathlib import Path

import asyncpg
from msgspec import structs

from tailrace.bus.connection import Bus
from tailrace.config import Settings
from tailrace.errors import ConfigError, Conflict, RequestError, Unavailable
from tailrace.postgres import Connection, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_cli.backup.manifest import FORMAT, Manifest, digest_of, write_manifest
from tailrace_cli.backup.streams import consumers_of, save_stream, stream_configs
from tailrace_cli.backup.tables import connected, save_schema, tables_in
from tailrace_cli.services import WITH_SCHEMAS
from tailrace_gateway.restoring import restored_at
from tailrace_schemas import subjects

_CONNECT_SECONDS = 10
_JOURNAL = subjects.journal_stream(0).removesuffix("0")
_BEFORE_JOURNAL = subjects.intake_stream(""), subjects.results_stream(""), subjects.work_stream("")


@asynccontextmanager
async def stores(settings: Settings) -> AsyncIterator[tuple[Bus, dict[str, Connection]]]:
    """NATS, and a connection for each schema. Unlike a service's, they create nothing."""
    async with AsyncExitStack() as stack:
        bus = Bus(settings.for_service("gateway"), "backup")
        stack.push_async_callback(bus.close)
        try:
            await asyncio.wait_for(bus.open(), _CONNECT_SECONDS)
        except TimeoutError:
            raise Unavailable(
                f"No NATS server accepted nats_url in {_CONNECT_SECONDS} s."
            ) from None
        enter = stack.enter_async_context
        yield bus, {name: await enter(connected(settings, name)) for name in WITH_SCHEMAS}


async def back_up(settings: Settings, folder: Path) -> Manifest:
    """Into a new folder, which is removed again if this fails."""
    try:
        folder.mkdir(mode=0o700, parents=True)  # noqa: ASYNC240
    except FileExistsError:
        raise Conflict(f"{folder} exists. Name a new folder for each backup.") from None
    except OSError as error:
        raise RequestError(f"Cannot make {folder}: {error.strerror}.") from None
    try:
        async with stores(settings) as (bus, schemas):
            with reachable():
                try:
                    return await _copy(bus, schemas, folder)
                except asyncpg.InsufficientPrivilegeError as error:
                    raise ConfigError(f"Postgres refused: {error}. Use its owner's URL.") from None
                except OSError as error:  # Such as a full disk.
                    raise Unavailable(f"The backup to {folder} failed: {error}") from None
    except BaseException:
        shutil.rmtree(folder)
        raise


async def _copy(bus: Bus, schemas: dict[str, Connection], folder: Path) -> Manifest:
    began_at, server = SYSTEM_CLOCK.now(), bus.nc.connected_server_version
    streams = await stream_configs(bus)
    partitions = sum(name.startswith(_JOURNAL) for name in streams)
    tables = {name: await tables_in(db, name) for name, db in schemas.items()}
    if not (partitions and tables["gateway"]):
        raise Conflict("There is nothing to back up: no gateway has run on this NATS and Postgres.")
    await restored_at(bus)  # Half a restore is no state to keep.
    nats_version = server.major, server.minor
    made = Manifest(
        FORMAT, version("tailrace"), began_at, began_at, nats_version, partitions, [], [], {}
    )

    async def save_schemas(*, followers: bool) -> None:
        for name, db in schemas.items():
            if tables[name] and ("cursors" in tables[name]) == followers:
                made.schemas.append(await save_schema(db, name, folder))

    async def save_streams(is_due: Callable[[str], bool]) -> None:
        for name, config in sorted((await stream_configs(bus)).items()):
            # What is kept in memory is in transit, and may still hold its secrets.
            if is_due(name) and config["storage"] == "file":
                made.streams.append(await save_stream(bus, name, consumers.get(name, {}), folder))

    # First of all, since what a consumer has acknowledged may have been put into Postgres.
    consumers = {name: await consumers_of(bus, name, each) for name, each in streams.items()}
    await save_schemas(followers=True)
    await save_streams(lambda name: name.startswith(_BEFORE_JOURNAL))
    await save_streams(lambda name: name.startswith(_JOURNAL))
    await save_streams(lambda name: not name.startswith((*_BEFORE_JOURNAL, _JOURNAL)))
    await save_schemas(followers=False)

    digests = {name: digest_of(folder / name) for name in made.files}
    made = structs.replace(made, finished_at=SYSTEM_CLOCK.now(), digests=digests)
    write_manifest(folder, made)
    return made
