"""A run lasts from its one acceptance to its one result, whatever else its runner appends."""

from collections import OrderedDict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec import Raw

from tailrace.bus import Bus
from tailrace.bus.extent import STORED_WITHIN, is_revision, is_service_journal
from tailrace.bus.feed import Appended
from tailrace.bus.journal import JetStreamJournal
from tailrace.config import Settings
from tailrace.postgres import Connection, Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import until_available
from tailrace_gateway.index import indexed_fact
from tailrace_gateway.stored import next_stored
from tailrace_gateway.strays import note_suspects
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, RunAccepted, RunResult

_REMEMBERED = 20_000

# An erasure notes a tombstone before it tries to lay it, so an open run's row must come last.
_TRACES = """
SELECT run, 0::bigint AS ended_at, '', '', '' FROM tombstones WHERE run = ANY ($1)
UNION ALL SELECT id, last_position, '', '', '' FROM removed_runs WHERE id = ANY ($1)
UNION ALL SELECT id, last_position, agent, user_id, task_id FROM runs WHERE id = ANY ($1)
ORDER BY ended_at NULLS LAST
"""
_IS_REPEAT = """
SELECT true FROM (
    SELECT id, accepted_at, last_position FROM runs UNION ALL SELECT * FROM removed_runs
) run WHERE id = $1 AND accepted_at = $2 AND last_position < $3
"""
_WHOSE = "SELECT agent, user_id, task_id FROM runs WHERE id = $1"
_IS_OPEN = """
SELECT true FROM runs WHERE tenant = $1 AND id = $2 AND pool IS NOT NULL AND last_position IS NULL
"""

type Told = tuple[Event[Raw], Fact, int]
"""With its record's position."""

type _Whose = tuple[str, ...]
"""The agent, the user and the task."""


class _Run(NamedTuple):
    accepted_by: datetime
    whose: _Whose | None
    """None once it has ended."""
    ended_at: int | None = None
    """The position of its result."""


def traced_for(settings: Settings) -> timedelta:
    """How long a tombstone lasts. It outlasts the time in which an acceptance can be repeated."""
    return max(settings.storage.retention, STORED_WITHIN)


class Lifetimes:
    """The latest runs are kept in memory, so that a short one costs no query."""

    def __init__(self, bus: Bus, db: Connection) -> None:
        self._bus = bus
        self._db = db
        self._known: OrderedDict[str, _Run] = OrderedDict()
        self._all_known_after = SYSTEM_CLOCK.now()

    async def bear_out(self, told: Sequence[Told]) -> list[bool]:
        """Which events count. The index must have all that counted before."""
        known, verdicts = self._known, []
        while len(known) > _REMEMBERED:
            _, forgotten = known.popitem(last=False)
            self._all_known_after = max(self._all_known_after, forgotten.accepted_by)
        since = self._all_known_after
        new = {e.run for e, fact, _ in told if isinstance(fact, RunAccepted) and e.time > since}
        await self._look_up({event.run for event, _, _ in told if event.run not in known} - new)
        too_old = SYSTEM_CLOCK.now() - STORED_WITHIN
        for event, fact, position in told:
            run = known.get(event.run)
            if isinstance(fact, RunAccepted):
                is_new = run is None and event.time > too_old
                if counts := is_new or await self._begins_a_journal(event, position):
                    known[event.run] = _Run(event.time, (event.agent, event.user, fact.task_id))
            elif run is None or run.whose is None:
                counts = False
            elif not isinstance(fact, RunResult):
                counts = True
            elif counts := _is_result_of(run.whose, event, fact):
                known[event.run] = _Run(run.accepted_by, None, position)
            verdicts.append(counts)
        return verdicts

    async def without_strays(self, batch: list[Appended]) -> list[Appended]:
        """The records that are within their runs, once `bear_out` has had the batch's events."""
        if all(map(self._is_within, batch)):
            return batch
        runs = {appended.events[0].run for appended in batch if appended.events}
        of_services = {run for run in runs if is_service_journal(self._bus, run)}
        await self._look_up({run for run in runs - of_services if run not in self._known})
        within: list[Appended] = []
        suspects: list[Appended] = []
        for appended in batch:
            is_a_services = appended.events and appended.events[0].run in of_services
            (within if is_a_services or self._is_within(appended) else suspects).append(appended)
        if suspects:
            await note_suspects(self._db, suspects)
        return within

    def _is_within(self, appended: Appended) -> bool:
        run = self._known.get(appended.events[0].run) if appended.events else None
        return run is not None and (run.ended_at is None or appended.position <= run.ended_at)

    async def _look_up(self, runs: set[str]) -> None:
        if runs:
            for run, ended_at, *whose in await self._db.fetch(_TRACES, list(runs)):
                while_open = tuple(whose) if ended_at is None else None
                self._known[run] = _Run(self._all_known_after, while_open, ended_at)

    async def _begins_a_journal(self, acceptance: Event[Raw], position: int) -> bool:
        """A repeat follows a record or a tombstone until those are removed. Then it is late, or
        the index still has a note of its run."""
        if await self._db.fetchval(_IS_REPEAT, acceptance.run, acceptance.time, position):
            return False
        stream, subject = JetStreamJournal(self._bus).locate(acceptance.tenant, acceptance.run)
        first = await until_available(lambda: next_stored(self._bus, stream, subject, 1))
        if first is None:  # A new leader of the stream can lag, and no task may be lost to that.
            return True
        in_time = traced_for(self._bus.settings) if is_revision(first.data) else STORED_WITHIN
        return first.seq == position and first.time - acceptance.time < in_time


def _is_result_of(whose: _Whose, event: Event[Raw], result: RunResult) -> bool:
    return result.run_id == event.run and whose == (event.agent, event.user, result.task_id)


async def is_own_result(pool: Pool, event: Event[Raw]) -> bool:
    """Whether it is a result, and names the accepted run, agent, user and task."""
    if not isinstance(fact := indexed_fact(event), RunResult):
        return False
    with reachable():
        row = await pool.fetchrow(_WHOSE, event.run)
    return row is not None and _is_result_of(tuple(row), event, fact)


async def is_open(pool: Pool, tenant: str, run: str) -> bool:
    """The index says, since a runner can make a journal read as if it had no end."""
    with reachable():
        return bool(await pool.fetchval(_IS_OPEN, tenant, run))
