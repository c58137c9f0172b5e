"""Budgets: those of the configuration, and those set through the API, which override them."""

import json
from collections.abc import Iterator, Mapping
from datetime import date
from typing import NamedTuple

import asyncpg
from msgspec import ValidationError, convert

from tailrace.config import PeriodBudget, TenantConfig
from tailrace.errors import NotFound, RequestError
from tailrace.postgres import Pool, reachable
from tailrace_schemas import names
from tailrace_schemas.ledger import BudgetChange, BudgetKey, BudgetList, BudgetStatus
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.task import Label

# As JSON, which still fits when a newer release has given the table another column.
# Holds the tenant's lock, and so pauses its reservations, while it sums the month's daily totals.
_CHANGE = """
    SELECT change_budgets(ARRAY(SELECT b FROM json_populate_recordset(NULL::budgets, $1) b), $2)
"""
_STATUS = """
    SELECT DISTINCT ON (b.tenant, b.scope, b.name) b.*, a.spent, a.held
    FROM budgets b LEFT JOIN balances a
        ON (a.tenant, a.scope, a.name, a.starts)
         = (b.tenant, b.scope, b.name, period_start(b.per, $1))
    WHERE {condition} ORDER BY b.tenant, b.scope, b.name, b.source
"""


class _Row(NamedTuple):
    """A row of `budgets`. Without a ceiling, it asks for that row's removal."""

    tenant: str
    scope: str
    name: str
    source: str
    ceiling: int | None = None
    per: str | None = None
    alerts: list[int] | None = None


def _encoded(rows: list[_Row]) -> str:
    return json.dumps([row._asdict() for row in rows])


def describe(key: BudgetKey) -> str:
    if key.scope == "tenant":
        return f"tenant {key.tenant!r}"
    return f"{key.scope} {key.name!r}" if key.name else "each user"


async def configure(pool: Pool, tenants: Mapping[str, TenantConfig], today: date) -> None:
    """Make the configured budgets exactly these, touching only those that differ."""
    wanted = {row[:4]: row for row in _configured(tenants)}
    with reachable():
        async with pool.acquire() as db, db.transaction():
            await db.execute("SELECT pg_advisory_xact_lock(hashtext('configure ledger'))")
            rows = await db.fetch(
                f"SELECT {', '.join(_Row._fields)} FROM budgets WHERE source = 'config'"
            )
            stored = {row[:4]: _Row(*row) for row in rows}
            changes = [row for key, row in wanted.items() if stored.get(key) != row]
            changes += [_Row(*key) for key in stored.keys() - wanted.keys()]
            await db.execute(_CHANGE, _encoded(changes), today)


def _configured(tenants: Mapping[str, TenantConfig]) -> Iterator[_Row]:
    for tenant, config in tenants.items():
        budgets = {("tenant", ""): config.budget, ("user", ""): config.user_budget}
        budgets |= {("agent", name): each for name, each in config.agent_budgets.items() if name}
        for (scope, name), budget in budgets.items():
            if budget is not None:
                yield _Row(tenant, scope, name, "config", *_terms(budget))


def _terms(budget: PeriodBudget) -> tuple[int, str, list[int]]:
    return to_nanos(budget.usd), budget.per, sorted(set(budget.alerts))


async def set_budget(pool: Pool, change: BudgetChange, today: date) -> BudgetStatus:
    new = change.budget
    key = _checked(BudgetKey(change.tenant, new.scope, new.name))
    given = {k: v for k, v in (("per", new.per), ("alerts", new.alerts)) if v is not None}
    if new.scope != "run":
        terms = _terms(PeriodBudget.model_validate({"usd": new.usd, **given}))
        row = _Row(key.tenant, key.scope, key.name, "api", *terms)
    elif given:
        raise RequestError("A run's budget lasts as long as the run: give no `per` or `alerts`.")
    else:
        row = _Row(key.tenant, key.scope, key.name, "api", to_nanos(new.usd), None, [])
    status = _STATUS.format(condition="(b.tenant, b.scope, b.name) = ($2, $3, $4)")
    with reachable():
        async with pool.acquire() as db, db.transaction():
            await db.execute(_CHANGE, _encoded([row]), today)
            [found] = await db.fetch(status, today, *row[:3])
    return _status(found)


async def remove_budget(pool: Pool, key: BudgetKey, today: date) -> None:
    _checked(key)
    with reachable():
        removed = await pool.fetchval(
            _CHANGE, _encoded([_Row(key.tenant, key.scope, key.name, "api")]), today
        )
    if not removed:
        raise NotFound(
            f"No budget for {describe(key)} was set through the API. "
            "A configured one is removed in tailrace.toml."
        )


async def list_budgets(pool: Pool, tenant: str | None, today: date) -> BudgetList:
    with reachable():
        rows = await pool.fetch(
            _STATUS.format(condition="b.tenant = $2 OR $2 IS NULL"), today, tenant
        )
    return BudgetList([_status(row) for row in rows])


def _status(row: asyncpg.Record) -> BudgetStatus:
    has_balance = row["scope"] == "tenant" or (row["scope"] != "run" and row["name"] != "")
    return BudgetStatus(
        tenant=row["tenant"],
        scope=row["scope"],
        name=row["name"],
        usd=to_usd(row["ceiling"]),
        per=row["per"],
        alerts=tuple(row["alerts"]),
        source=row["source"],
        spent_usd=to_usd(int(row["spent"] or 0)) if has_balance else None,
        held_usd=to_usd(int(row["held"] or 0)) if has_balance else None,
    )


def _checked(key: BudgetKey) -> BudgetKey:
    if key.scope == "tenant" and key.name:
        raise RequestError("A tenant's budget takes no `name`.")
    if key.scope == "agent" and not names.AGENT.fullmatch(key.name):
        raise RequestError(f"An agent's budget needs the agent's name, not {key.name[:80]!r}.")
    if key.scope == "run" and not names.RUN.fullmatch(key.name):
        raise RequestError(f"A run's budget needs the run's id, not {key.name[:80]!r}.")
    if key.scope == "user" and key.name:
        try:
            convert(key.name, Label)
        except ValidationError:
            raise RequestError(
                "A user's name has at most 256 characters, and no control characters."
            ) from None
    return key
