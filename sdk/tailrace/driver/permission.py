"""Whether a call may run. Code and policy decide, never the model."""

from collections.abc import Mapping
from typing import Any

from tailrace.context import Ask
from tailrace.driver.containment import contained
from tailrace.driver.session import Session, encodable
from tailrace.engine.state import CallState
from tailrace.tasks import until_available
from tailrace.tools import Tool
from tailrace_schemas import scopes
from tailrace_schemas.checks import Verdict

type Denial = tuple[str, str]
"""What the model is told, and what a developer needs to know."""

_ALLOW = Verdict("allow")


async def check_arguments(session: Session, name: str, arguments: str) -> Verdict:
    return await session.check("tool_arguments", arguments, True, session.agent.tools.get(name))


async def arguments_for(session: Session, call: CallState) -> tuple[str, Verdict]:
    """The call's arguments with their real values, and the policy's verdict on those."""
    text = session.restored(call.call.arguments, True)
    if call.index in session.cleared and text == call.call.arguments:
        session.cleared.remove(call.index)  # A later try is judged by the policy of its own time.
        return text, _ALLOW
    verdict = await check_arguments(session, call.call.name, text)
    return verdict.text or text, verdict


def policy_denial(session: Session, name: str, verdict: Verdict) -> Denial | None:
    if verdict.action == "allow":
        return None
    rule = f"Rule {verdict.rule or 'unnamed'} of policy {verdict.policy or 'unnamed'}."
    if verdict.action == "block":
        return session.phrases.blocked_by_policy.format(reason=verdict.reason), rule
    tool = session.agent.tools.get(name)
    # No policy chose this redaction, and a write of the wrong text is worse than none.
    if verdict.text and verdict.policy in ("", "builtin") and tool and tool.effect != "read":
        found = ", ".join(verdict.findings)
        return session.phrases.held_a_secret.format(
            found=found
        ), "Give tools secrets by ctx.secret."
    return None


async def objection(
    session: Session,
    tool: Tool[..., Any],
    arguments: Mapping[str, Any],
    idempotency_key: str,
    verdict: Verdict,
) -> Denial | None:
    if lacking := scopes.missing(session.state.started.scopes, tool.scopes):
        detail = f"Both the caller and the agent need the scope {', '.join(lacking)}."
        return session.phrases.not_authorized, detail
    if tool.authorizer is None:
        denial = _without_rule(session, tool)
    else:
        denial = await _by_rule(session, tool, arguments, idempotency_key)
    if denial is None and verdict.action == "ask":
        told = session.phrases.needs_approval.format(why=verdict.reason)
        return told, f"Rule {verdict.rule} of policy {verdict.policy} asked for a person."
    return denial


async def revocation(session: Session, tool: Tool[..., Any]) -> Denial | None:
    """A run can outlive its caller's rights, so they are looked up again before each write."""
    authority, state = session.host.authority, session.state
    if authority is None or (tool.effect == "read" and not tool.sends):
        return None
    rights = await until_available(
        lambda: authority.rights(state.tenant, state.accepted.principal), session.recorder.rng
    )
    if rights is None or scopes.missing(rights, tool.scopes):
        return session.phrases.not_authorized, "The caller's rights have been revoked."
    return None


async def _by_rule(
    session: Session, tool: Tool[..., Any], arguments: Mapping[str, Any], idempotency_key: str
) -> Denial | None:
    assert tool.authorizer is not None
    context, phrases = session.context(tool.timeout, idempotency_key), session.phrases
    rule = tool.authorizer.name
    ended = await contained(tool.authorizer.call(context, arguments), tool.timeout)
    if ended.error is not None:
        detail = await session.explain(ended.error, context, rule)
        return phrases.not_authorized, f"{rule} raised {detail}"
    decision = ended.value
    if decision is True:
        return None
    if isinstance(decision, Ask):
        why = context.without_secrets(encodable(decision.why))
        return phrases.needs_approval.format(why=why), f"{rule} asked for a person."
    if decision is False:
        return phrases.not_authorized, f"{rule} returned False."
    kind = type(decision).__name__
    return phrases.not_authorized, f"{rule} returned {kind}; it must return True, False or Ask."


def _without_rule(session: Session, tool: Tool[..., Any]) -> Denial | None:
    phrases, tainted_by = session.phrases, session.state.tainted_by
    if tool.effect == "irreversible":
        why = phrases.irreversible
    elif tainted_by is not None and (tool.effect != "read" or tool.sends):
        why = phrases.tainted.format(source=tainted_by)
    else:
        return None
    parameters = ", ".join(["ctx", *(parameter.name for parameter in tool.body.parameters)])
    fix = (
        f"To permit it in code, add after {tool.body.name}: `@{tool.body.name}.authorize` on "
        f"`def may_{tool.body.name}({parameters}) -> bool`."
    )
    return phrases.needs_approval.format(why=why), fix
