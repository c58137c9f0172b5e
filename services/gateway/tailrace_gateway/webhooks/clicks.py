"""Deciding an approval for someone who has clicked in Slack."""

from dataclasses import replace

from tailrace.errors import AccessDenied, TailraceError
from tailrace_gateway.approvals import ANSWER, READ
from tailrace_gateway.deliveries import delivery_id
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.identity import Caller
from tailrace_gateway.refusals import without_secrets
from tailrace_gateway.webhooks.sender import Click, Note
from tailrace_gateway.webhooks.slack import Slack
from tailrace_schemas.errors import Invalid


async def decide(gateway: Gateway, slack: Slack, click: Click) -> None:
    """Slack shows nothing of an answer to a click, so what came of it is posted."""
    user, tenant = slack.user(click.actor), slack.config.tenant
    details = {"decision": click.decision.decision, "user": user}
    act = f"POST /v1/approvals/{click.approval}"
    try:
        async with gateway.audit.recording(slack.caller(user), act, details):
            caller = await _decider(gateway, slack, click)
            closed = await gateway.approvals.decide(caller, click.approval, click.decision)
    except (TailraceError, Invalid) as refusal:
        why = without_secrets(refusal.info.message)
        request, whose, run = slack.whisper(click, Note(click.approval, why)), user, None
    else:
        request, whose, run = slack.without_buttons(click, closed), closed.user or "", closed.run_id
    if slack.config.token is not None:
        origin = delivery_id(slack.name, click.id)
        await gateway.deliveries.enqueue(tenant, origin, request, kind="reply", user=whose, run=run)


async def _decider(gateway: Gateway, slack: Slack, click: Click) -> Caller:
    user = slack.user(click.actor)
    reader = replace(slack.caller(user), scopes=(READ,))
    approval = await gateway.approvals.get(reader, click.approval)
    if approval.by_user and approval.user == user:
        return replace(reader, scopes=(READ, ANSWER), user=user)
    if (approver := slack.config.approvers.get(click.actor)) is None:
        raise AccessDenied("You are not one of the approvers.")
    return replace(reader, scopes=(READ, *approver.scopes), subject=approver.name)
