"""The guardrail as a service on the bus."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from traceback import format_tb
from typing import get_args

from tailrace.bus.calls import each, serve
from tailrace.bus.connection import Bus
from tailrace.bus.remote import CHECK
from tailrace.config import GuardConfig, Settings
from tailrace.errors import RequestError
from tailrace.guards import DefaultGuardrail, calls, scan
from tailrace.guards.builtin import INLINE_BYTES
from tailrace.ports import Guardrail
from tailrace.postgres import open_schema
from tailrace.tasks import background, until_available
from tailrace_guardrail.keeper import PolicyKeeper
from tailrace_guardrail.store import PolicyStore
from tailrace_schemas import subjects
from tailrace_schemas.checks import WAIVER_SECONDS, Check, ScanReport, ScanRequest, Stage, Verdict
from tailrace_schemas.errors import ErrorCode

log = logging.getLogger("tailrace.guardrail")

_ALLOW = Verdict("allow")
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
                serve(bus, CHECK, partial(_verdicts, guardrail, _waivers(settings.guards))),
                serve(bus, calls.SCAN, each(partial(_scanned, guardrail))),
                serve(bus, calls.POLICY_HISTORY, each(keeper.history)),
                serve(bus, calls.SET_POLICY, each(_outlasting_waivers(keeper.set))),
                serve(bus, calls.ROLL_BACK_POLICY, each(_outlasting_waivers(keeper.roll_back))),
            ):
                yield guardrail


def _waivers(config: GuardConfig) -> dict[str, Verdict]:
    """By the caller's release, since another may look for other secrets than this one does."""
    stages = get_args(Stage.__value__)
    fewest_bytes = min(getattr(config, f"max_{stage}_bytes") for stage in stages)
    return {version("tailrace"): Verdict("allow", waiver=min(INLINE_BYTES, fewest_bytes // 4))}


def _outlasting_waivers[Change, Changed](
    make: Callable[[Change], Awaitable[Changed]],
) -> Callable[[Change], Awaitable[Changed]]:
    """Once a change is answered, no runner goes by what held before it."""

    async def made(change: Change) -> Changed:
        changed = await make(change)
        await asyncio.sleep(WAIVER_SECONDS)
        return changed

    return made


async def _verdicts(
    guardrail: DefaultGuardrail, waivers: dict[str, Verdict], checks: list[Check]
) -> list[Verdict]:
    verdicts = await _judged(guardrail, checks)
    for at, check in enumerate(checks):
        if verdicts[at] == _ALLOW and not guardrail.policies.over(check.tenant):
            verdicts[at] = waivers.get(check.release, _ALLOW)
    return verdicts


async def _judged(guardrail: DefaultGuardrail, checks: list[Check]) -> list[Verdict]:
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
