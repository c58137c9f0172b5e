"""Payloads that are too large for one message."""

import asyncio
import io

from nats.js.errors import NotFoundError
from nats.js.object_store import ObjectStore

from tailrace.bus.connection import Bus, translated

_TRANSFER_SECONDS = 30


class Objects:
    def __init__(self, bus: Bus, bucket: str) -> None:
        self._store = ObjectStore(name=bucket, stream=f"OBJ_{bucket}", js=bus.nc.jetstream())

    async def put(self, name: str, payload: bytes) -> None:
        with translated():
            await self._store.put(name, payload)

    async def get(self, name: str) -> bytes:
        # Without a buffer to write into, the client joins chunks in quadratic time.
        buffer = io.BytesIO()
        with translated():
            async with asyncio.timeout(_TRANSFER_SECONDS):
                await self._store.get(name, writeinto=buffer)
        return buffer.getvalue()

    async def delete(self, name: str) -> None:
        with translated():
            try:
                await self._store.delete(name)
            except NotFoundError:
                return

    async def names(self) -> list[str]:
        with translated():
            try:
                return [info.name for info in await self._store.list(ignore_deletes=True)]
            except NotFoundError:
                return []
