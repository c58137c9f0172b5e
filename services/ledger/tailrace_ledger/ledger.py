"""The ledger as a plain class. Any number of them may share one database."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import date
from typing import NoReturn

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.config import Settings
from tailrace.errors import TailraceError, Unavailable
from tailrace.ports import Clock
from tailrace.postgres import Connection, Pool, lead, open_schema
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import background, until_available, until_beat
from tailrace_ledger import budgets, erasing
from tailrace_ledger.alerts import publish_alerts
from tailrace_ledger.metrics import HELD, held_in
from tailrace_ledger.reserving import Reservations
from tailrace_ledger.settling import Settler, catch_up, durable_cursors, hurry
from tailrace_ledger.shares import forget_shares
from tailrace_ledger.sweeping import sweep, sweep_tenant
from tailrace_ledger.usage import report_usage
from tailrace_ledger.verifying import verify
from tailrace_schemas.ledger import (
    BudgetChange,
    BudgetKey,
    BudgetList,
    BudgetQuery,
    BudgetStatus,
    UsageQuery,
    UsageReport,
    Verification,
)
from tailrace_schemas.spending import Charge, Grant, Hold

log = logging.getLogger("tailrace.ledger")

_SCHEMA = "ledger"
_CHORE_SECONDS = 2


class Ledger:
    """A BudgetPolicy over every budget of a deployment, with its reports. See `open_ledger`."""

    def __init__(self, bus: Bus, pool: Pool, clock: Clock) -> None:
        self._bus = bus
        self._pool = pool
        self._clock = clock
        self._reservations = Reservations(pool, clock)
        self._verifying = asyncio.Lock()

    async def reserve(self, hold: Hold) -> Grant:
        [answer] = await self.reserve_all([hold])
        if isinstance(answer, TailraceError):
            raise answer
        return answer

    async def reserve_all(self, holds: Sequence[Hold]) -> list[Grant | TailraceError]:
        answers = await self._reservations.reserve(holds)
        if any(isinstance(answer, Grant) and answer.decision == "wait" for answer in answers):
            await hurry(self._bus)
        return answers

    def settle(self, charge: Charge) -> None:
        """Nothing to do: the leader reads the charge from the journal."""

    async def settled(self) -> dict[int, int]:
        """For each partition of the journal, the position up to which it may be deleted."""
        return await durable_cursors(self._pool)

    async def usage(self, query: UsageQuery) -> UsageReport:
        """Includes every charge that was journaled before the call."""
        await catch_up(self._bus, self._pool)
        return await report_usage(self._pool, query)

    async def list_budgets(self, query: BudgetQuery) -> BudgetList:
        await catch_up(self._bus, self._pool)
        return await budgets.list_budgets(self._pool, query.tenant, self._today())

    async def set_budget(self, change: BudgetChange) -> BudgetStatus:
        return await budgets.set_budget(self._pool, change, self._today())

    async def remove_budget(self, key: BudgetKey) -> BudgetKey:
        await budgets.remove_budget(self._pool, key, self._today())
        return key

    async def erase(self, tenant: str, user: str | None) -> int:
        """Once the user's runs are settled and their journals gone. None is every user."""
        entries = await erasing.erase(self._pool, tenant, user)
        await sweep_tenant(self._pool, JetStreamJournal(self._bus), tenant, self._clock.now())
        return entries

    async def verify(self) -> Verification:
        async with self._verifying:  # Each keeps a connection for long, and reserving needs one.
            await catch_up(self._bus, self._pool)
            return await verify(self._pool, self._bus, self._today())

    async def sweep(self) -> None:
        journal, now = JetStreamJournal(self._bus), self._clock.now()
        await sweep(self._pool, journal, now)
        await forget_shares(self._pool, journal, now)

    async def publish_alerts(self) -> None:
        await publish_alerts(self._pool, self._bus)

    async def lead(self, db: Connection) -> None:
        """The work that one replica does for all."""
        async with background(_repeat(self.sweep), _repeat(self.publish_alerts)):
            with HELD.read_by(lambda: held_in(self._pool)):
                await Settler(self._bus, db).run()

    def _today(self) -> date:
        return self._clock.now().date()


async def _repeat(chore: Callable[[], Awaitable[None]]) -> NoReturn:
    while True:
        await asyncio.sleep(until_beat(_CHORE_SECONDS))
        try:
            await chore()
        except Unavailable as error:
            log.info("Will %s later: %s", chore.__name__, error)


@asynccontextmanager
async def open_ledger(
    settings: Settings, bus: Bus, clock: Clock = SYSTEM_CLOCK
) -> AsyncIterator[Ledger]:
    """A ledger with the configured budgets in force. `clock` must tell the time in UTC."""
    async with open_schema(settings, _SCHEMA, "tailrace_ledger") as pool:
        today = clock.now().date()
        await until_available(lambda: budgets.configure(pool, settings.tenants, today))
        ledger = Ledger(bus, pool, clock)
        async with background(lead(settings, _SCHEMA, ledger.lead)):
            yield ledger
