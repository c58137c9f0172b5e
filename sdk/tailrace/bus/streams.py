"""The streams that all services share, and connecting to them. The gateway declares them."""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

from tailrace.bus.connection import Bus, Refused
from tailrace.bus.keyvalue import JetStreamKeyValue
from tailrace.bus.pool import PoolBus
from tailrace.bus.seals import Sealer
from tailrace.config import Settings
from tailrace.errors import ConfigError, Unavailable
from tailrace.tasks import until_available
from tailrace_schemas import subjects

log = logging.getLogger("tailrace.bus")

SECOND = 10**9
"""JetStream counts time in nanoseconds."""

_CONNECT_SECONDS = 30
_FIRST_FENCING_CLUSTER = (2, 10, 23)
_SEAL_KEY = "key"
_NO_STREAM = 10059
_NO_CONSUMER = 10014
_HOPELESS = {
    10028: "raise the server's max_memory_store",
    10047: "raise the server's max_file_store, or lower the sizes under [storage]",
    10074: "set storage.replicas to 1, or connect to a cluster",
    10039: "enable JetStream for the account",
}


@asynccontextmanager
async def connect(settings: Settings, name: str) -> AsyncIterator[Bus]:
    """As the owner of the streams, which the gateway is."""
    async with _opened(Bus(settings, name)) as bus:
        await _declare_shared(bus)
        await _load_sealer(bus)
        yield bus


@asynccontextmanager
async def connect_service(settings: Settings, service: str) -> AsyncIterator[Bus]:
    """As that service. Any but the gateway waits here until a gateway has once started."""
    if service == "gateway":
        async with connect(settings, service) as bus:
            yield bus
        return
    async with _opened(Bus(settings, service)) as bus:
        await _load_sealer(bus)
        await until_available(lambda: _require_same_layout(bus))
        yield bus


def connect_pool(settings: Settings, pool: str) -> AbstractAsyncContextManager[PoolBus]:
    return _opened(PoolBus(settings, pool))


@asynccontextmanager
async def _opened[Kind: Bus](bus: Kind) -> AsyncIterator[Kind]:
    try:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await bus.open()
        except TimeoutError:
            raise Unavailable(
                f"No NATS server accepted nats_url within {_CONNECT_SECONDS} s. "
                "Check that it is running, and the address and password."
            ) from None
        require_fencing(bus.settings.storage.replicas, bus.nc.connected_server_version)
        yield bus
    finally:
        await bus.close()


def require_fencing(replicas: int, server: Any) -> None:
    version = (server.major, server.minor, server.patch)
    if replicas > 1 and version < _FIRST_FENCING_CLUSTER:
        raise ConfigError(
            f"nats-server {'.'.join(map(str, version))} is too old for replicated streams: "
            "it can let two runners write one run. Upgrade the cluster to 2.10.23 or later."
        )


async def _declare_shared(bus: Bus) -> None:
    storage = bus.settings.storage
    await until_available(lambda: _require_same_layout(bus))
    await asyncio.gather(
        *(
            declare_stream(
                bus,
                subjects.journal_stream(partition),
                [subjects.journal(partition, "*", "*")],
                description=f"Partition {partition} of {storage.partitions}",
                max_bytes=storage.journal_bytes // storage.partitions,
            )
            for partition in range(storage.partitions)
        ),
        _declare_bucket(bus, subjects.CONTROL_BUCKET),
        # A value that NATS drops by itself is not overwritten, so an erasure must find it there.
        _declare_bucket(bus, subjects.KEYS_BUCKET, history=2),
        _declare_objects(bus, subjects.PAYLOADS_BUCKET, max_bytes=storage.payload_bytes),
        # Text on its way to the guardrail still holds its secrets, so it never touches a disk.
        _declare_objects(
            bus, subjects.TRANSIT_BUCKET, storage="memory", max_bytes=256 << 20, max_age=60 * SECOND
        ),
    )
    # Last, so that whoever finds the key knows that the streams are there.
    await _declare_bucket(bus, subjects.SEAL_BUCKET)
    bucket = JetStreamKeyValue(bus, subjects.SEAL_BUCKET)
    await until_available(lambda: bucket.swap(_SEAL_KEY, secrets.token_bytes(32), 0))


