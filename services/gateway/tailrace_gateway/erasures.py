"""The record of erasures: asking for one, awaiting it, and barring its user's tasks meanwhile."""

import asyncio
import secrets
import time
from itertools import count

import msgspec
from msgspec import Struct

from tailrace.bus import Bus
from tailrace.bus.control import Mirrored
from tailrace.errors import Conflict, Unavailable
from tailrace.postgres import Pool, reachable
from tailrace.tasks import backoff
from tailrace_schemas import names, subjects
from tailrace_schemas.erasure import Receipt, Removed

ASKED = subjects.changed("erasures_asked")

_ASK = """
INSERT INTO erasures (id, tenant, user_id) VALUES ($1, $2, $3)
ON CONFLICT (tenant, user_id) WHERE finished_at IS NULL DO UPDATE SET asked = erasures.asked + 1
RETURNING id
"""


class Erased(Conflict):
    """Of a task that is refused this way nothing may be stored, not even a failed run."""


class Erasure(Struct, frozen=True):
    id: str
    tenant: str
    user: str | None
    """None for the whole tenant."""

    def covers(self, user: str) -> bool:
        return self.user in (None, user)


class Bar(Struct, frozen=True):
    erasure: str
    whose: str
    """A digest, since NATS does not overwrite a value that it replaces."""

    @classmethod
    def of(cls, erasure: Erasure) -> "Bar":
        return cls(erasure.id, names.person(erasure.tenant, erasure.user or ""))


class Erasures:
    def __init__(self, bus: Bus, pool: Pool) -> None:
        self._bus = bus
        self._pool = pool
        self.bars = Mirrored(bus, "erasures", Bar)

    async def ask(self, tenant: str, user: str | None) -> str:
        """The id of the erasure, which from now on ends by itself. One under way is joined."""
        with reachable():
            asked = await self._pool.fetchval(
                _ASK, f"era_{secrets.token_hex(8)}", tenant, user or ""
            )
        await self._bus.publish(ASKED)
        return str(asked)

    async def receipt(self, id: str, wait: float) -> Receipt:
        give_up = time.monotonic() + wait
        for looks in count(1):
            with reachable():
                [row] = await self._pool.fetch("SELECT * FROM erasures WHERE id = $1", id)
            if row["finished_at"] is not None:
                removed = msgspec.json.decode(row["removed"], type=Removed)
                return Receipt(id, row["tenant"], row["began_at"], row["finished_at"], removed)
            if time.monotonic() >= give_up:
                break
            await asyncio.sleep(backoff(looks, first=0.05, cap=0.25))
        under_way = f"The erasure {id} is not done yet, and goes on. Ask again for its receipt."
        raise Unavailable(f"{under_way} {row['trouble'] or ''}".strip())

    async def require_none(self, tenant: str, user: str) -> None:
        """Costs nothing unless an erasure is under way."""
        if self._is_barred(tenant, user):
            await self.bars.refresh()  # It may have just ended, and then this is a new start.
            if self._is_barred(tenant, user):
                raise Erased("This user's data is being erased. Send a new task when that is done.")

    def _is_barred(self, tenant: str, user: str) -> bool:
        if not self.bars.items:
            return False
        whose = names.person(tenant, user), names.person(tenant, "")
        return any(bar.whose in whose for bar in self.bars.items)
