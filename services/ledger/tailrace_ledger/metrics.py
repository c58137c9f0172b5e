"""Metrics of spend. They count what the leader settles, so they agree with the books."""

from collections.abc import Iterable
from typing import Any

from tailrace.postgres import Pool, reachable
from tailrace.telemetry.metrics import Counter, Gauge, Labels
from tailrace_schemas.money import NANOS_PER_USD

COST = Counter("tailrace_cost_usd", "What was charged.", "tenant", "agent", "kind", "item")
TOKENS = Counter("tailrace_tokens", "Tokens that were charged.", "tenant", "model", "type")
HELD = Gauge("tailrace_held_usd", "What is set aside for calls in flight.", "tenant")

_TYPES = ("input", "output", "cache_read", "cache_write")


def count_settled(entries: Iterable[tuple[Any, ...]]) -> None:
    for entry in entries:
        _, tenant, _, agent, _, _, kind, item, _, cost = entry[:10]
        COST.add((tenant, agent, kind, item), cost / NANOS_PER_USD)
        for tokens, of in zip(entry[10:14], _TYPES, strict=True):
            if tokens:
                TOKENS.add((tenant, item, of), tokens)


async def held_in(pool: Pool) -> dict[Labels, float]:
    with reachable():
        rows = await pool.fetch("SELECT tenant, sum(amount) FROM holds GROUP BY tenant")
    return {(tenant,): int(nanos) / NANOS_PER_USD for tenant, nanos in rows}
