"""What a run's caller may do now, as a port that asks the gateway."""

from tailrace.bus.calls import Caller, Method, own_tenant
from tailrace.bus.connection import Bus
from tailrace_schemas.identity import Rights, RightsQuery

RIGHTS = Method("gateway", "rights", RightsQuery, Rights, for_pools=own_tenant())


class RemoteAuthority:
    def __init__(self, bus: Bus) -> None:
        self._ask = Caller(bus, RIGHTS)

    async def rights(self, tenant: str, principal: str) -> tuple[str, ...] | None:
        return (await self._ask(RightsQuery(tenant, principal))).scopes
