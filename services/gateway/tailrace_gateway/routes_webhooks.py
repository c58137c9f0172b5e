"""HTTP: webhooks that come in, and deliveries that go out."""

import msgspec
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response

from tailrace_gateway.deliveries import DeliveryFilter
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.routing import Call, Route, body_of, or_problem
from tailrace_gateway.webhooks.door import WebhookDoor
from tailrace_gateway.webhooks.senders import source_of
from tailrace_schemas.deliveries import Delivery, DeliveryList, Resent

MAX_WEBHOOK_BYTES = 2 << 20


def door(gateway: Gateway) -> routing.Route:
    """Not one of ROUTES, as its credential is a signature and no bearer token."""
    webhooks = WebhookDoor(gateway)

    path = source_of("{sender}")

    async def answered(request: Request) -> Response:
        sender = webhooks.sender(request.path_params["sender"])
        body = await body_of(request, MAX_WEBHOOK_BYTES)
        answer = await webhooks.receive(sender, request.headers, body)
        # Always 200, the only answer that Slack takes for a click.
        return Response(msgspec.json.encode(answer.body), 200, answer.headers, "application/json")

    async def receive(request: Request) -> Response:
        return await or_problem(answered(request), "POST", path)

    return routing.Route(path, receive, methods=["POST"])


async def list_deliveries(call: Call) -> DeliveryList:
    """Outgoing webhooks, replies and notifications, newest first: by default, the failed ones."""
    return await call.gateway.deliveries.page(call.tenant, call.query)


async def resend_delivery(call: Call) -> Delivery:
    """Begin a failed delivery's attempts anew, under the same id."""
    return await call.gateway.deliveries.resend(call.tenant, call.path("id"))


async def resend_deliveries(call: Call) -> Resent:
    """Resend every failed delivery."""
    resent = await call.gateway.deliveries.resend_failed(call.tenant)
    call.noted["deliveries"] = resent.deliveries
    return resent


_READ, _RESEND = "deliveries:read", "deliveries:resend"

ROUTES = [
    Route(
        "GET", "/v1/deliveries", list_deliveries, DeliveryList, query=DeliveryFilter, scope=_READ
    ),
    Route("POST", "/v1/deliveries/resend", resend_deliveries, Resent, scope=_RESEND),
    Route("POST", "/v1/deliveries/{id}/resend", resend_delivery, Delivery, scope=_RESEND),
]
