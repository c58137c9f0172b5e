"""Runs that hold and charge as a runner's would, without a runner."""

from datetime import UTC, datetime, timedelta
from itertools import count

from tailrace.bus.extent import new_service_journal
from tailrace.bus.journal import JetStreamJournal
from tailrace_schemas.conversation import Reply, Usage
from tailrace_schemas.events import Event, type_of
from tailrace_schemas.facts import ModelReplied, ModelRequested, RunClaimed
from tailrace_schemas.ledger import BudgetChange, BudgetQuery, NewBudget, UsageQuery
from tailrace_schemas.money import to_nanos, to_usd
from tailrace_schemas.spending import Charge, Held, Hold

USAGE = Usage(100, 20, 30, 5)

_serial = count()


class Clock:
    def __init__(self):
        self.time = datetime(2030, 3, 15, 12, tzinfo=UTC)

    def now(self):
        return self.time

    def advance(self, **interval):
        self.time += timedelta(**interval)


class Run:
    def __init__(self, bus, clock, tenant="acme", user="ann", agent="support", version="v1"):
        self.bus = bus
        self.journal = JetStreamJournal(bus)
        self.clock = clock
        self.id = new_service_journal(bus)  # It has no acceptance.
        self.tenant, self.user, self.agent, self.version = tenant, user, agent, version
        self.writer = "first"
        self.position = self.ordinal = 0

    def hold(self, usd, *, spent="0", ceiling="1000"):
        return Hold(
            f"{self.id}.{next(_serial)}",
            self.tenant,
            self.user,
            self.agent,
            self.id,
            to_nanos(usd),
            to_nanos(spent),
            to_nanos(ceiling),
            self.writer,
            self.position,
        )

    async def append(self, *facts):
        events = []
        for fact in facts:
            self.ordinal += 1
            events.append(
                Event(
                    id=f"{self.id}.{self.ordinal}",
                    source="/test",
                    type=type_of(fact),
                    time=self.clock.now(),
                    tenant=self.tenant,
                    user=self.user,
                    run=self.id,
                    agent=self.agent,
                    agentversion=self.version,
                    traceparent="",
                    ordinal=self.ordinal,
                    writer=self.writer,
                    claim=1,
                    data=fact,
                )
            )
        self.position = await self.journal.append(events, self.position)

    async def claim(self, writer="first"):
        self.writer = writer
        await self.append(RunClaimed("runner", 1, 1, self.version, 60))
        return self

    async def request(self, hold):
        await self.append(ModelRequested(1, Held(hold.id, to_usd(hold.amount), "model", "small")))

    async def charge(self, hold, usd, *, item="small", usage=USAGE, estimated=False):
        charge = Charge(hold.id, usd, "model", item, usage, estimated)
        await self.append(ModelReplied(Reply("end", "Hello."), 1, charge))

    async def erase(self):
        stream, subject = self.journal.locate(self.tenant, self.id)
        await self.bus.api(f"STREAM.PURGE.{stream}", {"filter": subject})

    async def spend(self, ledger, usd, **details):
        """Make one call, and return its hold once it is settled."""
        hold = self.hold(usd)
        assert await decide(ledger, hold) == "granted"
        await self.charge(hold, usd, **details)
        await totals(ledger)
        return hold


async def decide(policy, hold):
    return (await policy.reserve(hold)).decision


async def totals(ledger, tenant="acme"):
    """Spent and held, with all that is journaled settled."""
    report = await ledger.usage(UsageQuery(tenant))
    return report.spent_usd, report.held_usd


async def set_budget(ledger, scope, usd, name="", tenant="acme", **terms):
    return await ledger.set_budget(BudgetChange(tenant, NewBudget(scope, usd, name, **terms)))


async def budgets(ledger, tenant="acme"):
    return (await ledger.list_budgets(BudgetQuery(tenant))).budgets
