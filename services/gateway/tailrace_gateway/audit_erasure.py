"""Taking a person out of the audit log. Each act, its time and its credential stay."""

import msgspec

from tailrace.postgres import Pool
from tailrace_gateway.erasures import Erasure
from tailrace_schemas.erasure import ERASED

# Only a first sieve: `_without` decides.
_CANDIDATES = """
SELECT id, person, audit.details, coalesce(ended.details, '{}')
FROM audit LEFT JOIN audit_outcomes ended USING (id)
WHERE tenant = $1 AND (
    person = coalesce($2, person) OR strpos(audit.details || coalesce(ended.details, ''), $3) > 0
)
"""
_CHANGE = """
WITH ended AS (UPDATE audit_outcomes SET details = $4 WHERE id = $1)
UPDATE audit SET person = $2, details = $3 WHERE id = $1
"""


async def erase_from_audit(pool: Pool, erasure: Erasure) -> int:
    quoted = msgspec.json.encode(erasure.user or "user").decode()
    changes = []
    for row in await pool.fetch(_CANDIDATES, erasure.tenant, erasure.user, quoted, timeout=600):
        entry, person, *details = row
        is_their_act = person is not None and erasure.covers(person)
        details = [_without(erasure, each, is_their_act) for each in details]
        if (changed := (entry, ERASED if is_their_act else person, *details)) != tuple(row):
            changes.append(changed)
    async with pool.acquire() as db, db.transaction():
        await db.execute("SET LOCAL tailrace.erasing = on")
        await db.executemany(_CHANGE, changes, timeout=600)
    return len(changes)


def _without(erasure: Erasure, encoded: str, is_their_act: bool) -> str:
    """Only where a user is meant, so that erasing a user called `admin` hides no role."""
    details = msgspec.json.decode(encoded)
    user = details.get("name" if details.get("scope") == "user" else "user")
    # The name of a user's key often says who they are, and so can the host of their push URL.
    telling = ["user", "name"] if user and erasure.covers(user) else []
    telling += ["host"] if is_their_act else []
    hidden = {field: ERASED for field in telling if field in details}
    return msgspec.json.encode(details | hidden).decode() if hidden else encoded