async def _load_sealer(bus: Bus) -> None:
    async def read_key() -> bytes:
        with suppress(Refused):
            if found := await JetStreamKeyValue(bus, subjects.SEAL_BUCKET).get(_SEAL_KEY):
                return found.value
        raise Unavailable("There are no streams yet. A gateway declares them when it starts.")

    bus.sealer = Sealer(await until_available(read_key))


async def _require_same_layout(bus: Bus) -> None:
    try:
        info = await bus.api(f"STREAM.INFO.{subjects.journal_stream(0)}", timeout=3)
    except Refused as error:
        if error.err_code == _NO_STREAM or error.err_code in _HOPELESS:
            return
        raise
    storage, existing = bus.settings.storage, info["config"]
    partitions = int(re.findall(r"\d+", existing["description"])[-1])
    if partitions != storage.partitions:
        raise ConfigError(wrong_partitions(storage.partitions, partitions))
    # One process that was started without the setting must not take every stream down to one copy.
    if (replicas := existing["num_replicas"]) > storage.replicas:
        raise ConfigError(
            f"storage.replicas is {storage.replicas}, but this deployment's journal has "
            f"{replicas}, and Tailrace never drops a replica. Set it to {replicas}."
        )


def wrong_partitions(configured: int, existing: int) -> str:
    return (
        f"storage.partitions is {configured}, but this deployment's journal has "
        f"{existing}. A run's id decides its partition, so set it to {existing}."
    )


async def _declare_bucket(bus: Bus, bucket: str, history: int = 1) -> None:
    await declare_stream(bus, f"KV_{bucket}", [f"$KV.{bucket}.>"], max_msgs_per_subject=history)


async def _declare_objects(bus: Bus, bucket: str, **config: object) -> None:
    captured = [subjects.chunk(bucket, "*", "*")]
    await declare_stream(bus, f"OBJ_{bucket}", captured, max_msgs_per_subject=1, **config)


async def declare_stream(bus: Bus, name: str, captured: list[str], **config: object) -> None:
    """Create the stream, or bring it to this configuration. When full it refuses new messages.

    Settings and subjects that only a newer release knows stay, since its replicas may be running.
    """
    wanted = {
        "name": name,
        "subjects": captured,
        "discard": "new",
        "num_replicas": bus.settings.storage.replicas,
        **config,
    }

    async def attempt() -> None:
        try:
            info = await bus.api(f"STREAM.INFO.{name}", timeout=3)
        except Refused:
            existing = None
        else:
            existing, limit = info["config"], wanted.get("max_bytes")
            had = existing["subjects"]
            wanted["subjects"] = had + [each for each in captured if each not in had]
            # The server would drop the oldest messages to fit, and writers go on meanwhile.
            is_tight = isinstance(limit, int) and info["state"]["bytes"] > limit // 2
            if is_tight and limit < existing["max_bytes"]:
                log.warning("%s keeps its limit until it holds under half of the new one.", name)
                del wanted["max_bytes"]
        try:
            if existing is None:
                await bus.api(f"STREAM.CREATE.{name}", wanted)
            elif existing | wanted != existing:
                await bus.api(f"STREAM.UPDATE.{name}", existing | wanted)
        except Refused as error:
            if error.err_code in _HOPELESS:
                fix = _HOPELESS[error.err_code]
                raise ConfigError(
                    f"Cannot set up stream {name}: {error}. To fix it, {fix}."
                ) from None
            raise

    await until_available(attempt)


async def declare_consumer(bus: Bus, stream: str, name: str, **config: object) -> dict[str, Any]:
    """Create or update a durable consumer whose messages are acknowledged one by one.

    As with a stream, the settings that are not named here stay.
    """
    wanted = {"durable_name": name, "ack_policy": "explicit", "deliver_policy": "all", **config}
    try:
        info = await bus.api(f"CONSUMER.INFO.{stream}.{name}", timeout=3)
        existing = info["config"]
        # Where it began cannot change, and one that was restored began where it had come to.
        wanted = existing | wanted | {"deliver_policy": existing["deliver_policy"]}
        if not existing.get("mem_storage"):  # Nor can where it is kept.
            wanted.pop("mem_storage", None)
        if wanted == existing:  # An update is synced to disk, and each tenant has a consumer.
            return info
    except Refused as error:
        if error.err_code != _NO_CONSUMER:
            raise
    return await bus.api(
        f"CONSUMER.DURABLE.CREATE.{stream}.{name}", {"stream_name": stream, "config": wanted}
    )
