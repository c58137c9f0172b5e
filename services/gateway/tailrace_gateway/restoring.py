"""What a restore changes in the state that it puts back, before any service sees it.

The index is older than the journal, and catches up by itself. The journal's partitions are each of
a slightly different moment. Every runner that held a run is gone.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from msgspec import Struct

from tailrace.bus import Bus
from tailrace.bus.control import Mirrored, stop_switches
from tailrace.bus.cursors import has_read
from tailrace.bus.feed import JournalFeed, journal_ends
from tailrace.bus.journal import MissingRecord
from tailrace.bus.records import Forged
from tailrace.engine.state import RunState
from tailrace.errors import ConfigError
from tailrace.postgres import Connection, load_cursors, rows_in
from tailrace.recorder import SYSTEM_CLOCK, Recorder
from tailrace.tasks import until_available
from tailrace_gateway.ballast import InsistentJournal
from tailrace_schemas import facts, subjects
from tailrace_schemas.api import Switch
from tailrace_schemas.events import RESULT_TYPES, RUN_ACCEPTED

type _Run = tuple[str, str]
"""A tenant, and a run's id."""

_UNFINISHED = "SELECT tenant, id FROM runs WHERE stage NOT IN ('undelivered', 'done')"
_READMIT = "UPDATE runs SET stage = 'ready' WHERE stage = 'admitted'"
_HOLD_DELIVERIES = """
UPDATE deliveries SET status = 'failed', next_at = NULL, finished_at = now(),
    error = 'A backup was restored, and this may have been sent since that backup.'
WHERE status = 'pending'
"""


class Restore(Struct, frozen=True):
    at: datetime
    is_finished: bool


@dataclass(slots=True)
class Reopened:
    runs: int = 0
    """Those that had not ended."""
    deliveries: int = 0
    unreadable: list[str] = field(default_factory=list)


def _record(bus: Bus) -> Mirrored[Restore]:
    return Mirrored(bus, "restore", Restore)


async def restored_at(bus: Bus) -> datetime | None:
    """When a backup was last restored here."""
    record = _record(bus)
    await record.refresh()
    if not all(each.is_finished for each in record.items):
        raise ConfigError(
            "A restore was begun here and did not finish, so the state is partial. "
            "Stop every service, empty NATS and Postgres, and restore again."
        )
    return record.items[0].at if record.items else None


async def begin_restore(bus: Bus, at: datetime, reason: str) -> None:
    """As soon as the control bucket is back, so that no gateway works on half a state."""
    # A cluster answers for a stream a moment before it takes messages for it.
    await until_available(lambda: _record(bus).change(lambda _: [Restore(at, is_finished=False)]))
    stop = Switch(reason=reason)
    await stop_switches(bus).change(lambda on: [*(s for s in on if s.tenant or s.agent), stop])


async def finish_restore(bus: Bus, at: datetime) -> None:
    await _record(bus).change(lambda _: [Restore(at, is_finished=True)])


async def reopen(bus: Bus, db: Connection, streams: Iterable[str]) -> Reopened:
    """Leave no run with a runner, a wake or an open approval from before the restore."""
    # Only a wake that is sent from now on tells its runner of the restore.
    for stream in streams:
        if stream.startswith(subjects.work_stream("")):
            await bus.api(f"STREAM.PURGE.{stream}")
    await db.execute(_READMIT)
    found = Reopened(deliveries=rows_in(await db.execute(_HOLD_DELIVERIES)))

    journal = InsistentJournal(bus)
    unfinished = {(tenant, run) for tenant, run in await db.fetch(_UNFINISHED)}
    begun, ended = await _since(bus, await load_cursors(db))
    for run in sorted((unfinished | begun) - (ended - begun)):
        try:
            if (recorder := await _open(journal, run)) is None:
                continue
            if run in begun and await _is_ahead_of_its_tree(journal, recorder.state):
                stream, subject = journal.locate(*run)
                await bus.api(f"STREAM.PURGE.{stream}", {"filter": subject})
            elif recorder.state.result is None:
                found.runs += 1
                await _let_go(journal, recorder)
        except (Forged, MissingRecord, ValueError, LookupError, AssertionError):
            found.unreadable.append(run[1])  # One runner's forgery must not bar a restore.
    return found


async def _since(bus: Bus, cursors: dict[int, int]) -> tuple[set[_Run], set[_Run]]:
    """The runs that began, and those that ended, after the index was copied."""
    begun: set[_Run] = set()
    ended: set[_Run] = set()
    ends = await journal_ends(bus)
    async with JournalFeed(bus, cursors).following() as feed:
        while not await has_read(bus, feed.cursors, ends):
            for event in (event for each in await feed.take(1) for event in each.events):
                if event.type == RUN_ACCEPTED:
                    begun.add((event.tenant, event.run))
                elif event.type in RESULT_TYPES.values():
                    ended.add((event.tenant, event.run))
    return begun, ended


async def _open(journal: InsistentJournal, run: _Run) -> Recorder | None:
    entries = await journal.read(*run)
    return Recorder.over(journal, entries) if entries else None


async def _parent_of(journal: InsistentJournal, state: RunState) -> RunState | None:
    parent = state.accepted.parent and await _open(journal, (state.tenant, state.accepted.parent))
    return parent.state if parent else None


async def _is_ahead_of_its_tree(journal: InsistentJournal, state: RunState) -> bool:
    """Its parent was copied before asking for it, and may now ask another thing under its id."""
    while state.accepted.parent is not None:
        if (parent := await _parent_of(journal, state)) is None:
            return True
        extraction = parent.result and parent.result.extraction
        if state.run not in parent.children and state.run != extraction:
            return True
        state = parent
    return False


async def _let_go(journal: InsistentJournal, recorder: Recorder) -> None:
    state = recorder.state
    parent = await _parent_of(journal, state)
    if parent and (result := parent.child_results.get(state.run)):  # It was copied later.
        recorder.close_loose_ends()
        recorder.record(result)
    elif state.claim is not None:
        recorder.close_loose_ends()
        recorder.record(facts.RunReleased("handover", SYSTEM_CLOCK.now(), "A backup was restored."))
    elif state.asking is not None and state.asking.kind == "approval":
        recorder.close_loose_ends()  # It may have been granted since. It is asked anew, saying so.
    await recorder.commit()
