"""A support agent that can give money back."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field
from shop import Declined, Order, Receipt, Shop, open_shop

from tailrace import Agent, Ask, Budget, ConfigError, ToolContext, ToolFailed, tool

REFUND_LIMIT = Decimal(100)


class Ticket(BaseModel):
    subject: str = ""
    message: str


class Resolution(BaseModel):
    outcome: Literal["refunded", "answered", "escalated"]
    order_id: str | None
    reply: str = Field(description="What to write to the customer.")


@tool(effect="read")
async def find_order(ctx: ToolContext[Shop], order_id: str) -> Order:
    """Fetch one of the customer's orders."""
    if order := ctx.deps.order(ctx.user, order_id):
        return order
    raise ToolFailed(f"This customer has no order {order_id}.")


# `key` names the business operation: an order is refunded once, however many tickets ask.
@tool(effect="irreversible", key=lambda order_id: order_id, timeout=10)
async def refund(ctx: ToolContext[Shop], order_id: str) -> Receipt:
    """Refund an order in full, to the card that paid for it."""
    try:
        return ctx.deps.refund(
            order_id, token=ctx.secret("payments"), key=ctx.idempotency_key, deadline=ctx.deadline
        )
    except (Declined, ConfigError) as refusal:
        # This asserts that nothing was paid. After any other exception, `find_refund` is asked.
        raise ToolFailed(str(refusal)) from refusal


@refund.authorize
async def may_refund(ctx: ToolContext[Shop], order_id: str) -> bool | Ask:
    """Code decides, never the model."""
    order = ctx.deps.order(ctx.user, order_id)
    if order is None:
        return False
    return order.total_usd <= REFUND_LIMIT or Ask(f"The refund is over ${REFUND_LIMIT}.")


@refund.reconcile
async def find_refund(ctx: ToolContext[Shop]) -> Receipt | None:
    """Asked after a crash or a timeout. None is safe, as the shop pays nothing past a deadline."""
    return ctx.deps.receipt(ctx.idempotency_key)


support = Agent(
    "support",
    model="smart",
    instructions=(
        "You answer support tickets for a kitchenware shop. Look up the order first. If an item "
        "arrived damaged, refund it. If the refund is refused, escalate, and promise nothing. "
        "Keep the reply to three sentences."
    ),
    tools=[find_order, refund],
    input=Ticket,
    output=Resolution,
    lifespan=open_shop,
    budget=Budget(usd="0.50"),
)
