"""The guardrail, the ledger and the business keys, as ports that reach them over the bus."""

import re
from dataclasses import replace

import msgspec

from tailrace.bus.calls import Caller, Method
from tailrace.bus.connection import Bus
from tailrace.bus.keyvalue import JetStreamKeyValue
from tailrace.bus.seals import Permit
from tailrace_schemas import subjects
from tailrace_schemas.checks import Check, Verdict
from tailrace_schemas.spending import Charge, Grant, Hold


class Swap(msgspec.Struct, frozen=True):
    key: str
    value: bytes
    revision: int


def is_tenants_key(permit: Permit, key: str) -> bool:
    tenant, _, name = key.partition(".")
    return tenant == permit.tenant and bool(_KEY_NAME.fullmatch(name))


def _is_own_check(permit: Permit, check: Check) -> bool:
    return (check.tenant, check.agent) == (permit.tenant, permit.bounds.agent)


def _is_own_hold(permit: Permit, hold: Hold) -> bool:
    own = permit.bounds
    return (
        (hold.tenant, hold.user, hold.agent) == (permit.tenant, own.user, own.agent)
        and hold.run == permit.run
        and hold.id.startswith(permit.run)
        and tuple(share.id for share in hold.shares) == own.shares
    )


_KEY_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")

SWAP_KEY = Method("gateway", "swap_key", Swap, int, for_pools=lambda p, s: is_tenants_key(p, s.key))
"""Answers with the new revision, or 0 if the key has changed meanwhile."""
CHECK = Method("guardrail", "check", Check, Verdict, for_pools=_is_own_check)
RESERVE = Method("ledger", "reserve", Hold, Grant, for_pools=_is_own_hold)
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


class RemoteKeys(JetStreamKeyValue):
    def __init__(self, bus: Bus) -> None:
        super().__init__(bus, subjects.KEYS_BUCKET)
        self._swap = Caller(bus, SWAP_KEY)

    async def swap(self, key: str, value: bytes, revision: int) -> int | None:
        return await self._swap(Swap(key, value, revision)) or None
