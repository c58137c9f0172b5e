"""Books a trip: reservations that can be undone, then a payment that a person approves."""

from typing import Literal

from agency import Agency, Payment, Refused, Reservation, open_agency

from tailrace import Agent, Ask, Budget, ToolContext, ToolFailed, Waiting, tool

HOUR = 3600


@tool(effect="idempotent", trusted=True)
async def reserve(
    ctx: ToolContext[Agency], kind: Literal["flight", "hotel"], city: str
) -> Reservation:
    """Hold a flight to the city, or a hotel in it."""
    return ctx.deps.reserve(kind, city, key=ctx.idempotency_key)


@reserve.undo(effect="idempotent")
async def release(ctx: ToolContext[Agency], result: Reservation) -> None:
    """Called if the run fails or is cancelled, for the latest reservation first."""
    ctx.deps.cancel(result.reference)


@tool(trusted=True, effect="idempotent")
async def cancel(ctx: ToolContext[Agency], reference: str) -> str:
    """Give up a reservation that will not be paid for."""
    ctx.deps.cancel(reference)
    return "Cancelled."


@tool(effect="irreversible", trusted=True, timeout=10)
async def pay(ctx: ToolContext[Agency], amount_usd: int) -> Payment:
    """Charge the traveller's card."""
    try:
        return ctx.deps.charge(amount_usd, key=ctx.idempotency_key, deadline=ctx.deadline)
    except Refused as refusal:
        # This asserts that nothing was paid. After any other exception, `find_payment` is asked.
        raise ToolFailed(str(refusal)) from refusal


@pay.authorize
async def may_pay(amount_usd: int) -> bool | Ask:
    return amount_usd > 0 and Ask(f"The trip costs ${amount_usd}.")


@pay.reconcile
async def find_payment(ctx: ToolContext[Agency]) -> Payment | None:
    """Asked after a crash or a timeout. None is safe, as nothing is charged past a deadline."""
    return ctx.deps.payment(ctx.idempotency_key)


trip = Agent(
    "trip",
    model="smart",
    instructions=(
        "You book a trip to the city that you are given. Reserve a flight and a hotel, and then "
        "pay their total. If the payment is not made, cancel both. Say how it ended in a sentence."
    ),
    tools=[reserve, cancel, pay],
    lifespan=open_agency,
    waiting=Waiting(remind=4 * HOUR, close=48 * HOUR),
    budget=Budget(usd="0.50"),
)
