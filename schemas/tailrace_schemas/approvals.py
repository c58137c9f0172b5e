"""What a run asks of a person, and how a person answers."""

import re
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from tailrace_schemas.task import Label

DECIDE = "approvals:decide"
"""The scope of those who may decide an approval that names no other."""

_ID = re.compile(r"apr_([0-9a-f]{32})_[1-9][0-9]{0,9}")

type ApprovalStatus = Literal["pending", "approved", "denied", "answered", "expired", "withdrawn"]


class Approval(Struct, frozen=True, kw_only=True):
    """A call that waits for a person. Each event about it holds the whole of it, as it is then."""

    id: str
    run_id: str
    root: str
    """The run that the product began: `run_id`, or the top of its tree."""
    agent: str
    user: str | None
    kind: Literal["approval", "question"]
    call: int
    tool: str
    arguments: dict[str, Any]
    """Exactly what the tool would be given. A question's are `question` and `options`."""
    why: str
    untrusted_source: str | None
    """Where untrusted text came from, if the model had read any when it made the call."""
    scope: str
    """Whoever holds this may decide."""
    by_user: bool
    """So may the run's own user."""
    escalate_to: str | None
    """So may whoever holds this, from `escalate_at` on."""
    requested_at: datetime
    remind_at: datetime | None
    escalate_at: datetime | None
    expires_at: datetime
    detail: str = ""
    """For a developer."""
    status: ApprovalStatus = "pending"
    notices: tuple[Literal["reminded", "escalated"], ...] = ()
    decided_by: str | None = None
    note: str = ""
    """The answer to a question, or the reason for a decision."""
    edited: dict[str, Any] | None = None
    """What was approved in place of `arguments`."""


class ApprovalList(Struct, frozen=True):
    approvals: list[Approval]
    next: str | None
    """Pass as `after` for the next page."""


class Decision(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    unaudited: ClassVar = "arguments", "answer", "reason"

    decision: Literal["approve", "deny", "answer"]
    arguments: Annotated[
        dict[str, Any] | None, Meta(description="With `approve`: run the call with these instead.")
    ] = None
    answer: Annotated[str, Meta(max_length=100_000, description="With `answer`.")] | None = None
    reason: Annotated[str, Meta(max_length=2000, description="A denial's goes to the model.")] = ""
    user: Annotated[Label | None, Meta(description="The person for whom a product decides.")] = None


def approval_id(run: str, ordinal: int) -> str:
    return f"apr_{run.removeprefix('run_')}_{ordinal}"


def run_of(approval: str) -> str | None:
    found = _ID.fullmatch(approval)
    return found and f"run_{found[1]}"
