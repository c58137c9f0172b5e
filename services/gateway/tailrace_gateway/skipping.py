"""Losing nothing to clusters whose consumers skip messages.

Before 2.11, a replicated consumer that changes its leader can pass over messages that nobody has
acknowledged (nats-server pull request 6566). A work queue later deletes them. So there:

- a product's consumer has one replica, and so no leader to change;
- an intake stream is no work queue. A task stays until a gateway deletes it, and is looked for;
- wakes are derived from the index, which `lost_wakes` compares with their queue.
"""

from collections.abc import AsyncIterator

from tailrace.bus import Bus
from tailrace.bus.connection import Refused
from tailrace_gateway.stored import Stored, next_stored
from tailrace_schemas import subjects

_FIRST_SOUND_CLUSTER = (2, 11)
_NO_STREAM = 10059


def consumers_can_skip(bus: Bus) -> bool:
    server = bus.nc.connected_server_version
    is_old = (server.major, server.minor) < _FIRST_SOUND_CLUSTER
    return is_old and bus.settings.storage.replicas > 1


async def intake_retention(bus: Bus, tenant: str) -> str:
    """A stream keeps the one that it was made with, whatever its servers become."""
    try:
        info = await bus.api(f"STREAM.INFO.{subjects.intake_stream(tenant)}", timeout=3)
    except Refused as error:
        if error.err_code != _NO_STREAM:
            raise
        return "limits" if consumers_can_skip(bus) else "workqueue"
    return str(info["config"]["retention"])


class PassedTasks:
    """The tasks that are left in a tenant's intake stream, behind its consumer."""

    def __init__(self, bus: Bus, tenant: str) -> None:
        self._bus = bus
        self._stream = subjects.intake_stream(tenant)
        self._subject = subjects.intake(tenant)
        self._delivered = 0

    async def since_last_look(self, most: int) -> AsyncIterator[Stored]:
        """The oldest of those that had been delivered, or skipped, when this was last called."""
        state = await self._bus.stream_state(self._stream)
        if not state["messages"]:
            return
        name = f"{self._stream}.{subjects.INTAKE_CONSUMER}"
        consumer = await self._bus.api(f"CONSUMER.INFO.{name}", timeout=3)
        # Not the ack floor, which a task that waits for a skipped one of its session holds down.
        start, end = state["first_seq"], self._delivered
        self._delivered = consumer["delivered"]["stream_seq"]
        for _ in range(most):
            task = await next_stored(self._bus, self._stream, self._subject, start)
            if task is None or task.seq > end:
                return
            yield task
            start = task.seq + 1
