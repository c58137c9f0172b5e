"""The run index in Postgres: what each event changes in it, and what is due."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Raw

from tailrace.bus.seals import Bounds
from tailrace.engine.approvals import next_due
from tailrace.engine.endings import status_after
from tailrace.postgres import Connection, Pool
from tailrace_gateway.voices import voices_in
from tailrace_schemas import events, facts, names
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import Event
from tailrace_schemas.money import to_nanos

type Stage = Literal[
    "turn",  # Awaits its turn in its session.
    "joining",  # Its turn has come, and the conversation is being appended.
    "ready",  # Awaits its tenant's share.
    "stopped",  # Ready, but for a stop switch.
    "admitted",  # In the work queue, or with a runner.
    "timer",  # Ready at due_at.
    "children",  # Awaits its child runs.
    "paused",  # Stepped, and awaits its next advance.
    "parked",  # Needs a person, to resolve an outcome.
    "asking",  # Has a pending approval, whose next notice or expiry is at due_at.
    "undelivered",  # Ended, its result not yet stored for consumers.
    "done",
]

type Lane = tuple[str, str]
"""A tenant and a pool."""

type SessionKey = tuple[str, str, str]
"""A tenant, a user and the session's name."""

_NEVER = datetime(9000, 1, 1, tzinfo=UTC)
"""The deadline of a run that is already ending."""

_INDEXED_TYPES = frozenset(
    {
        events.RUN_ACCEPTED,
        events.RUN_CLAIMED,
        events.RUN_RELEASED,
        events.RUN_MOVED,
        events.RUN_ADVANCED,
        events.RUN_FORKED,
        events.RUN_UNDOING,
        *events.APPROVAL_TYPES.values(),
        events.TOOL_RESOLVED,
        events.SESSION_JOINED,
        events.CHILD_FINISHED,
        events.MEMORY_RECALLED,
        *events.RESULT_TYPES.values(),
    }
)


def indexed_fact(event: Event[Raw]) -> facts.Fact | None:
    """None also for what a runner made up and Postgres or a subject could not hold."""
    if event.type not in _INDEXED_TYPES:
        return None
    try:
        match fact := events.fact_of(event):
            case facts.RunReleased(until=datetime() as until):
                return fact if _is_storable(until) else None
            case Approval():
                times = filter(None, [fact.remind_at, fact.escalate_at, fact.expires_at])
                return fact if all(map(_is_storable, times)) else None
            case facts.MemoryRecalled():
                return fact if fact.quotes else None
            case facts.RunResult(parent=parent):
                to_nanos(fact.cost_usd)
                return fact if parent is None or names.RUN.fullmatch(parent) else None
    except (ValueError, RecursionError):
        return None
    return fact


def _bounds_of(event: Event[Raw], task: facts.RunAccepted) -> str:
    shares = tuple(share.id for share in task.shares)
    bounds = Bounds(event.user, event.agent, task.project or "", task.principal, shares)
    return msgspec.json.encode(bounds).decode()


def _is_storable(time: datetime) -> bool:
    return time.tzinfo is not None and 1970 <= time.year < 9000


