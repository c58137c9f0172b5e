"""The leading gateway looks at a room when it changes, or when one of its runs halts."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from tailrace.postgres import Connection
from tailrace.tasks import background
from tailrace_gateway.chores import Chore, Chores, Subject, keep_dropping
from tailrace_gateway.gateway import Gateway
from tailrace_gateway.rooms.record import CHANNEL
from tailrace_gateway.rooms.turns import Turns

_SWEEP_SECONDS = 600

_BUSY = "SELECT tenant, id FROM rooms WHERE id IN (SELECT room FROM room_requests)"
# While any of its runs is kept, an erasure needs the room to say whose words that run may hold.
_DROP = """
DELETE FROM rooms WHERE id IN (
    SELECT id FROM rooms WHERE active_at < now() - $1::interval
    AND NOT EXISTS (SELECT FROM runs WHERE room = rooms.id)
    AND NOT EXISTS (SELECT FROM room_requests WHERE room = rooms.id)
    LIMIT 20 FOR UPDATE SKIP LOCKED
) RETURNING id
"""


class Conductor:
    """One term as leader."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._record = gateway.rooms.record
        self._chores = Chores()

    @asynccontextmanager
    async def conducting(self, db: Connection) -> AsyncIterator[None]:
        async with self._chores.announced(db, CHANNEL, self._advancing):
            self._chores.inherit([self._advancing(*row) for row in await self._record.fetch(_BUSY)])
            drop = partial(self._record.fetch, _DROP)
            retention = self._gateway.bus.settings.storage.retention
            async with background(keep_dropping(drop, retention, _SWEEP_SECONDS)):
                yield

    def _advancing(self, tenant: str, room: str) -> tuple[Subject, Chore]:
        return (tenant, room), Turns(self._gateway, tenant, room).advance
