"""Publishing the alerts that Postgres raised with the spend or the refusal behind them."""

import logging
from datetime import date

import asyncpg
import msgspec

from tailrace.bus import Bus
from tailrace.errors import Unavailable
from tailrace.postgres import Pool, reachable
from tailrace_schemas import subjects
from tailrace_schemas.events import CONTENT_TYPE
from tailrace_schemas.ledger import AlertEvent, BudgetAlert
from tailrace_schemas.money import to_usd

log = logging.getLogger("tailrace.ledger")

_TENANTS = "SELECT DISTINCT tenant FROM alerts WHERE data IS NOT NULL"
_OLDEST = """
    SELECT * FROM alerts WHERE tenant = $1 AND data IS NOT NULL
    ORDER BY raised_at, percent LIMIT 1000
"""


async def publish_alerts(pool: Pool, bus: Bus) -> None:
    """A tenant whose stream is missing or full keeps its alerts for later, and delays no other."""
    with reachable():
        for (tenant,) in await pool.fetch(_TENANTS):
            published = []
            try:
                for alert in await pool.fetch(_OLDEST, tenant):
                    event = _event(alert)
                    headers = {"Nats-Msg-Id": event.id, "Content-Type": CONTENT_TYPE}
                    body = msgspec.json.encode(event)
                    await bus.store(subjects.outbox_alerts(tenant), body, headers)
                    published.append(alert["id"])
            except Unavailable as error:
                log.info("The budget alerts of %s must wait: %s", tenant, error)
            await pool.execute("UPDATE alerts SET data = NULL WHERE id = ANY ($1)", published)


def _event(alert: asyncpg.Record) -> AlertEvent:
    raised = msgspec.json.decode(alert["data"])
    data = BudgetAlert(
        scope=raised["scope"],
        name=raised["name"],
        percent=alert["percent"],
        usd=to_usd(raised["ceiling"]),
        per=raised["per"],
        period_start=date.fromisoformat(raised["starts"]),
        spent_usd=to_usd(raised["spent"]),
        refused=raised["refused"],
    )
    return AlertEvent(f"alert_{alert['id'].hex}", alert["raised_at"], alert["tenant"], data)
