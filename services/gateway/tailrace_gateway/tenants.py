"""Each tenant's own streams: tasks in, results out, and its products' durable consumers."""

from typing import Any

from tailrace.bus import Bus
from tailrace.bus.connection import Refused
from tailrace.bus.streams import SECOND, declare_consumer, declare_stream
from tailrace.errors import Conflict, NotFound, RequestError
from tailrace.tasks import until_available
from tailrace_gateway import skipping
from tailrace_schemas import names, subjects
from tailrace_schemas.api import Consumer, NewConsumer

MAX_CONSUMERS = 100
TASKS_IN_HAND = 128
"""For each tenant, so that one tenant's flood leaves room for others."""

_TRIM_ABOVE = 0.5
_RESULT_DEDUP_SECONDS = 600
_NO_CONSUMER = 10014


async def declare_tenant(bus: Bus, tenant: str) -> None:
    storage = bus.settings.storage
    retention = int(storage.retention_days * 86_400 * SECOND)
    await declare_stream(
        bus,
        subjects.intake_stream(tenant),
        [subjects.intake(tenant)],
        retention=await until_available(lambda: skipping.intake_retention(bus, tenant)),
        max_bytes=storage.intake_bytes,
    )
    await until_available(lambda: declare_intake_consumer(bus, tenant))
    await declare_stream(
        bus,
        subjects.results_stream(tenant),
        [subjects.outbox(tenant, ">")],
        max_bytes=storage.results_bytes,
        max_age=max(retention, _RESULT_DEDUP_SECONDS * SECOND),
        duplicate_window=_RESULT_DEDUP_SECONDS * SECOND,
        # Subscribers get what the stream stored, so a repeated publish reaches them only once.
        republish={"src": subjects.outbox(tenant, ">"), "dest": subjects.live(tenant, ">")},
    )


async def declare_intake_consumer(bus: Bus, tenant: str) -> None:
    """A lone server keeps it in memory, and so forgets it when it stops.

    Nothing is lost with it, since the stream holds just the tasks that are left. On disk it would
    cost a quiet tenant four syncs a task. A cluster's is replicated, by a log that needs the disk.
    """
    await declare_consumer(
        bus,
        subjects.intake_stream(tenant),
        subjects.INTAKE_CONSUMER,
        ack_wait=5 * SECOND,
        max_ack_pending=TASKS_IN_HAND,
        mem_storage=not bus.nc.is_clustered,
    )


class Consumers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def add(self, tenant: str, name: str, wanted: NewConsumer) -> Consumer:
        for given in [name] if wanted.agent in (None, names.NO_AGENT) else [name, wanted.agent]:
            if not names.CONSUMER.fullmatch(given or ""):
                raise RequestError(f"{given!r:.80} is not 1 to 64 letters, digits, - or _.")
        if wanted.topic != "results" and wanted.agent:
            raise RequestError("Only a consumer of results can be limited to an agent.")
        subject = subjects.outbox(tenant, wanted.topic)
        if wanted.topic == "results":
            subject = subjects.outbox_result(tenant, wanted.agent or "*")
        existing = {info["name"]: info for info in await self._infos(tenant)}
        replicas = self._bus.settings.storage.replicas
        if skipping.consumers_can_skip(self._bus):
            replicas = 1
        if name in existing:
            config = existing[name]["config"]
            if config["filter_subject"] != subject:
                raise Conflict(f"The consumer {name} exists with another topic or agent.")
            if config["num_replicas"] >= replicas:  # Otherwise its cluster has been upgraded.
                return _described(existing[name])
        elif len(existing) >= MAX_CONSUMERS:
            raise Conflict(f"A tenant has at most {MAX_CONSUMERS} consumers; remove one first.")
        stream = subjects.results_stream(tenant)
        config = {"filter_subject": subject, "num_replicas": replicas}
        return _described(await declare_consumer(self._bus, stream, name, **config))

    async def all(self, tenant: str) -> list[Consumer]:
        return [_described(info) for info in await self._infos(tenant)]

    async def remove(self, tenant: str, name: str) -> None:
        try:
            if names.CONSUMER.fullmatch(name):
                await self._bus.api(f"CONSUMER.DELETE.{subjects.results_stream(tenant)}.{name}")
                return
        except Refused as error:
            if error.err_code != _NO_CONSUMER:
                raise
        raise NotFound(f"There is no consumer named {name[:80]!r}.")

    async def trim(self, tenant: str) -> int:
        """Once room is short, remove what every consumer has acknowledged. Return the size left."""
        stream = subjects.results_stream(tenant)
        state = await self._bus.stream_state(stream)
        if state["bytes"] <= self._bus.settings.storage.results_bytes * _TRIM_ABOVE:
            return int(state["bytes"])
        floors = [
            info["ack_floor"]["stream_seq"]
            for info in await self._infos(tenant)
            if info["num_pending"] or info["num_ack_pending"]
        ]
        if through := min([state["last_seq"], *floors]):
            await self._bus.api(f"STREAM.PURGE.{stream}", {"seq": through + 1})
        return int((await self._bus.stream_state(stream))["bytes"])

    async def _infos(self, tenant: str) -> list[dict[str, Any]]:
        listing = await self._bus.api(f"CONSUMER.LIST.{subjects.results_stream(tenant)}")
        if listing.get("missing"):
            raise Refused(0, "some consumers did not answer")
        return listing["consumers"] or []


def _described(info: dict[str, Any]) -> Consumer:
    return Consumer(
        info["stream_name"], info["name"], info["num_pending"] + info["num_ack_pending"]
    )
