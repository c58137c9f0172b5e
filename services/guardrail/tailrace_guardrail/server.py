"""The guardrail as a service on the bus."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from traceback import format_tb

from tailrace.bus.calls import each, serve
from tailrace.bus.connection import Bus
from tailrace.bus.remote import CHECK
from tailrace.config import Settings
from tailrace.errors import RequestError
from tailrace.guards import DefaultGuardrail, calls, scan
from tailrace.ports import Guardrail
from tailrace.postgres import open_schema
from tailrace.tasks import background, until_available
from tailrace_guardrail.keeper import PolicyKeeper
from tailrace_guardrail.store import PolicyStore
from tailrace_schemas import subjects
from tailrace_schemas.checks import Check, ScanReport, ScanRequest, Verdict
from tailrace_schemas.errors import ErrorCode

log = logging.getLogger("tailrace.guardrail")

_CHANGED = subjects.changed("policies")
_SCANNING = ThreadPoolExecutor(2, "scan")
"""Apart from the threads of checks, which runs wait for."""


@asynccontextmanager
async def running(settings: Settings, bus: Bus) -> AsyncIterator[DefaultGuardrail]:
    """One replica. It answers no check before it has loaded the policies."""
    guardrail = await asyncio.to_thread(DefaultGuardrail, settings.guards, settings.tenants)
    async with open_schema(settings, "guardrail", "tailrace_guardrail") as pool:
        keeper = PolicyKeeper(PolicyStore(pool), guardrail.policies, partial(bus.publish, _CHANGED))
        async with bus.subscribed(_CHANGED, keeper.hint):
            await until_available(keeper.reload)
            async with (
                background(keeper.follow()),
                serve(bus, CHECK, partial(_verdicts, guardrail)),
                serve(bus, calls.SCAN, each(partial(_scanned, guardrail))),
                serve(bus, calls.POLICY_HISTORY, each(keeper.history)),
                serve(bus, calls.SET_POLICY, each(keeper.set)),
                serve(bus, calls.ROLL_BACK_POLICY, each(keeper.roll_back)),
            ):
                yield guardrail


async def _verdicts(guardrail: DefaultGuardrail, checks: list[Check]) -> list[Verdict]:
    if any(guardrail.policies.over(check.tenant) for check in checks):
        # Rules may wait, and the reply must not take the sum of their timeouts.
        return await asyncio.gather(*(_or_blocked(guardrail, check) for check in checks))
    return [await _or_blocked(guardrail, check) for check in checks]


async def _or_blocked(guardrail: Guardrail, check: Check) -> Verdict:
    try:
        return await guardrail.check(check)
    except Exception as error:
        # The exception's message may quote the text, so it is neither logged nor returned.
        reason = f"a guard failed with {type(error).__name__}"
        where = "".join(format_tb(error.__traceback__))
        log.error("%s, for %s/%s\n%s", reason, check.tenant, check.agent, where)
        return Verdict("block", reason=reason)


async def _scanned(guardrail: DefaultGuardrail, request: ScanRequest) -> ScanReport:
    names, deadline = guardrail.policies.equipment.names, time.monotonic() + calls.SCAN_SECONDS
    try:
        scanning = _SCANNING.submit(scan, request.text, names, deadline)
        return ScanReport(await asyncio.wrap_future(scanning))
    except TimeoutError:
        raise RequestError(
            f"The model could not read the text within {calls.SCAN_SECONDS} s. Send it in parts.",
            code=ErrorCode.TOO_LARGE,
        ) from None
