"""Which records on a run's subject are the run's, as far as the journal alone can tell.

A seal never lapses, and NATS lets its holder append with no fence. So a runner can write after a
run's end, and can store the gateway's signed acceptance again once the run has been removed.
"""

import secrets
from contextlib import suppress
from datetime import timedelta

import msgspec

from tailrace.bus.connection import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.objects import MissingPayload
from tailrace.bus.records import Forged, Record
from tailrace_schemas.events import RESULT_TYPES, RUN_ACCEPTED, Event

STORED_WITHIN = timedelta(days=1)
"""An acceptance that was stored longer than this after its own time is a repeat."""

_RESULTS = frozenset(RESULT_TYPES.values())
_MARK_DIGITS = 12


def new_service_journal(bus: Bus) -> str:
    """An id for a journal that is nobody's run. No pool is ever given its seal."""
    return _marked(bus, f"run_{secrets.token_hex(16)}")


def is_service_journal(bus: Bus, run: str) -> bool:
    return run == _marked(bus, run)


def _marked(bus: Bus, run: str) -> str:
    stem = run[:-_MARK_DIGITS]
    return stem + bus.sealer.mark("service journal", stem)[:_MARK_DIGITS]


def record_in(body: bytes) -> Record | None:
    """As it describes itself. Only reading its events shows a revision to be the gateway's."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(body, type=Record)
    return None


def is_revision(body: bytes) -> bool:
    """It holds its run's acceptance, and may be stored at any time while the run is kept."""
    return (record := record_in(body)) is not None and bool(record.revision)


async def extent_of(bus: Bus, tenant: str, run: str, up_to: int) -> int:
    """The position of the run's first result, or `up_to` if that is sooner; 0 if there is no run.

    It reads forwards by subject, since a record may name any other as its `previous`. That takes a
    request for each record, so it is for what is already in doubt.
    """
    if is_service_journal(bus, run):
        return up_to
    journal = JetStreamJournal(bus)
    stream, subject = journal.locate(tenant, run)
    kept = bus.settings.storage.retention  # No run is reaped sooner after its acceptance.
    position = 0
    while record := await bus.stored(stream, seq=position + 1, next_by_subj=subject):
        events: list[Event[msgspec.Raw]] = []
        with suppress(Forged, MissingPayload):
            events, _ = await journal.events_in(tenant, run, record.data)
        if not position:
            if not events or events[0].type != RUN_ACCEPTED:
                return 0
            in_time = kept if is_revision(record.data) else min(kept, STORED_WITHIN)
            if record.time - events[0].time >= in_time:
                return 0
        position = record.seq
        if position >= up_to or any(event.type in _RESULTS for event in events):
            break
    return min(position, up_to)
