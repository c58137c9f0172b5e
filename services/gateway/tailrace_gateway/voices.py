"""Who speaks in an event, besides the run's own user. The index keeps a digest of each."""

import re

from tailrace_schemas import facts, names
from tailrace_schemas.approvals import Approval
from tailrace_schemas.errors import ErrorInfo

_SIGNED = re.compile(r"(.+) \(\S+\)")
"""As `Caller.name` gives a person."""
_ENDED_BY = re.compile(
    r"(?:Cancelled|Failed) by (.+)\.|\S+ may or may not have happened; (.+) failed the run\."
)


def voice_of(tenant: str, user: str) -> str:
    """The same digest as the memory service gives for an author."""
    return names.digest(tenant, user)


def speaker_of(fact: facts.Fact) -> str | None:
    """The person who decided, answered, resolved, moved, advanced, forked or ended the run."""
    by: str | None = None
    match fact:
        case Approval():
            by = fact.decided_by
        case (
            facts.ToolResolved()
            | facts.RunMoved()
            | facts.RunAdvanced()
            | facts.RunForked()
            | facts.MessageAdded(seq=0)
        ):
            by = fact.by
        case (
            facts.RunResult(error=ErrorInfo(message=message))
            | facts.RunUndoing(error=ErrorInfo(message=message))
            | facts.RunReleased(ending=ErrorInfo(message=message))
        ) if ended := _ENDED_BY.fullmatch(message):
            by = ended[1] or ended[2]
    signed = _SIGNED.fullmatch(by) if by else None
    return signed[1] if signed else None


def voices_in(fact: facts.Fact, tenant: str, user: str) -> list[str]:
    if isinstance(fact, facts.MemoryRecalled):  # A runner wrote these, and Postgres must take them.
        return [q.author for q in fact.quotes if q.author.isalnum() and len(q.author) <= 64]
    speaker = speaker_of(fact)
    return [voice_of(tenant, speaker)] if speaker and speaker != user else []
