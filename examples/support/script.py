"""A pretend model, for running the agent with no key."""

import re

from agents import Resolution, Ticket

from tailrace.models.scripted import Turn, call
from tailrace.ports import ModelRequest
from tailrace_schemas.conversation import ToolResult, UserMessage


def pretend(request: ModelRequest) -> Turn:
    """Look up the order that the ticket names, and try to refund it."""
    first, last = request.messages[0], request.messages[-1]
    assert isinstance(first, UserMessage)
    ticket = Ticket.model_validate_json(first.text)
    named = re.search(r"A-\d+", f"{ticket.subject} {ticket.message}")
    if named is None:
        return Resolution(outcome="answered", order_id=None, reply="Which order is this about?")
    order_id = named[0]
    match last:
        case ToolResult(is_error=True):
            reply = f"I could not settle {order_id} myself, so a colleague will write to you."
            return Resolution(outcome="escalated", order_id=order_id, reply=reply)
        case ToolResult(tool="find_order"):
            return call("refund", order_id=order_id)
        case ToolResult(tool="refund"):
            reply = f"I am sorry about {order_id}. The money is on its way back to your card."
            return Resolution(outcome="refunded", order_id=order_id, reply=reply)
    return call("find_order", order_id=order_id)
