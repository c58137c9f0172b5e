"""Whether a call may run. Code and policy decide, never the model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tailrace.context import Ask
from tailrace.driver.containment import contained
from tailrace.driver.shift import Shift, log
from tailrace.engine.state import OWN_MEMORY, CallState
from tailrace.guards.scrubbing import redact_secrets
from tailrace.tasks import until_available
from tailrace.text import encodable
from tailrace.tools import Tool
from tailrace_schemas import scopes
from tailrace_schemas.checks import Verdict

REVOKED = "The caller's rights have been revoked."


class Denial(NamedTuple):
    told: str
    """To the model."""
    detail: str
    """For a developer."""
    ask: Ask | None = None
    """A person's approval would lift it."""


async def arguments_for(shift: Shift, call: CallState) -> tuple[str, Verdict]:
    """The call's arguments with their real values, and the policy's verdict on those."""
    text = shift.restored(call.call.arguments, True)
    verdict = shift.judged.pop(call.index, None)  # A later try meets the policy of its own time.
    if verdict is None or text != call.call.arguments:
        tool = shift.agent.tools.get(call.call.name)
        verdict = await shift.check("tool_arguments", text, True, tool)
    return verdict.text or text, verdict


def policy_denial(shift: Shift, name: str, verdict: Verdict) -> Denial | None:
    if verdict.action == "allow":
        return None
    rule = f"Rule {verdict.rule or 'unnamed'} of policy {verdict.policy or 'unnamed'}."
    if verdict.action == "block":
        return Denial(shift.phrases.blocked_by_policy.format(reason=verdict.reason), rule)
    tool = shift.agent.tools.get(name)
    # A write of the wrong text is worse than none, unless a policy chose every change to it.
    if verdict.text and tool and tool.effect != "read" and _is_built_in(verdict):
        found = ", ".join(verdict.findings)
        return Denial(
            shift.phrases.held_a_secret.format(found=found), "Give tools secrets by ctx.secret."
        )
    return None


def _is_built_in(verdict: Verdict) -> bool:
    """Even in part: a verdict names a policy as soon as one of its rules has matched too."""
    from tailrace.guards.rules import secret_kinds  # It brings in RE2.

    return verdict.policy in ("", "builtin") or not secret_kinds().isdisjoint(verdict.findings)


async def objection(
    shift: Shift,
    tool: Tool[..., Any],
    arguments: Mapping[str, Any],
    idempotency_key: str,
    verdict: Verdict,
) -> Denial | None:
    if lacking := scopes.missing(shift.state.started.scopes, tool.scopes):
        detail = f"Both the caller and the agent need the scope {', '.join(lacking)}."
        return Denial(shift.phrases.not_authorized, detail)
    if tool.is_question:
        told = shift.phrases.nobody_answered
        return Denial(told, "The model asked a person.", Ask(arguments["question"], by_user=True))
    if tool.authorizer is None:
        denial = _without_rule(shift, tool)
    else:
        denial = await _by_rule(shift, tool, arguments, idempotency_key)
    if denial is None and verdict.action == "ask":
        told = shift.phrases.needs_approval.format(why=verdict.reason)
        detail = f"Rule {verdict.rule} of policy {verdict.policy} asked for a person."
        return Denial(told, detail, Ask(verdict.reason))
    if denial is not None and denial.ask is not None and verdict.action == "ask":
        # Code cannot leave to the user what a policy wants an approver to see.
        return denial._replace(ask=replace(denial.ask, by_user=False))
    return denial


async def revocation(shift: Shift, tool: Tool[..., Any]) -> Denial | None:
    """A run can outlive its caller's rights, so they are looked up again before each write."""
    authority, state = shift.host.authority, shift.state
    if authority is None or (tool.effect == "read" and not tool.sends):
        return None
    rights = await until_available(
        lambda: authority.rights(state.tenant, state.accepted.principal), shift.recorder.rng
    )
    if rights is None or scopes.missing(rights, tool.scopes):
        return Denial(shift.phrases.not_authorized, REVOKED)
    return None


async def _by_rule(
    shift: Shift, tool: Tool[..., Any], arguments: Mapping[str, Any], idempotency_key: str
) -> Denial | None:
    assert tool.authorizer is not None
    context, phrases = shift.context(tool.timeout, idempotency_key), shift.phrases
    rule = tool.authorizer.name
    ended = await contained(tool.authorizer.call(context, arguments), tool.timeout)
    if ended.error is not None:
        detail = await shift.explain(ended.error, context, rule)
        return Denial(phrases.not_authorized, f"{rule} raised {detail}")
    decision = ended.value
    if decision is True:
        return None
    if isinstance(decision, Ask):
        why = redact_secrets(context.without_secrets(encodable(decision.why)))
        told = phrases.needs_approval.format(why=shift.masked(why))
        return Denial(told, f"{rule} asked for a person.", replace(decision, why=why))
    if decision is False:
        return Denial(phrases.not_authorized, f"{rule} returned False.")
    kind = type(decision).__name__
    return Denial(
        phrases.not_authorized, f"{rule} returned {kind}; it must return True, False or Ask."
    )


def _without_rule(shift: Shift, tool: Tool[..., Any]) -> Denial | None:
    phrases, tainted_by = shift.phrases, shift.state.tainted_by
    if tool.effect == "irreversible":
        why, cause = phrases.irreversible, "it is irreversible"
    elif (tool.effect != "read" or tool.sends) and not _is_tolerated(tainted_by, tool):
        why, cause = phrases.tainted, f"the model has read untrusted text ({tainted_by})"
    else:
        return None
    fate = "needs an approval" if shift.can_ask else "was denied"
    detail = f"{tool.name} {fate} because {cause}. {_how_to_permit(tool)}"
    if not shift.can_ask:
        log.warning("In %s, %s", shift.state.run, detail)
    return Denial(phrases.needs_approval.format(why=why), detail, Ask(why))


def _is_tolerated(source: str | None, tool: Tool[..., Any]) -> bool:
    if source is None or tool.tolerates == "anything":
        return True
    return source == OWN_MEMORY and tool.tolerates == "memory"


def _how_to_permit(tool: Tool[..., Any]) -> str:
    body = tool.body
    name = body.name if body.name.isidentifier() else tool.name.replace("-", "_")
    code = getattr(body.layers[-1], "__code__", None)
    place = f" at {Path(code.co_filename).name}:{code.co_firstlineno}" if code else ""
    after = f"`{tool.made_by}`" if tool.handle else f"the @tool{place}"
    parameters = ", ".join(["ctx", *(parameter.name for parameter in body.parameters)])
    return (
        f"To permit it, add after {after}:\n"
        f"@{tool.handle or name}.authorize\ndef may_{name}({parameters}) -> bool: return YOUR_CHECK"
    )
