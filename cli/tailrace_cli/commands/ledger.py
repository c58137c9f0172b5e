"""`tailrace ledger`."""

import sys

from cyclopts import App
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace_cli.commands.shared import Common, Flag
from tailrace_cli.commands.terminal import table
from tailrace_schemas.ledger import Verification

app = App(name="ledger", help="Audit the ledger.")


@app.command
async def verify(*, tenant: str | None = None, json: Flag = False) -> None:
    """Recompute the totals from the entries and the retained journals. A mismatch exits with 1.

    Args:
        tenant: Makes no difference: every tenant is checked.
        json: Print JSON.
    """
    common = Common(tenant=tenant, json=json)
    async with common.connect_as_operator() as client:
        found = await client.request("POST", "/v1/ledger/verify", Verification)
    common.show(found, _verdict)
    if not found.ok:
        sys.exit(1)


def _verdict(found: Verification) -> RenderableType:
    checked = f"Entries: {found.entries:,}. Charges in the retained journals: {found.charges:,}."
    if found.ok:
        return Text(f"The ledger is right. {checked}", "green")
    rows = ((each.kind, each.tenant, each.detail) for each in found.mismatches)
    mismatches = table(("Mismatch", "Tenant", "Detail"), rows, empty="")
    return Group(mismatches, "", Text(f"The ledger does not add up. {checked}", "red"))
