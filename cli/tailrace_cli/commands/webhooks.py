"""`tailrace webhooks`."""

import base64
import secrets
from urllib.parse import quote

from cyclopts import App
from rich.console import RenderableType

from tailrace.errors import RequestError
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import age, paged, table
from tailrace_schemas.deliveries import Delivery, DeliveryList, DeliveryStatus, Resent

app = App(name="webhooks", help="What the gateway sends out: webhooks, replies and notifications.")


@app.command(sort_key=1)
async def deliveries(
    *,
    status: DeliveryStatus = "failed",
    run: str | None = None,
    limit: int = 50,
    after: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """List deliveries, newest first.

    Args:
        status: Those that have failed for good, are still being tried, or have arrived.
        run: Only those about this run.
        limit: At most this many, up to 1000.
        after: Go on from an earlier page.
    """

    def rendered(found: DeliveryList) -> RenderableType:
        headings = "Delivery", "Kind", "To", "Run", "Age", "Attempts", "Error"
        rows = table(headings, map(_row, found.deliveries), empty=f"No {status} deliveries.")
        return paged(rows, found.next)

    query = {"status": status, "run": run, "limit": str(limit), "after": after}
    async with common.connect() as client:
        found = await client.request("GET", "/v1/deliveries", DeliveryList, query=query)
    common.show(found, rendered)


@app.command(sort_key=2)
async def resend(
    delivery: str | None = None, /, *, failed: Flag = False, common: Common = DEFAULTS
) -> None:
    """Try a failed delivery again, under the same id.

    Args:
        delivery: The delivery's id.
        failed: Resend every failed delivery instead.
    """
    if bool(delivery) == failed:
        raise RequestError("Give either a delivery's id or --failed.")
    async with common.connect() as client:
        if delivery:
            path = f"/v1/deliveries/{quote(delivery, safe='')}/resend"
            common.show(await client.request("POST", path, Delivery), lambda _: "Queued again.")
        else:
            resent = await client.request("POST", "/v1/deliveries/resend", Resent)
            common.show(resent, lambda _: f"Queued {resent.deliveries:,} again.")


@app.command(sort_key=3)
def secret(*, common: Common = DEFAULTS) -> None:
    """Print a new signing secret."""
    made = f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"
    common.show({"secret": made}, lambda _: made)


def _row(each: Delivery) -> tuple[str, ...]:
    where = each.id, each.kind, each.destination, each.run_id or ""
    return *where, age(each.created_at), str(each.attempts), each.error or ""
