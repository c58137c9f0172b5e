"""`tailrace audit`."""

import msgspec
from rich.console import Group, RenderableType
from rich.text import Text

from tailrace.errors import RequestError
from tailrace_cli.commands.shared import DEFAULTS, Common, Flag
from tailrace_cli.commands.terminal import table
from tailrace_schemas.identity import AuditEntry, AuditLog


async def audit(
    *,
    principal: str | None = None,
    act: str | None = None,
    limit: int = 50,
    after: str | None = None,
    operator: Flag = False,
    common: Common = DEFAULTS,
) -> None:
    """Show administrative acts, newest first.

    Args:
        principal: Only this one's acts: a key's id, operator, tenant:NAME or oidc:ISSUER.
        act: Only acts that hold this text, such as /v1/keys or a run's id.
        limit: At most this many, up to 1000.
        after: Go on from an earlier page.
        operator: Read as the operator: every tenant's acts, and those of none, like a stop.
    """
    if common.tenant == "":  # An unset shell variable must not widen the report.
        raise RequestError("--tenant cannot be empty.")
    is_whole = operator and common.tenant is None
    query = {"principal": principal, "act": act, "limit": str(limit), "after": after}
    connection = common.connect_as_operator() if is_whole else common.connect(operator=operator)
    async with connection as client:
        common.show(await client.request("GET", "/v1/audit", AuditLog, query=query), _rendered)


def _rendered(log: AuditLog) -> RenderableType:
    headings = "Time (UTC)", "Tenant", "Who", "Act", "Outcome", "Details"
    rows = table(headings, map(_row, log.entries), empty="Nothing is recorded.")
    return Group(rows, Text(f"For more, add --after {log.next}", "dim")) if log.next else rows


def _row(entry: AuditEntry) -> tuple[str, ...]:
    return (
        f"{entry.time:%F %T}",
        entry.tenant or "",
        f"{entry.principal} {entry.person or ''}".strip(),
        entry.act,
        entry.outcome if entry.times == 1 else f"{entry.outcome} ({entry.times:,} times)",
        msgspec.json.encode(entry.details).decode() if entry.details else "",
    )
