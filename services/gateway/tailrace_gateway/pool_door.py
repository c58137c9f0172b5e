"""What runners ask of the gateway. A runner hosts a team's code, so each request is checked."""

import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import msgspec
from nats.aio.msg import Msg

from tailrace.bus import Bus
from tailrace.bus.calls import TRANSIT_NAME, each, serve
from tailrace.bus.connection import REQUEST_SECONDS, StoredMessage
from tailrace.bus.control import SWITCHES, agents_of
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.objects import CHUNK_BYTES, Objects
from tailrace.bus.pages import read_page
from tailrace.bus.pool import PAGE, Page, Read, ReadPage, Registration
from tailrace.bus.records import decode_event
from tailrace.bus.remote import SWAP_KEY, is_tenants_key
from tailrace.bus.seals import Permit
from tailrace.bus.streams import wrong_partitions
from tailrace.bus.work import declare_pool
from tailrace.errors import Unavailable
from tailrace.postgres import Pool
from tailrace.tasks import Spawned
from tailrace_gateway import pool_keys
from tailrace_gateway.permits import renewed
from tailrace_schemas import names, subjects
from tailrace_schemas.events import CONTENT_TYPE, TEXT_DELTA

log = logging.getLogger("tailrace.gateway")

_STRUCTURED = {"Content-Type": CONTENT_TYPE}
_CHUNK = re.compile(r"chunk\.([A-Z]+)\.([a-z0-9_/-]+)\.[0-9]+")


class PoolDoor:
    def __init__(self, bus: Bus, db: Pool) -> None:
        self._renew = partial(renewed, bus, db)
        self._bus = bus
        self._journal = JetStreamJournal(bus)
        self._keys = pool_keys.PoolKeys(bus)
        self._answering = Spawned()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        try:
            async with (
                self._serving(subjects.pool_read("*"), Read, self._read),
                self._serving(subjects.from_pool("*", PAGE), ReadPage, self._page),
                self._serving(subjects.pool_registration("*"), Registration, self._register),
                self._serving(subjects.pool_renewal("*"), Permit, self._renew),
                serve(self._bus, SWAP_KEY, each(self._keys.swap)),
            ):
                yield
        finally:
            await self._answering.finish(grace=REQUEST_SECONDS)

    def relaying_text(self) -> AbstractAsyncContextManager[None]:
        """For the leader alone, which keeps a reply's pieces in order."""
        return self._bus.subscribed(subjects.pool_text("*", "*"), self._relay)

    def _serving[Request](
        self, subject: str, kind: type[Request], handle: Callable[[str, Request], Awaitable[object]]
    ) -> AbstractAsyncContextManager[None]:
        async def answer(message: Msg) -> None:
            reply, pool = b"", message.subject.split(".")[1]
            try:
                request = msgspec.json.decode(message.data, type=kind)
                reply = msgspec.json.encode(await handle(pool, request))
            except (ValueError, RecursionError):
                log.warning("The pool %s sent a %s that cannot be read.", pool, kind.__name__)
            except Unavailable as error:
                log.debug("%s", error)
            await self._bus.reply(message, reply)

        async def receive(message: Msg) -> None:
            self._answering.start(answer(message))

        return self._bus.subscribed(subject, receive, queue="gateway", drain=True)

    async def _read(self, _: str, read: Read) -> StoredMessage | None:
        """What the permit does not cover is the same as nothing."""
        permit, subject = read.permit, read.last_by_subj
        chunk = _CHUNK.fullmatch(subject)
        if chunk and chunk[1] == subjects.TRANSIT_BUCKET and TRANSIT_NAME.fullmatch(chunk[2]):
            return await self._take_in_transit(chunk[2], subject)
        if subject == f"$KV.{subjects.CONTROL_BUCKET}.{SWITCHES}":
            return await self._bus.stored(f"KV_{subjects.CONTROL_BUCKET}", last_by_subj=subject)
        if not self._bus.sealer.has_issued(permit):
            return None
        if lapse := permit.lapse():
            raise lapse
        if (key := subject.removeprefix(pool_keys.SUBJECT)) != subject:
            return await self._keys.read(permit, key) if is_tenants_key(permit, key) else None
        stream, own = self._journal.locate(permit.tenant, permit.run)
        if read.seq > 0:
            found = await self._bus.stored(stream, seq=read.seq)
            return found if found is not None and found.subject == own else None
        if chunk and chunk[2].startswith(self._journal.payload_prefix(permit.tenant, permit.run)):
            stream = f"OBJ_{subjects.PAYLOADS_BUCKET}"
        elif subject != own:
            return None
        return await self._bus.stored(stream, last_by_subj=subject)

    async def _page(self, _: str, read: ReadPage) -> Page:
        permit = read.permit
        if not self._bus.sealer.has_issued(permit):
            return []
        if lapse := permit.lapse():
            raise lapse
        stream, own = self._journal.locate(permit.tenant, permit.run)
        return await read_page(self._bus, stream, own, read.start)

    async def _take_in_transit(self, name: str, subject: str) -> StoredMessage | None:
        """A large answer, whose random name only its asker was told."""
        found = await self._bus.stored(f"OBJ_{subjects.TRANSIT_BUCKET}", last_by_subj=subject)
        if found is not None and len(found.data) < CHUNK_BYTES:
            with suppress(Unavailable):  # It expires anyway.
                await Objects(self._bus, subjects.TRANSIT_BUCKET).delete(name)
        return found

    async def _register(self, pool: str, wanted: Registration) -> str:
        """What is wrong, or nothing."""
        settings, agents = self._bus.settings, {spec.name for spec in wanted.agents}
        if wanted.partitions != (partitions := settings.storage.partitions):
            return wrong_partitions(wanted.partitions, partitions)
        if not all(map(names.AGENT.fullmatch, agents)):
            return "An agent's name is 1 to 64 letters, digits, - or _."
        for other in settings.all_pools.keys() - {pool}:
            theirs = agents_of(self._bus, other)
            await theirs.refresh()
            if shared := agents & {spec.name for spec in theirs.items}:
                return (
                    f"The pools {pool} and {other} both have an agent named {min(shared)!r}. Rename"
                    f" one or, if it has moved, run `tailrace register --pool {other}` first."
                )
        await declare_pool(self._bus, pool, wanted.ack_wait)
        await agents_of(self._bus, pool).change(lambda _: wanted.agents)
        return ""

    async def _relay(self, message: Msg) -> None:
        try:
            event = decode_event(message.data)
        except (ValueError, RecursionError):
            return
        seal = message.subject.rpartition(".")[2]
        if event.type == TEXT_DELTA and self._bus.sealer.is_seal(seal, event.tenant, event.run):
            await self._bus.publish(
                subjects.text(event.tenant, event.run), message.data, _STRUCTURED
            )
