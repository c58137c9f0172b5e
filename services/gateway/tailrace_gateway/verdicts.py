"""The index of guards' verdicts. A row goes with its run, whether that is reaped or erased."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from tailrace.bus.feed import Appended
from tailrace.errors import RequestError
from tailrace.postgres import Connection, Pool
from tailrace_gateway.listing import After, Conditions, Limit, fetch_as_planned_for
from tailrace_schemas import events
from tailrace_schemas.checks import Action, DryRun
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, GuardRuled, RunAccepted
from tailrace_schemas.oversight import Ruling, RulingList
from tailrace_schemas.task import Label

_LONGEST_NAME = 200
_MOST_NAMES = 32
# The agent is the index's, since a runner may write any name in an event.
_ADD = """
INSERT INTO verdicts (run, ordinal, tenant, agent, action, ruling)
SELECT run, ordinal, tenant, agent, action, ruling
FROM unnest($1::text[], $2::bigint[], $3::text[], $4::bytea[])
    WITH ORDINALITY AS new (run, ordinal, action, ruling, place)
JOIN runs ON runs.id = run AND agent IS NOT NULL ORDER BY place FOR KEY SHARE OF runs
ON CONFLICT DO NOTHING
"""


class VerdictFilter(Struct, forbid_unknown_fields=True):
    action: Annotated[Action | None, Meta(description="`allow` gives only dry runs.")] = None
    agent: Label | None = None
    limit: Limit = 50
    after: After = None


def at_the_door(event: Event[Raw], fact: Fact) -> Iterator[Ruling]:
    """What the guardrail made of a task, which its acceptance records."""
    if not isinstance(fact, RunAccepted) or fact.origin or fact.parent:
        return
    if fact.redacted or fact.dry_run:
        action: Action = "redact" if fact.redacted else "allow"
        yield _ruling(event, GuardRuled("input", action, "", "", fact.redacted, fact.dry_run))


def in_the_run(appended: Appended) -> Iterator[Ruling]:
    """Those beside an acceptance are a past that was copied, and were listed with their own run."""
    for event in appended.events:
        if event.type == events.RUN_ACCEPTED:
            return
        if event.type == events.GUARD_RULED and 0 < event.ordinal < 2**63:
            try:
                fact = msgspec.json.decode(event.data, type=GuardRuled)
            except (ValueError, RecursionError):
                continue  # A runner's forgery.
            yield _ruling(event, fact)


def _ruling(event: Event[Raw], fact: GuardRuled) -> Ruling:
    """Without the placeholders, which hold real values, and of a bounded size."""

    def cut(*names: str) -> tuple[str, ...]:
        return tuple(name[:_LONGEST_NAME] for name in names[:_MOST_NAMES])

    tried = tuple(
        DryRun(one.policy[:_LONGEST_NAME], one.rule[:_LONGEST_NAME], one.action, cut(*one.findings))
        for one in fact.dry_run[:_MOST_NAMES]
    )
    policy, rule = cut(fact.policy, fact.rule)
    head = event.run, event.ordinal, event.time, "", fact.stage, fact.action
    return Ruling(*head, policy, rule, cut(*fact.findings), tried)


async def add(db: Connection, rulings: Sequence[Ruling]) -> None:
    rows = ((one.run_id, one.ordinal, one.action, msgspec.json.encode(one)) for one in rulings)
    await db.execute(_ADD, *zip(*rows, strict=True))


async def list_verdicts(pool: Pool, tenant: str, wanted: VerdictFilter) -> RulingList:
    where = Conditions(tenant=tenant, action=wanted.action, agent=wanted.agent)
    if (after := wanted.after) is not None:
        if not (after.isascii() and after.isdigit() and len(after) < 19):
            raise RequestError("`after` is not the `next` of an earlier page.")
        where.require("seq < {}", int(after))
    rows = await fetch_as_planned_for(
        pool,
        f"SELECT seq, agent, ruling FROM verdicts WHERE {' AND '.join(where.clauses)}"
        f" ORDER BY seq DESC LIMIT {wanted.limit + 1}",
        where.values,
    )
    found = [
        msgspec.structs.replace(msgspec.json.decode(ruling, type=Ruling), agent=agent)
        for _, agent, ruling in rows[: wanted.limit]
    ]
    return RulingList(found, str(rows[-2]["seq"]) if len(rows) > wanted.limit else None)
