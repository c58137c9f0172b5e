"""Putting deliveries in a stack's queue, and seeing what came of them."""

from tailrace.postgres import open_schema
from tailrace_gateway.deliveries import Deliveries, Outgoing, delivery_id
from tests.support.waiting import eventually


def gateway_pool(stack):
    return open_schema(stack.settings, "gateway", "tailrace_gateway")


async def listed(stack, status, number, who="acme"):
    """The deliveries with this status, once there are that many."""

    async def look():
        page = await stack.ok("GET", "/v1/deliveries", who=who, status=status, limit=1000)
        assert len(page["deliveries"]) == number, page
        return page

    return (await eventually(look))["deliveries"]


async def failed_delivery(stack, user):
    """The id of one of acme's that has failed, and would again, as it has no URL."""
    made = delivery_id("nowhere", user)
    async with gateway_pool(stack) as pool:
        request = Outgoing("nowhere", b"{}")
        await Deliveries(pool).enqueue("acme", made, request, kind="result", user=user, run=None)
    await listed(stack, "failed", 1)
    return made
