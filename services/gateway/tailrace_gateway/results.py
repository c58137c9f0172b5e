"""Getting results and approvals into a tenant's results stream, which may be full for a time."""

from collections.abc import AsyncIterator

from msgspec import Raw

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.errors import Unavailable
from tailrace.postgres import Pool
from tailrace_gateway import index
from tailrace_gateway.chores import Chores
from tailrace_gateway.extractions import begin_extraction
from tailrace_gateway.lifetimes import is_own_result
from tailrace_gateway.outbound import Outbound
from tailrace_gateway.tenants import Consumers
from tailrace_schemas.events import Event


class Results:
    def __init__(self, bus: Bus, pool: Pool, chores: Chores) -> None:
        self._bus = bus
        self._pool = pool
        self._chores = chores
        self._journal = JetStreamJournal(bus)
        self._outbound = Outbound(bus)

    async def announce(self, approval: Event[Raw], encoded: Raw) -> None:
        """One tenant's full stream must not hold the leader up, so a failure becomes a chore."""

        async def again() -> None:
            is_erased = await self._journal.tombstone(approval.tenant, approval.run)
            if not is_erased and not await self._outbound.approval(approval, encoded):
                raise Unavailable(f"The results stream has not taken {approval.id}.")

        if not await self._outbound.approval(approval, encoded):
            self._chores.see_to((approval.tenant, f"announce {approval.id}"), again)

    async def hand_over(self, result: Event[Raw], encoded: Raw) -> bool:
        """Store the result for the product, and begin any run that is to follow it."""
        stored = await self._outbound.result(result, encoded)
        return stored and await begin_extraction(self._journal, result)

    async def hand_over_late(self, tenant: str, runs: list[str]) -> AsyncIterator[Event[Raw]]:
        """Yields each result once it is stored, and stops at the first that is not."""
        await Consumers(self._bus).trim(tenant)  # No new task may come to make the room.
        for run, position in await index.result_positions(self._pool, runs):
            if found := await self._result_at(tenant, run, position):
                if not await self.hand_over(*found):
                    return
                yield found[0]

    async def _result_at(
        self, tenant: str, run: str, position: int
    ) -> tuple[Event[Raw], Raw] | None:
        """The result that was indexed, whatever follows it; none if it has been erased."""
        record = await self._bus.stored(self._journal.locate(tenant, run)[0], seq=position)
        if record is None:
            return None
        events, encoded = await self._journal.events_in(tenant, run, record.data)
        for event, raw in zip(events, encoded, strict=True):
            if await is_own_result(self._pool, event):
                return event, raw
        return None
