"""Whether a call may run. Code decides, never the model."""

from collections.abc import Mapping
from typing import Any

from tailrace.context import Ask
from tailrace.driver.containment import contained
from tailrace.driver.session import Session, encodable
from tailrace.engine import phrases
from tailrace.tools import Tool


async def objection(
    session: Session, tool: Tool[..., Any], arguments: Mapping[str, Any], idempotency_key: str
) -> tuple[str, str] | None:
    """If the call is denied: what the model is told, and what a developer needs to know."""
    if tool.authorizer is None:
        return _without_rule(tool, session.state.tainted_by)
    context = session.context(tool.timeout, idempotency_key)
    rule = tool.authorizer.name
    ended = await contained(tool.authorizer.call(context, arguments), tool.timeout)
    if ended.error is not None:
        detail = await session.explain(ended.error, context, rule)
        return phrases.not_authorized(), f"{rule} raised {detail}"
    decision = ended.value
    if decision is True:
        return None
    if isinstance(decision, Ask):
        why = context.without_secrets(encodable(decision.why))
        return phrases.needs_approval(why), f"{rule} asked for a person."
    if decision is False:
        return phrases.not_authorized(), f"{rule} returned False."
    kind = type(decision).__name__
    return phrases.not_authorized(), f"{rule} returned {kind}; it must return True, False or Ask."


def _without_rule(tool: Tool[..., Any], tainted_by: str | None) -> tuple[str, str] | None:
    if tool.effect == "irreversible":
        why = "It is irreversible."
    elif tainted_by is not None and (tool.effect != "read" or tool.sends):
        why = f"The run has read untrusted text ({tainted_by})."
    else:
        return None
    return phrases.needs_approval(why), f"To permit it, add a @{tool.body.name}.authorize rule."
