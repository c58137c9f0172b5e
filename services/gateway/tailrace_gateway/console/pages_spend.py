"""What was spent, day by day, and how much of each budget is gone."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from itertools import accumulate

from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.console.charts import Amount, Bar, Chart, meter, stacked
from tailrace_gateway.console.visit import Page, View, Visit, if_allowed, view
from tailrace_schemas.ledger import BudgetList, BudgetStatus, UsageReport, UsageRow

GROUPS = "agent", "model", "user"
RANGES = {"7": 7, "30": 30, "90": 90}

_LISTED = 50
_USERS_SHOWN = 5


@dataclass
class Use:
    """Of one budget, in its present period."""

    budget: BudgetStatus
    name: str
    spent: Decimal
    estimated: Decimal
    held: Decimal | None
    """None if it is not known."""

    @property
    def bars(self) -> list[Bar]:
        parts = self.spent - self.estimated, self.estimated, self.held or Decimal()
        return meter(Decimal(self.budget.usd), *parts)

    @property
    def percent(self) -> int:
        return int(100 * self.spent / limit) if (limit := Decimal(self.budget.usd)) else 100


class _Usage:
    """Asks for each report once, however many budgets need it."""

    def __init__(self, visit: Visit, today: date) -> None:
        self._visit = visit
        self._today = today
        self._known: dict[tuple[str, date], UsageReport] = {}

    async def since(self, first: date, by: str) -> UsageReport:
        if (by, first) not in self._known:
            days = {"from": first, "to": self._today}
            self._known[by, first] = await self._visit.ask(
                UsageReport, "GET /v1/usage", by=by, **days
            )
        return self._known[by, first]

    async def against(self, budget: BudgetStatus, by: str) -> UsageReport:
        return await self.since(_start_of(budget, self._today), by)


def _start_of(budget: BudgetStatus, today: date) -> date:
    return today if budget.per == "day" else today.replace(day=1)


def _amount(row: UsageRow, by: str) -> Amount:
    name = getattr(row, by, None) or ""
    return Amount(row.day or date.min, name, Decimal(row.spent_usd), Decimal(row.estimated_usd))


async def spend(visit: Visit) -> View:
    by = asked if (asked := visit.asked("by")) in GROUPS else GROUPS[0]
    length, today = RANGES.get(visit.asked("days") or "", 30), SYSTEM_CLOCK.now().date()
    days = [today - timedelta(days=back) for back in reversed(range(length))]
    usage = _Usage(visit, today)
    report, whole, found = await asyncio.gather(
        usage.since(days[0], f"day,{by}"),
        usage.since(days[0], by),
        if_allowed(visit.ask(BudgetList, "GET /v1/budgets")),
    )
    amounts = (_amount(row, by) for row in report.rows)
    budgets = [each for each in found.budgets if each.per] if found else []
    uses = sorted(await _uses(usage, budgets), key=lambda use: -use.percent)
    chosen = next((use for use in uses if _key(use) == visit.asked("budget")), None)
    chosen = chosen or next((use for use in uses if use.budget.scope == "tenant"), None)
    return view(
        "spend",
        by=by,
        groups=GROUPS,
        length=length,
        ranges=RANGES,
        report=report,
        chart=stacked(days, amounts, (today, Decimal(report.held_usd))),
        totals=sorted(whole.rows, key=lambda row: -Decimal(row.spent_usd))[:_LISTED],
        unlisted=max(0, len(whole.rows) - _LISTED),
        sees_budgets=found is not None,
        uses=[(_key(use), use) for use in uses[:_LISTED]],
        chosen=chosen,
        burn=chosen and await _burn(usage, chosen, today),
    )


def _key(use: Use) -> str:
    return f"{use.budget.scope}:{use.name}"


async def _uses(usage: _Usage, budgets: list[BudgetStatus]) -> list[Use]:
    named = {each.name for each in budgets if each.scope == "user"} | {""}
    reports: dict[tuple[str, str | None], dict[str, Amount]] = {}
    uses = []
    for budget in budgets:
        if (kind := (budget.scope, budget.per)) not in reports:
            rows = (await usage.against(budget, budget.scope)).rows
            reports[kind] = {each.name: each for each in (_amount(r, budget.scope) for r in rows)}
        amounts = reports[kind]
        if budget.spent_usd is not None:
            own = amounts.get(budget.name or budget.tenant)
            spent, held = Decimal(budget.spent_usd), Decimal(budget.held_usd or 0)
            estimated = min(spent, own.estimated) if own else Decimal()
            uses.append(Use(budget, budget.name or budget.tenant, spent, estimated, held))
        else:  # The budget that each user has: those who are nearest to it.
            others = [each for name, each in amounts.items() if name not in named]
            nearest = sorted(others, key=lambda each: -each.spent)[:_USERS_SHOWN]
            uses += [Use(budget, one.name, one.spent, one.estimated, None) for one in nearest]
    return uses


async def _burn(usage: _Usage, use: Use, today: date) -> Chart:
    """The month so far: summed up for a monthly budget, and day by day for a daily one."""
    first, scope = today.replace(day=1), use.budget.scope
    month = [day for n in range(31) if (day := first + timedelta(days=n)).month == first.month]
    spent: defaultdict[date, Decimal] = defaultdict(Decimal)
    estimated = spent.copy()
    for row in (await usage.since(first, f"day,{scope}")).rows:
        if (amount := _amount(row, scope)).name == use.name:
            spent[amount.day], estimated[amount.day] = amount.spent, amount.estimated
    days = month[: today.day]
    series = [[each[day] for day in days] for each in (spent, estimated)]
    if use.budget.per == "month":
        series = [list(accumulate(each)) for each in series]
    amounts = (Amount(day, use.name, *usd) for day, *usd in zip(days, *series, strict=True))
    return stacked(month, amounts, (today, use.held or Decimal()), Decimal(use.budget.usd))


PAGES = [Page("GET", "/spend", spend)]
