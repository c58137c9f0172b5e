"""Usage as a caller may see it: for a user's credential, that user's share alone."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from tailrace.bus import Bus, calls, ledger_calls
from tailrace_gateway.identity import Caller
from tailrace_schemas.ledger import Spend, UsageQuery, UsageReport, UsageRow
from tailrace_schemas.money import to_nanos, to_usd


async def usage_seen_by(caller: Caller, bus: Bus, query: UsageQuery) -> UsageReport:
    ask = calls.Caller(bus, ledger_calls.USAGE)
    if caller.user is None:
        return await ask(query)
    everyones = await ask(structs.replace(query, by=(*query.by, "user")))
    own = [row for row in everyones.rows if row.user == caller.user]
    # The ledger reports holds only for the whole tenant, which is not the user's to see.
    return UsageReport(**_total(own), held_usd=to_usd(0), rows=own if query.by else [])


def _total(rows: Sequence[UsageRow]) -> dict[str, Any]:
    columns = {name: [getattr(row, name) for row in rows] for name in Spend.__struct_fields__}
    return {
        name: to_usd(sum(map(to_nanos, values))) if name.endswith("_usd") else sum(values)
        for name, values in columns.items()
    }
