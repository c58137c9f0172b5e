"""`tailrace approvals`."""

from typing import Any

import msgspec
from cyclopts import App
from rich.console import Group, RenderableType

from tailrace.errors import RequestError
from tailrace_cli.commands.arguments import parse_json, read_text
from tailrace_cli.commands.shared import DEFAULTS, Common
from tailrace_cli.commands.terminal import age, paged, plain, table
from tailrace_schemas.approvals import Approval, ApprovalList

app = App(name="approvals", help="List and decide what runs ask of people.")


@app.command(name="list", sort_key=1)
async def list_approvals(
    *,
    run: str | None = None,
    agent: str | None = None,
    user: str | None = None,
    limit: int = 20,
    after: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """List pending approvals and questions, those of the oldest runs first.

    Args:
        run: Only this run's, and those of the runs below it.
        agent: Only this agent's.
        user: Only those of this user's runs.
        limit: How many to show.
        after: Where the previous page ended.
    """
    async with common.connect() as client:
        page = await client.approvals.pending(
            run=run, agent=agent, user=user, limit=limit, after=after
        )
    common.show(page, _table)


@app.command(sort_key=2)
async def show(id: str, /, *, common: Common = DEFAULTS) -> None:
    """Show one in full, pending or closed.

    Args:
        id: The approval's id.
    """
    async with common.connect() as client:
        common.show(await client.approvals.get(id), _described)


@app.command(sort_key=3)
async def approve(
    id: str, /, *, arguments: str | None = None, user: str | None = None, common: Common = DEFAULTS
) -> None:
    """Let the call run.

    Args:
        id: The approval's id.
        arguments: All the arguments to run it with instead: a JSON object, - or @FILE.
        user: Who approves, for the record.
    """
    edited = None if arguments is None else _object_in(read_text(arguments))
    async with common.connect() as client:
        common.show(await client.approvals.approve(id, arguments=edited, user=user), _described)


@app.command(sort_key=4)
async def deny(
    id: str, /, *, reason: str = "", user: str | None = None, common: Common = DEFAULTS
) -> None:
    """Refuse the call, or decline to answer. The run goes on.

    Args:
        id: The approval's id.
        reason: What the model is told.
        user: Who denies, for the record.
    """
    async with common.connect() as client:
        common.show(await client.approvals.deny(id, reason, user=user), _described)


@app.command(sort_key=5)
async def answer(
    id: str, text: str, /, *, user: str | None = None, common: Common = DEFAULTS
) -> None:
    """Answer a question.

    Args:
        id: The question's id.
        text: The answer, - or @FILE.
        user: Who answers, for the record.
    """
    async with common.connect() as client:
        common.show(await client.approvals.answer(id, read_text(text), user=user), _described)


def _object_in(text: str) -> dict[str, Any]:
    value = parse_json(text, "--arguments is not JSON")
    if not isinstance(value, dict):
        raise RequestError('--arguments is a JSON object, like {"amount": 20}.')
    return value


def call_of(approval: Approval) -> str:
    return f"{approval.tool} {msgspec.json.encode(approval.arguments).decode()}"


def _table(page: ApprovalList) -> RenderableType:
    rows = (
        (each.id, each.agent, each.user or "", age(each.requested_at), call_of(each))
        for each in page.approvals
    )
    headings = ("Approval", "Agent", "User", "Age", "Call")
    return paged(table(headings, rows, empty="Nothing waits for a person."), page.next)


def _described(approval: Approval) -> RenderableType:
    is_pending = approval.status == "pending"
    by = approval.decided_by and f" by {approval.decided_by}"
    lines = {
        approval.id: f"{approval.status}{by or ''}",
        "Run": f"{approval.run_id} of {approval.agent}",
        "Call": call_of(approval),
        "Changed to": approval.edited and msgspec.json.encode(approval.edited).decode(),
        "Why": approval.kind == "approval" and approval.why,
        "Untrusted text": approval.untrusted_source,
        "Said": approval.note,
        "Takes the scope": is_pending and approval.scope,
        "Expires": is_pending and f"{approval.expires_at:%Y-%m-%d %H:%M} UTC",
    }
    return Group(*(plain(f"{label}: {value}") for label, value in lines.items() if value))