class Change(msgspec.Struct, omit_defaults=True):
    """A row of `runs`, in which None leaves a column as it is."""

    id: str
    tenant: str
    pool: str | None = None
    agent: str | None = None
    agent_version: str | None = None
    user_id: str | None = None
    task_id: str | None = None
    accepted_at: datetime | None = None
    deadline: datetime | None = None
    status: facts.Status | None = None
    stage: Stage | None = None
    wake_ordinal: int | None = None
    due_at: datetime | None = None
    step_seconds: float | None = None
    finished_at: datetime | None = None
    cost: int | None = None
    error_code: str | None = None
    last_position: int | None = None
    parent: str | None = None
    session: str | None = None
    joined_at: datetime | None = None
    untold: bool | None = None
    root: str | None = None
    bounds: str | None = None
    room: str | None = None
    origin: str | None = None
    voices: list[str] | None = None
    """These are added to the column."""

    def apply(self, event: Event[Raw], fact: facts.Fact, position: int, now: datetime) -> None:
        if voices := voices_in(fact, event.tenant, event.user):
            self.voices = list({*voices, *(self.voices or ())})
        self.status = status_after(fact)
        if isinstance(fact, facts.MemoryRecalled):  # A step of a claim, like any other.
            self.stage = "admitted"
            return
        # The one text here that no door has checked. Postgres would refuse it, and all after it.
        self.agent_version = event.agentversion.replace("\0", "")
        # Otherwise it is a child or a continuation, which begins with a copy of a conversation.
        had_to_wait = self.stage in (None, "turn")
        self.stage, self.wake_ordinal = "ready", event.ordinal
        match fact:
            case facts.RunAccepted():
                self.pool, self.agent, self.user_id = fact.pool, event.agent, event.user
                self.task_id, self.accepted_at = fact.task_id, event.time
                self.deadline, self.parent, self.root = fact.deadline, fact.parent, fact.root
                self.bounds, self.origin = _bounds_of(event, fact), fact.origin
                self.room = fact.room.id if fact.room else None
                if fact.joins_session:
                    self.session, self.stage = fact.session, "turn"
                elif fact.session is not None and fact.parent is None:
                    self.session, self.untold = fact.session, True
            case facts.SessionJoined() if had_to_wait:
                self.joined_at = event.time
            case facts.RunClaimed():
                self.stage, self.wake_ordinal = "admitted", None
                self.step_seconds = fact.step_seconds
            case facts.RunReleased(reason="children"):
                self.stage = "children"
                self.deadline = _NEVER if fact.ending else self.deadline
            case facts.RunReleased(reason="model_step" | "tool_step"):
                self.stage = "paused"
            case facts.RunUndoing():
                self.deadline = _NEVER
            case Approval(status="pending"):
                self.stage, self.due_at, self.untold = "asking", next_due(fact), True
            case facts.RunReleased(until=None):
                self.stage, self.untold = "parked", True
            case facts.RunReleased(until=until) if until is not None and until > now:
                self.stage, self.due_at = "timer", until
            case facts.RunResult():
                self.stage, self.finished_at, self.last_position = "done", event.time, position
                self.cost, self.parent = to_nanos(fact.cost_usd), fact.parent
                self.error_code = fact.error.code if fact.error else None


# A new acceptance replaces the whole row: its task may have come again just as its run was reaped.
# One that a runner has only repeated must not make the index forget that the run has ended.
_MERGED = ", ".join(
    f"{column} = coalesce(excluded.{column},"
    " CASE WHEN excluded.accepted_at IS NULL OR excluded.accepted_at = runs.accepted_at"
    f" THEN runs.{column} END)"
    for column in Change.__struct_fields__[2:]
    if column != "voices"
)
_VOICES = """CASE WHEN excluded.voices IS NULL THEN runs.voices
    ELSE ARRAY(SELECT DISTINCT unnest(runs.voices || excluded.voices)) END"""
_ROW = "id, tenant, pool, stage, status, step_seconds, user_id, session, parent, root"
_SAVE = f"""
WITH moved AS (
    INSERT INTO cursors SELECT * FROM unnest($2::int[], $3::bigint[])
    ON CONFLICT (partition) DO UPDATE SET position = excluded.position
), saved AS (
    INSERT INTO runs SELECT * FROM json_populate_recordset(NULL::runs, $1)
    ON CONFLICT (id) DO UPDATE SET {_MERGED}, voices = {_VOICES}
    RETURNING {_ROW}
)
SELECT * FROM saved
WHERE stage IN ('ready', 'admitted', 'children') OR session IS NOT NULL OR parent IS NOT NULL
"""

# Children go first: their tree is under way, and may hold money, a session and a deadline.
_OLDEST_READY = """
SELECT run.* FROM unnest($1::text[], $2::text[], $3::int[]) AS lane (tenant, pool, room),
LATERAL (
    SELECT id, tenant, pool, agent, wake_ordinal, bounds, finished_at FROM runs
    WHERE stage = 'ready' AND tenant = lane.tenant AND pool = lane.pool
    ORDER BY parent IS NULL, accepted_at LIMIT lane.room
) AS run
"""

_SET_ASIDE = """
UPDATE runs SET stage = 'stopped' FROM unnest($1::text[], $2::text[]) AS switch (tenant, agent)
WHERE stage = 'ready' AND runs.tenant = switch.tenant AND runs.agent = switch.agent
"""

