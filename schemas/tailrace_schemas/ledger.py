"""Budgets, usage reports and alerts, as the API and the bus carry them."""

from datetime import date, datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tailrace_schemas.money import Usd

BUDGET_ALERT = "tailrace.budget.alert.v1"

MAX_USAGE_ROWS = 100_000
MAX_MISMATCHES = 100

type Scope = Literal["tenant", "agent", "user", "run"]
type Period = Literal["day", "month"]
type Dimension = Literal["tenant", "user", "agent", "version", "model", "kind", "day"]

Percent = Annotated[int, Meta(gt=0, le=100)]


class BudgetKey(Struct, frozen=True):
    tenant: str
    scope: Scope
    name: str = ""
    """The agent, user or run. Empty for the tenant, and for the budget that each user has."""


class NewBudget(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Overrides the configured budget until it is removed."""

    scope: Scope
    usd: Usd
    name: str = ""
    """The agent, user or run. Empty for the tenant, and for the budget that each user has."""
    per: Period | None = None
    """A month if absent. A run's budget has no period."""
    alerts: Annotated[tuple[Percent, ...], Meta(max_length=100)] | None = None
    """Percentages; 50, 80 and 100 if absent. A run's budget has no alerts."""


class BudgetChange(Struct, frozen=True):
    tenant: str
    budget: NewBudget


class BudgetStatus(Struct, frozen=True):
    tenant: str
    scope: Scope
    name: str
    usd: Usd
    per: Period | None
    alerts: tuple[int, ...]
    source: Literal["api", "config"]
    spent_usd: Usd | None
    """In the current period. Null for a run, and for the budget that each user has."""
    held_usd: Usd | None


class BudgetQuery(Struct, frozen=True):
    tenant: str | None
    """None asks for every tenant's."""


class BudgetList(Struct, frozen=True):
    budgets: list[BudgetStatus]


class UsageQuery(Struct, frozen=True):
    tenant: str | None
    """None asks for every tenant's."""
    by: tuple[Dimension, ...] = ()
    first_day: date | None = None
    last_day: date | None = None
    user: str | None = None
    """Only this user's share."""
    top: int | None = None
    """Only so many names, those that spent most, have rows. The rest share rows with no name."""


class Spend(Struct, frozen=True):
    spent_usd: Usd
    estimated_usd: Usd
    """The part of `spent_usd` for calls whose true cost was never learnt."""
    calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


class UsageRow(Spend, frozen=True, omit_defaults=True):
    """Of the fields from `tenant` on, it has those that the report is grouped by."""

    tenant: str | None = None
    user: str | None = None
    agent: str | None = None
    version: str | None = None
    model: str | None = None
    """For a tool's cost, the tool."""
    kind: str | None = None
    day: date | None = None


class UsageReport(Spend, frozen=True):
    held_usd: Usd
    """Set aside for calls that have not ended."""
    rows: list[UsageRow]
    unlisted: int = 0
    """How many names `top` left out."""


class VerifyQuery(Struct, frozen=True):
    """Verification always covers the whole ledger."""


class Mismatch(Struct, frozen=True):
    kind: Literal["total", "balance", "missing_entry", "extra_entry", "wrong_entry"]
    tenant: str
    detail: str


class Verification(Struct, frozen=True):
    ok: bool
    entries: int
    charges: int
    """Found in the journals that are still retained, and compared with their entries."""
    mismatches: list[Mismatch]
    """At most 100 of each comparison."""


class BudgetAlert(Struct, frozen=True):
    scope: Scope
    name: str
    percent: int
    usd: Usd
    per: Period
    period_start: date
    spent_usd: Usd
    refused: bool
    """Raised because a call was refused, which counts as reaching the whole budget."""


class AlertEvent(Struct, frozen=True):
    """A CloudEvent. Its id is the same on every delivery."""

    id: str
    time: datetime
    tenant: str
    data: BudgetAlert
    source: str = "/tailrace/ledger"
    type: str = BUDGET_ALERT
    specversion: str = "1.0"
