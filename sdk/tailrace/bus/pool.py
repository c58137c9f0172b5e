"""A runner's connection, in its pool's own account.

It pulls wakes and appends to journals directly. JetStream cannot limit a read by subject, so it
reads through the gateway, which shows it only what the permit in hand covers.
"""

from contextvars import ContextVar
from typing import Annotated

import msgspec

from tailrace.bus.connection import Bus, StoredMessage
from tailrace.bus.seals import Permit
from tailrace.config import Settings
from tailrace_schemas import subjects
from tailrace_schemas.catalogue import AgentSpec

PAGE = "page"

permit_in_hand = ContextVar("permit", default=Permit())  # noqa: B039  (only a wake's is ever renewed)
"""Of the run that this task works for. It goes with every call and read."""


class Read(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    permit: Permit
    stream: str
    seq: int = 0
    last_by_subj: str = ""


class ReadPage(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of the permit's own run."""

    permit: Permit
    start: Annotated[int, msgspec.Meta(gt=0)]


type Page = list[tuple[int, bytes]]
"""Records with their positions, oldest first."""


class Registration(msgspec.Struct, frozen=True):
    agents: list[AgentSpec]
    partitions: int
    ack_wait: Annotated[float, msgspec.Meta(gt=0, le=86_400)]
    """The runners' own, by which they time their heartbeats."""


_decode_found = msgspec.json.Decoder(StoredMessage | None).decode
_decode_page = msgspec.json.Decoder(Page).decode
_decode_permit = msgspec.json.Decoder(Permit | None).decode


class PoolBus(Bus):
    def __init__(self, settings: Settings, pool: str) -> None:
        super().__init__(settings, f"runner-{pool}")
        self.pool = pool

    def seal(self, tenant: str, run: str) -> str:
        return permit_in_hand.get().seal or "none"

    async def stored(self, stream: str, **which: int | str) -> StoredMessage | None:
        read = msgspec.json.encode({"permit": permit_in_hand.get(), "stream": stream, **which})
        found: StoredMessage | None
        found = _decode_found(await self.request(subjects.pool_read(self.pool), read))
        return found

    async def page(self, start: int) -> Page:
        read = msgspec.json.encode(ReadPage(permit_in_hand.get(), start))
        page: Page = _decode_page(await self.request(subjects.from_pool(self.pool, PAGE), read))
        return page

    async def renewed(self, permit: Permit) -> Permit | None:
        """None once its run has ended."""
        asked = msgspec.json.encode(permit)
        fresh: Permit | None
        fresh = _decode_permit(await self.request(subjects.pool_renewal(self.pool), asked))
        return fresh
