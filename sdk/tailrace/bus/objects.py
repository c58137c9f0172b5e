"""Payloads that are too large for one message, as numbered chunks that never change.

The client library's object store replaces an object by writing new chunks and purging the old, and
purges the new ones if the last answer is lost. A repeated put could so destroy a payload that the
journal already names. Here a name always means the same bytes, and repeating a put is harmless.
"""

from tailrace.bus.connection import Bus
from tailrace.errors import Unavailable
from tailrace_schemas import subjects

CHUNK_BYTES = 512 << 10


class MissingPayload(Unavailable):
    pass


class Objects:
    """A name is one token of a subject."""

    def __init__(self, bus: Bus, bucket: str) -> None:
        self._bus = bus
        self._bucket = bucket
        self._stream = f"OBJ_{bucket}"

    async def put(self, name: str, payload: bytes) -> None:
        # The last chunk is short, empty if need be, which is how a reader knows the end.
        for number, start in enumerate(range(0, len(payload) + 1, CHUNK_BYTES)):
            await self._bus.store(self._chunk(name, number), payload[start : start + CHUNK_BYTES])

    async def get(self, name: str) -> bytes:
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == CHUNK_BYTES:
            subject = self._chunk(name, len(chunks))
            chunk = await self._bus.stored(self._stream, last_by_subj=subject)
            if chunk is None:
                raise MissingPayload(f"A payload is not in {self._bucket}.")
            chunks.append(chunk.data)
        return b"".join(chunks)

    async def delete(self, name: str) -> None:
        await self._bus.api(f"STREAM.PURGE.{self._stream}", {"filter": self._chunk(name, "*")})

    async def names(self) -> list[str]:
        """Of every payload, whole or begun."""
        names: list[str] = []
        while True:
            page = {"subjects_filter": self._chunk("*", 0), "offset": len(names)}
            info = await self._bus.api(f"STREAM.INFO.{self._stream}", page)
            found = info["state"].get("subjects", {})
            names += (subject.split(".")[-2] for subject in found)
            if not found or len(names) >= info["total"]:
                return names

    def _chunk(self, name: str, number: int | str) -> str:
        return subjects.chunk(self._bucket, name, number)
