"""How a run of the same tenant stands, as a call to the gateway."""

from tailrace.bus.calls import Method, own_tenant
from tailrace_schemas.standing import RunNamed, Standing

STANDING = Method("gateway", "standing", RunNamed, Standing, for_pools=own_tenant)
