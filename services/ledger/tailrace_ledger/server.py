"""The ledger's binding to the bus."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tailrace.bus import Bus, ledger_calls
from tailrace.bus.calls import each, serve
from tailrace.bus.remote import RESERVE, SETTLED
from tailrace.config import Settings
from tailrace.ports import Clock
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_ledger.ledger import Ledger, open_ledger


@asynccontextmanager
async def running(
    settings: Settings, bus: Bus, clock: Clock = SYSTEM_CLOCK
) -> AsyncIterator[Ledger]:
    """One replica of the service, which is answering once this is entered."""
    async with (
        open_ledger(settings, bus, clock) as ledger,
        serve(bus, RESERVE, ledger.reserve_all),
        serve(bus, SETTLED, each(lambda _: ledger.settled())),
        serve(bus, ledger_calls.USAGE, each(ledger.usage)),
        serve(bus, ledger_calls.LIST_BUDGETS, each(ledger.list_budgets)),
        serve(bus, ledger_calls.SET_BUDGET, each(ledger.set_budget)),
        serve(bus, ledger_calls.REMOVE_BUDGET, each(ledger.remove_budget)),
        serve(bus, ledger_calls.ERASE, each(lambda asked: ledger.erase(asked.tenant, asked.user))),
        serve(bus, ledger_calls.VERIFY, each(lambda _: ledger.verify())),
    ):
        yield ledger
