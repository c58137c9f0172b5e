"""The guardrail as a service on the bus."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from traceback import format_tb

from tailrace.bus.calls import serve
from tailrace.bus.connection import Bus
from tailrace.bus.remote import CHECK
from tailrace.config import Settings
from tailrace.guards import DefaultGuardrail
from tailrace.ports import Guardrail
from tailrace_schemas.checks import Check, Verdict

log = logging.getLogger("tailrace.guardrail")


@asynccontextmanager
async def running(settings: Settings, bus: Bus) -> AsyncIterator[None]:
    """Answer checks until exit."""
    guardrail = DefaultGuardrail(settings.guards)

    async def answer(checks: list[Check]) -> list[Verdict]:
        # One reply carries them all, so a task for each would finish no sooner.
        return [await _or_blocked(guardrail, check) for check in checks]

    async with serve(bus, CHECK, answer):
        yield


async def _or_blocked(guardrail: Guardrail, check: Check) -> Verdict:
    try:
        return await guardrail.check(check)
    except Exception as error:
        # The exception's message may quote the text, so it is neither logged nor returned.
        reason = f"a guard failed with {type(error).__name__}"
        where = "".join(format_tb(error.__traceback__))
        log.error("%s, for %s/%s\n%s", reason, check.tenant, check.agent, where)
        return Verdict("block", reason=reason)
