"""Seeded histories, on the ledger and on a model that keeps no totals."""

import random
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import pytest

from tailrace.errors import NotFound
from tailrace_schemas.ledger import BudgetKey
from tailrace_schemas.money import to_usd
from tailrace_schemas.spending import Hold
from tests.ledger.books import Run, set_budget, totals

TENANTS = ("acme", "globex")
USERS = ("ann", "bob", "")
AGENTS = ("support", "billing")
PAYERS = [("tenant", ""), *(("user", u) for u in USERS), *(("agent", a) for a in AGENTS)]
PERIODS = ("day", "month")
CENT = 10**7


@dataclass
class Call:
    hold: Hold
    run: Run
    day: date
    held: int
    spent: int = 0
    open: bool = True


class Model:
    def __init__(self):
        self.calls = {}
        self.budgets = {}

    def reserve(self, hold, run, today):
        if hold.id in self.calls:
            return "granted"
        obstacles = {"refused"} if hold.run_spent + hold.amount > hold.run_ceiling else set()
        for scope, name in payers(hold):
            budget = self.budgets.get((hold.tenant, scope, name))
            if budget := budget or self.budgets.get((hold.tenant, scope, "")):
                ceiling, per = budget
                calls = [
                    call
                    for call in self.calls.values()
                    if call.hold.tenant == hold.tenant
                    and (scope, name) in payers(call.hold)
                    and period(call.day, per) == period(today, per)
                ]
                if sum(call.spent for call in calls) + hold.amount > ceiling:
                    obstacles.add("refused")
                if sum(call.spent + call.held for call in calls) + hold.amount > ceiling:
                    obstacles.add("wait")
        if not obstacles:
            self.calls[hold.id] = Call(hold, run, today, hold.amount)
        return min(obstacles, default="granted")

    def totals(self, tenant):
        calls = [call for call in self.calls.values() if call.hold.tenant == tenant]
        return to_usd(sum(c.spent for c in calls)), to_usd(sum(c.held for c in calls))


def payers(hold):
    return [("tenant", ""), ("agent", hold.agent), *([("user", hold.user)] if hold.user else [])]


def period(day, per):
    return day if per == "day" else day.replace(day=1)


@pytest.mark.parametrize("seed", range(4))
async def test_the_ledger_decides_as_the_model_does(ledger, new_run, clock, seed):
    rng, model = random.Random(seed), Model()
    asked, decisions = [], set()

    async def reserve():
        batch = rng.sample(asked, min(len(asked), 2))
        for _ in range(rng.randint(1, 5)):
            run = await new_run(*map(rng.choice, (TENANTS, USERS, AGENTS))).claim()
            hold = run.hold(to_usd(rng.randint(0, 9) * CENT), ceiling="0.08")
            asked.append((hold, run))
            batch.append((hold, run))
        grants = await ledger.reserve_all([hold for hold, _ in batch])
        expected = [model.reserve(hold, run, clock.now().date()) for hold, run in batch]
        assert [grant.decision for grant in grants] == expected
        decisions.update(expected)

    async def end_calls():
        open_calls = [call for call in model.calls.values() if call.open]
        for call in rng.sample(open_calls, len(open_calls) // 2):
            call.open, call.held = False, 0
            if rng.random() < 0.8:
                call.spent = rng.randint(0, 9) * CENT
                await call.run.charge(call.hold, to_usd(call.spent))
            else:
                asked.remove((call.hold, call.run))
                await call.run.claim("successor")
        await totals(ledger)
        clock.advance(minutes=1)
        await ledger.sweep()
        for tenant in TENANTS:
            assert await totals(ledger, tenant) == model.totals(tenant)

    async def change_budget():
        key = tenant, scope, name = rng.choice(TENANTS), *rng.choice(PAYERS)
        if rng.random() < 0.8:
            model.budgets[key] = ceiling, per = rng.randint(0, 40) * CENT, rng.choice(PERIODS)
            await set_budget(ledger, scope, to_usd(ceiling), name, tenant, per=per)
        else:
            model.budgets.pop(key, None)
            with suppress(NotFound):
                await ledger.remove_budget(BudgetKey(*key))

    async def pass_time():
        clock.advance(days=rng.choice((1, 1, 16, 45)))

    for step in rng.choices((reserve, end_calls, change_budget, pass_time), (8, 3, 4, 1), k=120):
        await step()
    assert decisions == {"granted", "wait", "refused"}
    assert (await ledger.verify()).mismatches == []
