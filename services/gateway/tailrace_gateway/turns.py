"""Giving a session's runs their turns: one at a time, in the order of their acceptance."""

import asyncio
import logging
from collections.abc import Mapping
from datetime import datetime

from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.cursors import has_read
from tailrace.bus.feed import journal_ends
from tailrace.bus.journal import JetStreamJournal, MissingRecord
from tailrace.bus.objects import MissingPayload
from tailrace.engine.sessions import joining
from tailrace.engine.state import RunState
from tailrace.errors import Unavailable
from tailrace.postgres import Pool, reachable
from tailrace.recorder import Recorder
from tailrace_gateway.amending import amend
from tailrace_gateway.index import SessionKey
from tailrace_schemas.facts import SessionJoined

log = logging.getLogger("tailrace.gateway")

_UNREADABLE = "an earlier run of the session, which cannot be read"

_OF_SESSION = "tenant = $1 AND user_id = $2 AND session = $3"

# A run that waits for a person holds up nobody, and nor does the top of its tree.
_NEXT = f"""
SELECT id, stage FROM (
    (SELECT id, stage FROM runs WHERE {_OF_SESSION} AND stage = 'joining')
    UNION ALL (
        SELECT id, stage FROM runs WHERE {_OF_SESSION} AND stage = 'turn'
        ORDER BY accepted_at, id LIMIT 1
    )
) AS waiting
WHERE NOT EXISTS (
    SELECT FROM runs active
    WHERE {_OF_SESSION}
    AND stage IN ('ready', 'stopped', 'admitted', 'timer', 'paused', 'children')
    AND NOT (stage = 'children' AND untold IS TRUE AND EXISTS (
        SELECT FROM runs WHERE root = active.id AND stage IN ('parked', 'asking')
    ))
)
ORDER BY stage = 'turn' LIMIT 1
"""
_CHOOSE = f"""
UPDATE runs SET stage = 'joining'
WHERE id = $4 AND stage = 'turn' AND id = (SELECT id FROM ({_NEXT}) AS next)
RETURNING true
"""
_PAST = f"""
SELECT (
    SELECT id FROM runs WHERE {_OF_SESSION} AND joined_at IS NOT NULL
    ORDER BY joined_at DESC LIMIT 1
), ARRAY(
    SELECT id FROM runs WHERE {_OF_SESSION} AND untold AND finished_at IS NOT NULL
    ORDER BY finished_at
)
"""
_STEP_ASIDE = """
UPDATE runs SET untold = true WHERE id = $1 AND session IS NOT NULL AND finished_at IS NULL
RETURNING tenant, user_id, session
"""
_TOLD = "UPDATE runs SET untold = NULL WHERE id = ANY ($1)"


class Turns:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool
        self._journal = JetStreamJournal(bus)
        self._cursors: Mapping[int, int] = {}
        self._index_moved = asyncio.Event()

    def index_reached(self, cursors: Mapping[int, int]) -> None:
        self._cursors = dict(cursors)
        self._index_moved.set()

    async def advance(self, session: SessionKey) -> None:
        """Let the session's earliest waiting run go, unless another of its runs is active."""
        with reachable():
            while row := await self._pool.fetchrow(_NEXT, *session):
                run, stage = row
                # Partitions are followed apart, so an earlier run may not be in the index yet.
                await self._catch_up()
                # Stored before the append, or a run that turned up late could be chosen as well.
                if stage == "joining" or await self._pool.fetchval(_CHOOSE, *session, run):
                    await self._join(session, run)
                    return

    async def step_aside(self, root: str) -> SessionKey | None:
        """A run below this one waits for a person. Return its session, which may now go on."""
        with reachable():
            row = await self._pool.fetchrow(_STEP_ASIDE, root)
        return None if row is None else (row["tenant"], row["user_id"], row["session"])

    async def _catch_up(self) -> None:
        ends = await journal_ends(self._bus)
        while not await has_read(self._bus, cursors := self._cursors, ends):
            if cursors is self._cursors:
                self._index_moved.clear()
                await self._index_moved.wait()

    async def _join(self, session: SessionKey, run: str) -> None:
        tenant = session[0]
        [(previous, ended)] = await self._pool.fetch(_PAST, *session)
        told: list[str] = []

        async def act(recorder: Recorder, _: datetime) -> None:
            told.clear()
            if recorder.state.joined is None and recorder.state.result is None:
                recorder.record(await self._joining(tenant, previous, ended))
                told.extend(ended)

        await amend(self._bus, tenant, run, act)
        if told:  # A crash just before this has them told twice, which does no harm.
            await self._pool.execute(_TOLD, told)

    async def _joining(self, tenant: str, previous: str | None, ended: list[str]) -> SessionJoined:
        """A run that its runner has damaged counts as absent, and taints the session."""
        states: dict[str, RunState] = {}
        damaged = False
        for run in filter(None, dict.fromkeys([previous, *ended])):
            try:
                if state := await self._state(tenant, run):
                    states[run] = state
            except Exception as error:
                is_lacking = isinstance(error, MissingRecord | MissingPayload)
                if isinstance(error, Unavailable) and not is_lacking:
                    raise
                log.warning("The session goes on without %s: %r", run, error)
                damaged = True
        last = states.pop(previous, None) if previous else None
        try:
            joined = joining(last, [state for state in states.values() if state.setup])
        except Exception:
            log.exception("The session goes on without %s", previous)
            joined, damaged = SessionJoined(), True
        return structs.replace(joined, untrusted_source=_UNREADABLE) if damaged else joined

    async def _state(self, tenant: str, run: str) -> RunState | None:
        entries = await self._journal.read(tenant, run)
        return Recorder.over(self._journal, entries).state if entries else None
