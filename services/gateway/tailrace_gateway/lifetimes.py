"""A run lasts from its one acceptance to its one result, whatever else its runner appends.

A seal never lapses, and NATS lets its holder append with no fence. So a runner can write after a
run's end, and can store the gateway's signed acceptance again, even once the run has been removed.
"""

from collections import OrderedDict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec import Raw

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal
from tailrace.config import Settings
from tailrace.postgres import Connection, Pool, reachable
from tailrace.recorder import SYSTEM_CLOCK
from tailrace.tasks import until_available
from tailrace_gateway.index import indexed_fact
from tailrace_gateway.stored import next_stored
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact, RunAccepted, RunResult

_REMEMBERED = 20_000
_SHORTEST_TRACE = timedelta(days=1)

# An erasure notes a tombstone before it tries to lay it, so an open run's row must come last.
_TRACES = """
SELECT run, false AS is_open, '', '', '' FROM tombstones WHERE run = ANY ($1)
UNION ALL SELECT id, last_position IS NULL, agent, user_id, task_id FROM runs WHERE id = ANY ($1)
ORDER BY is_open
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


def traced_for(settings: Settings) -> timedelta:
    """How long a tombstone lasts, and so the longest that an acceptance may take to be stored."""
    return max(settings.storage.retention, _SHORTEST_TRACE)


class Lifetimes:
    """The latest runs are kept in memory, so that a short one costs no query."""

    def __init__(self, bus: Bus, db: Connection) -> None:
        self._bus = bus
        self._db = db
        self._traced_for = traced_for(bus.settings)
        self._known: OrderedDict[str, _Run] = OrderedDict()
        self._all_known_after = SYSTEM_CLOCK.now()

    async def bear_out(self, told: Sequence[Told]) -> list[bool]:
        """Which events count. The index must have all that counted before."""
        await self._look_up(told)
        known, verdicts = self._known, []
        too_old = SYSTEM_CLOCK.now() - self._traced_for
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
                known[event.run] = _Run(run.accepted_by, None)
            verdicts.append(counts)
        while len(known) > _REMEMBERED:
            _, forgotten = known.popitem(last=False)
            self._all_known_after = max(self._all_known_after, forgotten.accepted_by)
        return verdicts

    async def _look_up(self, told: Sequence[Told]) -> None:
        since = self._all_known_after
        unknown = {event.run for event, _, _ in told if event.run not in self._known}
        unknown -= {
            e.run for e, fact, _ in told if isinstance(fact, RunAccepted) and e.time > since
        }
        if unknown:
            for run, is_open, *whose in await self._db.fetch(_TRACES, list(unknown)):
                self._known[run] = _Run(since, tuple(whose) if is_open else None)

    async def _begins_a_journal(self, acceptance: Event[Raw], position: int) -> bool:
        """A repeat follows a record or a tombstone until those are removed, and is late then."""
        stream, subject = JetStreamJournal(self._bus).locate(acceptance.tenant, acceptance.run)
        first = await until_available(lambda: next_stored(self._bus, stream, subject, 1))
        if first is None:  # A new leader of the stream can lag, and no task may be lost to that.
            return True
        return first.seq == position and first.time - acceptance.time < self._traced_for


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
