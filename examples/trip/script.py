"""A pretend model, for running the agent with no key."""

from agency import Reservation

from tailrace.models.scripted import Turn, call
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import ToolResult, UserMessage


def pretend(request: ModelRequest) -> Turn:
    """Reserve, pay, and give the reservations up if that is refused."""
    first, last = request.messages[0], request.messages[-1]
    assert isinstance(first, UserMessage)
    held = [
        Reservation.model_validate_json(message.content)
        for message in request.messages
        if isinstance(message, ToolResult) and message.tool == "reserve"
    ]
    match last:
        case ToolResult(tool="reserve"):
            return call("pay", amount_usd=sum(each.price_usd for each in held))
        case ToolResult(tool="pay", is_error=True):
            return [call("cancel", reference=each.reference) for each in held]
        case ToolResult(tool="pay"):
            return f"Your trip to {first.text} is booked and paid for."
        case ToolResult(tool="cancel"):
            return "The payment was not made, so I cancelled both reservations."
    return [call("reserve", kind=kind, city=first.text) for kind in ("flight", "hotel")]
