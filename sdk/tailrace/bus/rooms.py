"""What a run's room has to tell it, as a call to the gateway."""

from tailrace.bus.calls import Method
from tailrace.bus.seals import Permit
from tailrace_schemas.rooms import Listening, Said


def _is_own_run(permit: Permit, asked: Listening) -> bool:
    return (asked.tenant, asked.run) == (permit.tenant, permit.run)


HEAR = Method("gateway", "hear", Listening, list[Said], for_pools=_is_own_run)
