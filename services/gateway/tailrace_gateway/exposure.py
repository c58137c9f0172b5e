"""While an erasure lasts: others' runs that may hold its user's words, and those words' marks.

Both are stored before anything that shows them is changed, so a new leader finds all that was left.
"""

from collections.abc import Collection
from datetime import datetime

import msgspec

from tailrace.postgres import Connection, Pool
from tailrace_gateway.erasures import Erasure
from tailrace_gateway.voices import voice_of
from tailrace_schemas.retrieval_calls import Scope

_SECONDS = 600

_ADD = """
INSERT INTO erasure_runs SELECT id, $1 FROM runs
WHERE tenant = $2 AND user_id <> $3 AND ({}) ON CONFLICT DO NOTHING
"""
_KNOWN = "SELECT runs.* FROM erasure_runs JOIN runs ON id = run WHERE erasure = $1"

# A turn in which the person spoke may have answered with their words, in its room and its forks.
_VOICE_IN_ROOMS = """
WITH RECURSIVE heard AS (
    SELECT room, coalesce((
        SELECT min(seq) FROM room_entries
        WHERE room = runs.room AND run = coalesce(runs.root, runs.id)
    ), 0) AS since
    FROM runs WHERE tenant = $1 AND voices @> ARRAY[$3] AND room IS NOT NULL
    UNION SELECT id, since FROM heard JOIN rooms ON tenant = $1 AND origin = heard.room
)
INSERT INTO room_voices
SELECT room, $2, min(since), true FROM heard JOIN rooms ON id = room GROUP BY room
ON CONFLICT (room, user_id)
DO UPDATE SET since = least(room_voices.since, excluded.since), erasing = true
"""
_SPOKEN_IN = _ADD.format("""
id IN (
    SELECT id FROM runs WHERE voices @> ARRAY[$4]
    UNION ALL SELECT runs.id FROM room_voices voice JOIN runs USING (room)
    WHERE voice.user_id = $3 AND erasing AND NOT EXISTS (
        SELECT FROM room_entries WHERE room = voice.room AND run = coalesce(runs.root, runs.id)
        AND kind IN ('reply', 'failed') AND seq < voice.since AND runs.origin IS NULL
    )
)
""")
# A tree passes words up and down, a copy has its origin's, and a session carries them on.
_PASSED_ON = _ADD.format(f"""
id IN (
    WITH known AS ({_KNOWN})
    SELECT root FROM known
    UNION ALL SELECT id FROM runs WHERE root IN (SELECT coalesce(root, id) FROM known)
    UNION ALL SELECT id FROM runs WHERE origin IN (SELECT id FROM known)
    UNION ALL SELECT id FROM runs JOIN (
        SELECT tenant, user_id, session, min(accepted_at) AS since FROM known
        WHERE session IS NOT NULL GROUP BY tenant, user_id, session
    ) AS begun USING (tenant, user_id, session) WHERE accepted_at >= since
)
""")
_READERS = _ADD.format("""
coalesce(finished_at >= $4, true) AND room IS NULL AND $5 IN ('', user_id) AND $6 IN ('', agent)
AND ($7 = '' OR strpos(bounds, $7) > 0)
""")
_FORGET = """
WITH listed AS (DELETE FROM erasure_runs WHERE erasure = $1),
marked AS (DELETE FROM erasure_marks WHERE erasure = $1)
UPDATE runs SET voices = nullif(array_remove(voices, $2), '{}') WHERE voices @> ARRAY[$2]
"""


async def add_marks(db: Connection | Pool, erasure: Erasure, marks: Collection[int]) -> None:
    query = "INSERT INTO erasure_marks SELECT $1, unnest($2::bigint[]) ON CONFLICT DO NOTHING"
    await db.execute(query, erasure.id, list(marks), timeout=_SECONDS)


class Exposure:
    def __init__(self, pool: Pool, erasure: Erasure, user: str) -> None:
        self._pool = pool
        self._erasure = erasure
        self._whose = erasure.id, erasure.tenant, user
        self._voice = voice_of(erasure.tenant, user)

    async def runs(self) -> list[str]:
        """As far as the index has read, oldest first."""
        await self._changes(_VOICE_IN_ROOMS, *self._whose[1:], self._voice)
        await self._changes(_SPOKEN_IN, *self._whose, self._voice)
        while await self._changes(_PASSED_ON, *self._whose):
            pass
        query = f"SELECT id FROM ({_KNOWN}) AS known ORDER BY accepted_at"
        return [run for (run,) in await self._pool.fetch(query, self._erasure.id, timeout=_SECONDS)]

    async def add_readers(self, scope: Scope, since: datetime) -> None:
        """The words were put where the runs of this user, agent or project can read them."""
        project = scope.project and msgspec.json.encode(scope.project).decode()
        await self._changes(_READERS, *self._whose, since, scope.user, scope.agent, project)

    async def marks(self) -> set[int]:
        query = "SELECT mark FROM erasure_marks WHERE erasure = $1"
        return {row[0] for row in await self._pool.fetch(query, self._erasure.id, timeout=_SECONDS)}

    async def forget(self) -> None:
        await self._changes(_FORGET, self._erasure.id, self._voice)

    async def _changes(self, statement: str, *arguments: object) -> int:
        return int((await self._pool.execute(statement, *arguments, timeout=_SECONDS)).split()[-1])