# What is listed goes to the back, so that runs with damaged journals cannot fill every list.
_DUE = """
WITH fired AS (
    UPDATE runs SET stage = 'ready' WHERE stage = 'timer' AND due_at <= $1 RETURNING tenant, pool
), expired AS (
    UPDATE runs SET deadline = $1 WHERE id = ANY (ARRAY(
        SELECT id FROM runs WHERE deadline <= $1 AND stage NOT IN ('undelivered', 'done')
        ORDER BY deadline LIMIT 500
    )) RETURNING id, tenant, pool
), noticed AS (
    UPDATE runs SET due_at = $1 WHERE id = ANY (ARRAY(
        SELECT id FROM runs WHERE stage = 'asking' AND due_at <= $1 ORDER BY due_at LIMIT 500
    )) RETURNING id, tenant, pool
)
SELECT DISTINCT 'timer' AS why, '' AS id, tenant, pool FROM fired
UNION ALL SELECT 'deadline', * FROM expired
UNION ALL SELECT 'approval', * FROM noticed
UNION ALL (
    SELECT 'undelivered', id, tenant, pool FROM runs WHERE stage = 'undelivered'
    ORDER BY random() LIMIT 200
)
"""

# What a leader left undone is most likely what changed last.
_PARENTS = """
SELECT tenant, id FROM runs WHERE stage = 'children' ORDER BY (
    SELECT max(coalesce(finished_at, accepted_at)) FROM runs child WHERE child.parent = runs.id
) DESC NULLS FIRST
"""


class Row(msgspec.Struct):
    """What the leader needs to know of a run, once a change is merged with what was known."""

    id: str
    tenant: str
    pool: str
    stage: Stage
    status: facts.Status
    step_seconds: float | None
    user: str
    session: str | None
    parent: str | None
    root: str | None


async def save(
    db: Connection, changes: Collection[Change], cursors: Mapping[int, int]
) -> list[Row]:
    """Write the changes and the cursors in one transaction; return runs that may call for more."""
    rows = msgspec.json.encode(list(changes)).decode()
    return [Row(*row) for row in await db.fetch(_SAVE, rows, list(cursors), list(cursors.values()))]


async def admitted(db: Connection) -> list[Row]:
    return [
        Row(*row) for row in await db.fetch(f"SELECT {_ROW} FROM runs WHERE stage = 'admitted'")
    ]


async def waiting_sessions(db: Connection) -> list[SessionKey]:
    query = "SELECT DISTINCT tenant, user_id, session FROM runs WHERE stage IN ('turn', 'joining')"
    return [(tenant, user, session) for tenant, user, session in await db.fetch(query)]


async def waiting_parents(db: Connection) -> list[tuple[str, str]]:
    return [(tenant, run) for tenant, run in await db.fetch(_PARENTS)]


async def result_positions(pool: Pool, runs: list[str]) -> list[tuple[str, int]]:
    query = "SELECT id, last_position FROM runs WHERE id = ANY ($1)"
    return [(run, position) for run, position in await pool.fetch(query, runs)]


async def reopen_queues(db: Connection) -> set[Lane]:
    """Put the stopped runs back in their places, and return the lanes that have a backlog."""
    await db.execute("UPDATE runs SET stage = 'ready' WHERE stage = 'stopped'")
    rows = await db.fetch("SELECT DISTINCT tenant, pool FROM runs WHERE stage = 'ready'")
    return {(row["tenant"], row["pool"]) for row in rows}


async def oldest_ready(db: Connection, room: Mapping[Lane, int]) -> list[Change]:
    tenants, pools = zip(*room, strict=True)
    rows = await db.fetch(_OLDEST_READY, tenants, pools, list(room.values()))
    return [Change(**row) for row in rows]


async def set_aside(db: Connection, like: Iterable[Change]) -> None:
    """Take these tenants' runs of these agents out of the queue, so that it is not searched past
    them again for every admission."""
    await db.execute(_SET_ASIDE, *zip(*{(run.tenant, run.agent) for run in like}, strict=True))


async def due(db: Connection, now: datetime) -> list[tuple[str, str, Lane]]:
    """Fire the timers, and list them, what else is due, and the results still to deliver."""
    return [(why, run, (tenant, pool)) for why, run, tenant, pool in await db.fetch(_DUE, now)]


async def count_queued(pool: Pool, tenant: str) -> int:
    query = "SELECT count(*) FROM runs WHERE stage IN ('turn', 'ready', 'stopped') AND tenant = $1"
    return int(await pool.fetchval(query, tenant, timeout=2))
