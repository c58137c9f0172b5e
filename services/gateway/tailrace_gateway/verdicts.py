"""The index of guards' verdicts. A row goes with its run, whether that is reaped or erased."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated, get_args

import msgspec
from msgspec import Meta, Raw, Struct

from tailrace.bus.feed import Appended
from tailrace.door import ruling
from tailrace.errors import RequestError, Unavailable
from tailrace.ports import Guardrail
from tailrace.postgres import Connection, Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.listing import After, Conditions, Limit, first_rows
from tailrace_schemas import events
from tailrace_schemas.checks import Action, Check, DryRun, Verdict
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, GuardRuled, RunAccepted
from tailrace_schemas.oversight import Ruling, RulingList
from tailrace_schemas.task import Label

BLOCKED_TASKS_KEPT = 1000
"""For each tenant. They have no run to go with, and they name no user."""

_PATIENCE_SECONDS = 2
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
_ADD_BLOCKED = """
WITH oldest AS (
    DELETE FROM verdicts WHERE tenant = $1 AND run IS NULL AND seq <= (
        SELECT seq FROM verdicts WHERE tenant = $1 AND run IS NULL
        ORDER BY seq DESC OFFSET $4 LIMIT 1
    )
)
INSERT INTO verdicts (tenant, agent, action, ruling) VALUES ($1, $2, 'block', $3)
"""


class VerdictFilter(Struct, forbid_unknown_fields=True):
    action: Annotated[Action | None, Meta(description="`allow` gives only dry runs.")] = None
    agent: Label | None = None
    limit: Limit = 50
    after: After = None


class Doorkeeper:
    """The guardrail as intake asks it. A task that it blocks leaves no journal to index."""

    def __init__(self, guardrail: Guardrail, pool: Pool) -> None:
        self._guardrail = guardrail
        self._pool = pool

    async def check(self, check: Check) -> Verdict:
        verdict = await self._guardrail.check(check)
        if verdict.action in ("block", "ask"):  # There is nobody to ask at the door.
            fact = msgspec.structs.replace(ruling(check.stage, verdict), action="block")
            noted = msgspec.json.encode(_ruling(None, 0, SYSTEM_CLOCK.now(), fact))
            # Its sender must hear of the block even if the list cannot.
            with suppress(Unavailable, TimeoutError), reachable():
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._pool.execute(
                        _ADD_BLOCKED, check.tenant, check.agent, noted, BLOCKED_TASKS_KEPT - 1
                    )
        return verdict


def at_the_door(event: Event[Raw], fact: Fact) -> Iterator[Ruling]:
    """What the guardrail made of a task, which its acceptance records."""
    if not isinstance(fact, RunAccepted) or fact.origin or fact.parent:
        return
    if fact.redacted or fact.dry_run:
        action: Action = "redact" if fact.redacted else "allow"
        ruled = GuardRuled("input", action, "", "", fact.redacted, fact.dry_run)
        yield _ruling(event.run, event.ordinal, event.time, ruled)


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
            yield _ruling(event.run, event.ordinal, event.time, fact)


def _ruling(run: str | None, ordinal: int, time: datetime, fact: GuardRuled) -> Ruling:
    """Without the placeholders, which hold real values, and of a bounded size."""

    def cut(*names: str) -> tuple[str, ...]:
        return tuple(name[:_LONGEST_NAME] for name in names[:_MOST_NAMES])

    tried = tuple(
        DryRun(one.policy[:_LONGEST_NAME], one.rule[:_LONGEST_NAME], one.action, cut(*one.findings))
        for one in fact.dry_run[:_MOST_NAMES]
    )
    policy, rule = cut(fact.policy, fact.rule)
    head = run, ordinal, time, "", fact.stage, fact.action
    return Ruling(*head, policy, rule, cut(*fact.findings), tried)


async def add(db: Connection, rulings: Sequence[Ruling]) -> None:
    rows = ((one.run_id, one.ordinal, one.action, msgspec.json.encode(one)) for one in rulings)
    await db.execute(_ADD, *zip(*rows, strict=True))


async def erase(pool: Pool, tenant: str, user: str | None) -> None:
    if user is None:
        await pool.execute("DELETE FROM verdicts WHERE tenant = $1 AND run IS NULL", tenant)


async def list_verdicts(pool: Pool, tenant: str, wanted: VerdictFilter) -> RulingList:
    where = Conditions()
    where.require_key(tenant, wanted.agent)
    if (after := wanted.after) is not None:
        if not (after.isascii() and after.isdigit() and len(after) < 19):
            raise RequestError("`after` is not the `next` of an earlier page.")
        where.require("seq < {}", int(after))
    actions = [wanted.action] if wanted.action else get_args(Action.__value__)
    select, shelves = (
        "SELECT seq, agent, ruling FROM verdicts",
        [f"action = '{a}'" for a in actions],
    )
    rows = await first_rows(pool, select, where, shelves, "seq DESC", wanted.limit + 1)
    found = [
        msgspec.structs.replace(msgspec.json.decode(stored, type=Ruling), agent=agent)
        for _, agent, stored in rows[: wanted.limit]
    ]
    return RulingList(found, str(rows[-2]["seq"]) if len(rows) > wanted.limit else None)
