"""The guardrail and the ledger, as ports that reach their services over the bus."""

from dataclasses import replace

from tailrace.bus.calls import Caller, Method
from tailrace.bus.connection import Bus
from tailrace_schemas.checks import Check, Verdict
from tailrace_schemas.spending import Charge, Grant, Hold

CHECK = Method("guardrail", "check", Check, Verdict)
RESERVE = Method("ledger", "reserve", Hold, Grant)
SETTLED = Method("ledger", "settled", int, dict[int, int])
"""How far the ledger has settled each journal partition. The question is ignored."""


class RemoteGuardrail:
    def __init__(self, bus: Bus) -> None:
        # Longer than the rules may take, or a slow check would be asked again for ever.
        timeout = CHECK.timeout + bus.settings.guards.timeout
        self._check = Caller(bus, replace(CHECK, timeout=timeout))

    async def check(self, check: Check) -> Verdict:
        return await self._check(check)


class RemoteBudget:
    def __init__(self, bus: Bus) -> None:
        self._reserve = Caller(bus, RESERVE)

    async def reserve(self, hold: Hold) -> Grant:
        return await self._reserve(hold)

    def settle(self, charge: Charge) -> None:
        """Nothing to send: the ledger reads the charge from the journal."""
