"""Finding parents that wait although no child of theirs is at work.

A parent is seen to when it asks for children and when one ends. But a read of the journal can lag,
as a deposed leader's does, and that look then finds nothing to do.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from tailrace.errors import Unavailable
from tailrace.postgres import Pool, reachable

_REST_SECONDS = 30.0
_IDLE = """
SELECT tenant, id FROM runs WHERE stage = 'children' AND NOT EXISTS (
    SELECT FROM runs child WHERE child.parent = runs.id AND child.finished_at IS NULL
) ORDER BY random() LIMIT 500
"""


async def keep_finding_idle_parents(pool: Pool, see_to: Callable[[str, str], object]) -> NoReturn:
    while True:
        await asyncio.sleep(_REST_SECONDS)
        with suppress(Unavailable), reachable():
            for tenant, run in await pool.fetch(_IDLE):
                see_to(tenant, run)
