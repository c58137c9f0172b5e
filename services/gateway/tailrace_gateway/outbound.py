"""What the journal's events become on the bus: wakes, progress and results."""

import msgspec
from msgspec import Raw, structs

from tailrace.bus import Bus
from tailrace.bus.connection import INLINE_BYTES
from tailrace.bus.work import Wake
from tailrace.errors import Unavailable
from tailrace_gateway.reasoning import published_raw
from tailrace_schemas import names, subjects
from tailrace_schemas.events import CONTENT_TYPE, RESULT_TYPES, Event

_STRUCTURED = {"Content-Type": CONTENT_TYPE}
_encode = msgspec.json.Encoder().encode


class Outbound:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def wake(self, pool: str, wake: Wake) -> bool:
        """False if it may not have been stored. A second wake for the same event is harmless."""
        try:
            await self._bus.store(subjects.work(pool), _encode(wake))
        except Unavailable:
            return False
        return True

    async def progress(self, event: Event[Raw], encoded: Raw) -> None:
        subject = subjects.progress(event.tenant, event.run)
        body = _within_limit(event, published_raw(event, encoded))
        await self._bus.publish(subject, body, _STRUCTURED)

    async def halted(self, event: Event[Raw]) -> None:
        await self._bus.publish(subjects.halted(event.tenant, event.run))

    async def result(self, event: Event[Raw], encoded: Raw) -> bool:
        agent = event.agent if names.AGENT.fullmatch(event.agent) else names.NO_AGENT
        return await self._keep(subjects.outbox_result(event.tenant, agent), event, encoded)

    async def approval(self, event: Event[Raw], encoded: Raw) -> bool:
        return await self._keep(subjects.outbox_approvals(event.tenant), event, encoded)

    async def _keep(self, subject: str, event: Event[Raw], encoded: Raw) -> bool:
        """False if it may not have been stored."""
        # With the time, since a task that is sent again after its run was removed is a new run.
        headers = {**_STRUCTURED, "Nats-Msg-Id": f"{event.id}@{event.time.timestamp()}"}
        try:
            await self._bus.store(subject, _within_limit(event, bytes(encoded)), headers)
        except Unavailable:
            return False
        return True


def _within_limit(event: Event[Raw], encoded: bytes) -> bytes:
    """An event that is too large for a message says where its data is instead."""
    if len(encoded) <= INLINE_BYTES:
        return encoded
    envelope = structs.asdict(event)
    del envelope["data"]
    below = "" if event.type in RESULT_TYPES.values() else "/events"
    return _encode(envelope | {"dataref": f"/v1/runs/{event.run}{below}"})
