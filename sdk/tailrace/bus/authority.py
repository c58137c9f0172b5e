"""What a run's caller may do now, as a port that asks the gateway."""

from tailrace.bus.calls import Caller, Method
from tailrace.bus.connection import Bus
from tailrace.bus.seals import Permit
from tailrace_schemas.identity import Rights, RightsQuery


def _is_own_caller(permit: Permit, query: RightsQuery) -> bool:
    return query == RightsQuery(permit.tenant, permit.bounds.principal)


RIGHTS = Method("gateway", "rights", RightsQuery, Rights, for_pools=_is_own_caller)


class RemoteAuthority:
    def __init__(self, bus: Bus) -> None:
        self._ask = Caller(bus, RIGHTS)

    async def rights(self, tenant: str, principal: str) -> tuple[str, ...] | None:
        return (await self._ask(RightsQuery(tenant, principal))).scopes
