"""What `tailrace serve` and its supervisors agree on."""

from typing import Literal

Service = Literal["ledger", "guardrail", "memory", "gateway", "runner"]
"""In the order that they start in one process: each may call those before it while it drains."""

READY = "Ready:"
"""Begins the line that `tailrace serve` prints once its services are running."""

WITH_SCHEMAS = ("gateway", "ledger", "guardrail", "memory")
"""The services that share one NATS account. Each owns the Postgres schema of its name."""
