"""The life of an approval: requested, perhaps reminded and escalated, and closed once."""

from datetime import datetime

from msgspec import structs

from tailrace.errors import Conflict, RequestError
from tailrace_schemas.approvals import Approval, ApprovalStatus, Decision

_STATUS_AFTER: dict[str, ApprovalStatus] = {
    "approve": "approved",
    "deny": "denied",
    "answer": "answered",
}


def next_due(approval: Approval) -> datetime:
    remind_at = None if "reminded" in approval.notices else approval.remind_at
    escalate_at = None if "escalated" in approval.notices else approval.escalate_at
    return min(filter(None, [remind_at, escalate_at, approval.expires_at]))


def as_time_passes(approval: Approval, now: datetime) -> Approval | None:
    """A pending approval's next change, if one is due."""
    due = next_due(approval)
    if now < due:
        return None
    if now >= approval.expires_at:
        return structs.replace(approval, status="expired")
    is_reminder = due == approval.remind_at and "reminded" not in approval.notices
    return structs.replace(
        approval, notices=(*approval.notices, "reminded" if is_reminder else "escalated")
    )


def decided(approval: Approval, decision: Decision, by: str, now: datetime) -> Approval:
    """The approval as this decision closes it. The clock refuses a late one, not the timer."""
    _require_fit(approval, decision)
    edited = None if decision.arguments == approval.arguments else decision.arguments
    closed = structs.replace(
        approval,
        status=_STATUS_AFTER[decision.decision],
        decided_by=by,
        note=decision.answer or decision.reason,
        edited=edited,
    )
    if closed == approval:
        return approval  # The same person said the same again.
    if approval.decided_by is not None:
        raise Conflict(f"{approval.id} was already {approval.status} by {approval.decided_by}.")
    if approval.status == "withdrawn":
        raise Conflict(f"{approval.id} was withdrawn, as its run was ended or moved.")
    if approval.status == "expired" or now >= approval.expires_at:
        raise Conflict(f"{approval.id} expired at {approval.expires_at:%Y-%m-%d %H:%M:%S} UTC.")
    return closed


def _require_fit(approval: Approval, decision: Decision) -> None:
    is_question, is_answer = approval.kind == "question", decision.decision == "answer"
    options = approval.arguments.get("options") if is_question else None
    mistakes = [
        (is_question and decision.decision == "approve", "This is a question: answer or deny it."),
        (is_answer and not is_question, "This is no question: approve or deny it."),
        (is_answer != bool(decision.answer), "`answer` goes with the decision `answer`, as text."),
        (
            decision.arguments is not None and decision.decision != "approve",
            "`arguments` go with the decision `approve`.",
        ),
        (
            is_answer and isinstance(options, list) and options and decision.answer not in options,
            "The answer must be one of the question's options.",
        ),
    ]
    for wrong, rule in mistakes:
        if wrong:
            raise RequestError(rule)
