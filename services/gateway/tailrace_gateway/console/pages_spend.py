"""What was spent, day by day, and how much of each budget is gone."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from itertools import accumulate
from typing import Self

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
    """A report costs the ledger a pass over its days, so the chart's serves all that it can."""

    def __init__(self, visit: Visit, days: list[date], charted: UsageReport, by: str) -> None:
        self._visit = visit
        self._first, self.today = days[0], days[-1]
        self.charted = [_amount(row, by) for row in charted.rows]
        self._whole = {"tenant": self._of_tenant(self.charted)}
        if not charted.unlisted:
            self._whole[by] = self.charted
        self._known: dict[tuple[str, date, str | None], list[UsageRow]] = {}

    def _of_tenant(self, amounts: list[Amount]) -> list[Amount]:
        days = _summed((each.day, each) for each in amounts).values()
        return [each._replace(name=self._visit.caller.tenant) for each in days]

    async def since(self, first: date, scope: str, daily_of: str | None = None) -> list[Amount]:
        """A name may have several amounts. That of `daily_of` has one for each day."""
        if scope in self._whole and first >= self._first:
            return [each for each in self._whole[scope] if each.day >= first]
        by = scope if daily_of is None else f"day,{scope}"
        user = daily_of if scope == "user" else None
        if (key := (by, first, user)) not in self._known:
            self._known[key] = (await _report(self._visit, by, first, self.today, user=user)).rows
        return [_amount(row, scope) for row in self._known[key]]


async def _report(visit: Visit, by: str, first: date, last: date, **more: object) -> UsageReport:
    return await visit.ask(
        UsageReport, "GET /v1/usage", by=by, **{"from": first, "to": last}, **more
    )


@dataclass
class Total:
    spent_usd: Decimal
    estimated_usd: Decimal
    calls: int
    input_tokens: int
    output_tokens: int

    @classmethod
    def of(cls, rows: list[UsageRow]) -> Self:
        return cls(
            sum((Decimal(row.spent_usd) for row in rows), Decimal()),
            sum((Decimal(row.estimated_usd) for row in rows), Decimal()),
            sum(row.calls for row in rows),
            sum(row.input_tokens for row in rows),
            sum(row.output_tokens for row in rows),
        )


def _summed[Key](amounts: Iterable[tuple[Key, Amount]]) -> dict[Key, Amount]:
    groups = defaultdict[Key, list[Amount]](list)
    for key, each in amounts:
        groups[key].append(each)
    return {
        key: group[0]._replace(
            spent=sum((each.spent for each in group), Decimal()),
            estimated=sum((each.estimated for each in group), Decimal()),
        )
        for key, group in groups.items()
    }


def _start_of(budget: BudgetStatus, today: date) -> date:
    return today if budget.per == "day" else today.replace(day=1)


def _amount(row: UsageRow, by: str) -> Amount:
    name = getattr(row, by)
    return Amount(row.day or date.min, name, Decimal(row.spent_usd), Decimal(row.estimated_usd))


async def spend(visit: Visit) -> View:
    by = asked if (asked := visit.asked("by")) in GROUPS else GROUPS[0]
    length, today = RANGES.get(visit.asked("days") or "", 30), SYSTEM_CLOCK.now().date()
    days = [today - timedelta(days=back) for back in reversed(range(length))]
    report, found = await asyncio.gather(
        _report(visit, f"day,{by}", days[0], today, top=_LISTED),
        if_allowed(visit.ask(BudgetList, "GET /v1/budgets")),
    )
    usage = _Usage(visit, days, report, by)
    by_name = defaultdict[str, list[UsageRow]](list)
    for row in report.rows:
        if (name := getattr(row, by)) is not None:
            by_name[name].append(row)
    totals = {name: Total.of(rows) for name, rows in by_name.items()}
    held = Decimal(report.held_usd)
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
        whole=Total.of(report.rows),
        held=held,
        chart=stacked(days, usage.charted, (today, held)),
        totals=sorted(totals.items(), key=lambda each: -each[1].spent_usd),
        unlisted=report.unlisted,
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
            found = await usage.since(_start_of(budget, usage.today), budget.scope)
            reports[kind] = _summed((each.name or "", each) for each in found)
        amounts = reports[kind]
        if budget.spent_usd is not None:
            own = amounts.get(budget.name or budget.tenant)
            spent, held = Decimal(budget.spent_usd), Decimal(budget.held_usd or 0)
            estimated = min(spent, own.estimated) if own else Decimal()
            uses.append(Use(budget, budget.name or budget.tenant, spent, estimated, held))
        else:  # The budget that each user has: those who are nearest to it.
            others = [(name, each) for name, each in amounts.items() if name not in named]
            nearest = sorted(others, key=lambda other: -other[1].spent)[:_USERS_SHOWN]
            uses += [Use(budget, name, one.spent, one.estimated, None) for name, one in nearest]
    return uses


async def _burn(usage: _Usage, use: Use, today: date) -> Chart:
    """The month so far: summed up for a monthly budget, and day by day for a daily one."""
    first, scope = today.replace(day=1), use.budget.scope
    month = [day for n in range(31) if (day := first + timedelta(days=n)).month == first.month]
    found = await usage.since(first, scope, daily_of=use.name)
    own, days = _summed((a.day, a) for a in found if a.name == use.name), month[: today.day]
    each_day = [own.get(day, Amount(day, use.name, Decimal(), Decimal())) for day in days]
    series = [[each.spent for each in each_day], [each.estimated for each in each_day]]
    if use.budget.per == "month":
        series = [list(accumulate(each)) for each in series]
    amounts = (Amount(day, use.name, *usd) for day, *usd in zip(days, *series, strict=True))
    return stacked(month, amounts, (today, use.held or Decimal()), Decimal(use.budget.usd))


PAGES = [Page("GET", "/spend", spend)]
