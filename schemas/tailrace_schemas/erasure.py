"""What an erasure answers."""

from datetime import datetime

from msgspec import Struct

ERASED = "(erased)"
"""Stands where a person's name or words were."""


class Removed(Struct, frozen=True):
    """How many of each were removed, or were kept without the person."""

    runs: int = 0
    runs_cancelled: int = 0
    runs_revised: int = 0
    """Other users' runs, which stay without the person's name and words."""
    journal_records: int = 0
    payloads: int = 0
    waiting_tasks: int = 0
    schedules: int = 0
    room_entries: int = 0
    webhooks: int = 0
    deliveries: int = 0
    wakes: int = 0
    results: int = 0
    """Budget alerts too."""
    operation_results: int = 0
    keys: int = 0
    audit_entries: int = 0
    ledger_entries: int = 0
    memories: int = 0
    profile_fields: int = 0
    working_keys: int = 0
    documents: int = 0
    terms: int = 0


class Receipt(Struct, frozen=True):
    """It names no user, so it can be kept. The audit log has the same id."""

    id: str
    tenant: str
    began_at: datetime
    finished_at: datetime
    removed: Removed
