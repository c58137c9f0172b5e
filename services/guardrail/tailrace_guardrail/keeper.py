"""Changing policies, and keeping a replica's guardrail up with them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

import msgspec

from tailrace.errors import NotFound, RequestError, Unavailable
from tailrace.guards.compiled import CompiledPolicy, compile_policy, unusable
from tailrace.guards.parsing import BadPolicy, parse_policy
from tailrace.guards.policies import Policies
from tailrace.tasks import until_beat
from tailrace_guardrail.store import PolicyStore
from tailrace_schemas.policy import (
    HistoryQuery,
    Policy,
    PolicyChange,
    PolicyDraft,
    PolicyHistory,
    PolicyKey,
    PolicyRollback,
    PolicyVersion,
)

log = logging.getLogger("tailrace.guardrail")

RECHECK_SECONDS = 5.0
"""Only makes up for a lost hint, or for an outage."""


class PolicyKeeper:
    def __init__(
        self, store: PolicyStore, policies: Policies, announce: Callable[[], Awaitable[None]]
    ) -> None:
        self._store = store
        self._policies = policies
        self._announce = announce
        self._loaded: dict[PolicyKey, int] = {}
        self._loading = asyncio.Lock()
        self._hinted = asyncio.Event()

    async def history(self, query: HistoryQuery) -> PolicyHistory:
        return PolicyHistory(await self._store.history(query))

    async def set(self, change: PolicyChange) -> PolicyVersion:
        try:
            policy, _ = await asyncio.to_thread(self._prepared, "", change.draft)
        except BadPolicy as mistake:
            raise RequestError(f"The policy was refused: {mistake}.") from None
        stored = await self._store.add(change.key, policy, change.author)
        await self._announce()
        await self.reload()
        return stored

    async def roll_back(self, rollback: PolicyRollback) -> PolicyVersion:
        """An earlier version's policy, as a new version. Before the first there was none."""
        key, wanted = rollback.key, rollback.version
        found = await self._store.history(HistoryQuery(key, 2, wanted and wanted + 1))
        if not found or wanted not in (None, found[0].version):
            raise NotFound(f"The policy has no version {wanted or 'to go back to'}.")
        earlier = found if wanted else found[1:]
        draft = msgspec.convert(earlier[0].policy, PolicyDraft) if earlier else PolicyDraft()
        return await self.set(PolicyChange(key, rollback.author, draft))

    async def reload(self) -> None:
        async with self._loading:
            changed = await self._store.newer_than(self._loaded)
            if not changed:
                return
            versions = {PolicyKey(each.tenant, each.owner): each for each in changed}
            compiled = await asyncio.to_thread(list, map(self._compiled, changed))
            self._policies.install(dict(zip(versions, compiled, strict=True)))
            self._loaded |= {key: each.version for key, each in versions.items()}

    async def hint(self, _: object) -> None:
        self._hinted.set()

    async def follow(self) -> NoReturn:
        """Through an outage of Postgres, the policies last loaded stay in force."""
        was_away = False
        while True:
            try:
                async with asyncio.timeout(until_beat(RECHECK_SECONDS)):
                    await self._hinted.wait()
            except TimeoutError:
                pass
            self._hinted.clear()
            try:
                await self.reload()
                was_away = False
            except Unavailable as error:
                if not was_away:
                    log.warning("Keeping the policies last loaded. %s", error)
                was_away = True

    def _prepared(self, label: str, draft: PolicyDraft) -> tuple[Policy, CompiledPolicy]:
        policy = parse_policy(draft)
        return policy, compile_policy(label, policy, self._policies.equipment)

    def _compiled(self, stored: PolicyVersion) -> CompiledPolicy:
        scope = f"operator.{stored.tenant}" if stored.tenant else "operator"
        label = f"{scope if stored.owner == 'operator' else 'tenant'}@{stored.version}"
        try:
            return self._prepared(label, msgspec.convert(stored.policy, PolicyDraft))[1]
        except (BadPolicy, msgspec.ValidationError) as mistake:
            # It was good when it was set, so this replica lacks a guard or is of an older release.
            log.error("Policy %s of %s blocks everything: %s", label, stored.tenant, mistake)
            return unusable(label, "This replica cannot apply the policy; see its log.")
