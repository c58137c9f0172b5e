"""`tailrace tenant`."""

from types import NoneType

from cyclopts import App
from rich.console import RenderableType

from tailrace.errors import RequestError, Unavailable
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag, print_json
from tailrace_cli.commands.terminal import out, table
from tailrace_schemas import names
from tailrace_schemas.tenants import NewTenant, Tenant, TenantAccess, TenantList

app = App(name="tenant", help="Add, list, disable and remove tenants while the services run.")

_NOT_READY = (
    "The change is made, but NATS does not take this nats_url yet. Check that the tenant is "
    "enabled, and that `tailrace setup accounts` is running beside each server."
)


@app.command(sort_key=1)
async def add(name: str, /, *, json: Flag = False) -> None:
    """Make a tenant, and show its first API key and its nats_url this once."""
    _show_access(await _ask("POST", "/v1/tenants", TenantAccess, NewTenant(name)), json)


@app.command(name="list", sort_key=2)
async def list_tenants(*, json: Flag = False) -> None:
    """List the tenants, from the configuration and from `tenant add`."""
    Common(json=json).show(await _ask("GET", "/v1/tenants", TenantList), _listing)


@app.command(sort_key=3)
async def disable(name: str, /, *, json: Flag = False) -> None:
    """Refuse a tenant's tasks and credentials. Its runs make no further write."""
    Common(json=json).show(await _ask("POST", f"{_path(name)}/disable", Tenant), _state)


@app.command(sort_key=4)
async def enable(name: str, /, *, json: Flag = False) -> None:
    """Let a disabled tenant in again."""
    Common(json=json).show(await _ask("POST", f"{_path(name)}/enable", Tenant), _state)


@app.command(sort_key=5)
async def rotate(name: str, /, *, json: Flag = False) -> None:
    """Replace a tenant's NATS password, which ends its connections."""
    _show_access(await _ask("POST", f"{_path(name)}/rotate", TenantAccess), json)


@app.command(sort_key=6)
async def remove(name: str, /, *, json: Flag = False) -> None:
    """Remove a disabled tenant for good. Its name cannot be used again."""
    await _ask("DELETE", _path(name), NoneType)
    Common(json=json).show(Tenant(name, "removed", "api"), _state)


async def _ask[Answer](
    method: str, path: str, returns: type[Answer], body: object = None
) -> Answer:
    async with DEFAULTS.connect_as_operator() as client:
        return await client.request(method, path, returns, body=body)


def _path(name: str) -> str:
    if not names.TENANT.fullmatch(name):
        raise RequestError(f"No tenant can be named {name[:64]!r}.")
    return f"/v1/tenants/{name}"


def _show_access(access: TenantAccess, json: bool) -> None:
    if json:
        print_json(access)
    else:
        token = f"Token     {access.token}\n" if access.token else ""
        out.print(f"Tenant    {access.name}\n{token}nats_url  {access.nats_url}", soft_wrap=True)
    if not access.nats_ready:
        raise Unavailable(_NOT_READY)


def _state(tenant: Tenant) -> RenderableType:
    return f"{tenant.name} is {tenant.state}."


def _listing(listed: TenantList) -> RenderableType:
    rows = ((tenant.name, tenant.state, tenant.source) for tenant in listed.tenants)
    return table(("Tenant", "State", "From"), rows, empty="There are no tenants.")
