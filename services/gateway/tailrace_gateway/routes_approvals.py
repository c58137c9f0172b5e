"""HTTP: approvals and questions."""

from tailrace_gateway.approvals import READ, ApprovalFilter
from tailrace_gateway.routing import Call, Route
from tailrace_schemas.approvals import Approval, ApprovalList, Decision


async def approvals(call: Call) -> ApprovalList:
    """List the approvals and questions that are pending, those of the oldest runs first."""
    return await call.gateway.approvals.pending(call.caller, call.query)


async def approval(call: Call) -> Approval:
    """One approval, pending or closed."""
    return await call.gateway.approvals.get(call.caller, call.path("id"))


async def decide(call: Call) -> Approval:
    """Approve, perhaps with other arguments; deny; or answer a question.

    The approval itself says which further scope this takes.
    """
    return await call.gateway.approvals.decide(call.caller, call.path("id"), call.body)


_ONE = "/v1/approvals/{id}"

ROUTES = [
    Route(
        "GET",
        "/v1/approvals",
        approvals,
        ApprovalList,
        query=ApprovalFilter,
        scope=READ,
        users=True,
    ),
    Route("GET", _ONE, approval, Approval, scope=READ, users=True),
    Route("POST", _ONE, decide, Approval, body=Decision, scope=READ, users=True),
]
