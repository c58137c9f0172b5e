"""HTTP: tenants."""

from tailrace_gateway.routing import Call, Route
from tailrace_schemas.tenants import NewTenant, Tenant, TenantAccess, TenantList


async def list_tenants(call: Call) -> TenantList:
    """Every tenant, from the configuration or the API."""
    roster = call.gateway.roster
    await roster.records.refresh()
    return TenantList([roster.known[name] for name in sorted(roster.known)])


async def add_tenant(call: Call) -> TenantAccess:
    """Make a tenant, with its NATS account and a first API key. Both are shown this once."""
    return await call.gateway.provisioning.add(call.body.name, call.caller)


async def disable_tenant(call: Call) -> Tenant:
    """Refuse the tenant at both doors. Its runs make no further write."""
    return await call.gateway.provisioning.set_state(call.path("tenant"), "disabled")


async def enable_tenant(call: Call) -> Tenant:
    """Let a disabled tenant in again."""
    return await call.gateway.provisioning.set_state(call.path("tenant"), "active")


async def rotate_password(call: Call) -> TenantAccess:
    """Replace the tenant's NATS password, which ends its connections."""
    return await call.gateway.provisioning.rotate(call.path("tenant"))


async def remove_tenant(call: Call) -> None:
    """Remove a disabled tenant, with its NATS account, waiting tasks and stored results."""
    await call.gateway.provisioning.remove(call.path("tenant"))


_ONE = "/v1/tenants/{tenant}"

ROUTES = [
    Route("GET", "/v1/tenants", list_tenants, TenantList, operator_only=True),
    Route("POST", "/v1/tenants", add_tenant, TenantAccess, 201, body=NewTenant, operator_only=True),
    Route("POST", f"{_ONE}/disable", disable_tenant, Tenant, operator_only=True, audit="urgent"),
    Route("POST", f"{_ONE}/enable", enable_tenant, Tenant, operator_only=True),
    Route("POST", f"{_ONE}/rotate", rotate_password, TenantAccess, operator_only=True),
    Route("DELETE", _ONE, remove_tenant, status=204, operator_only=True),
]
