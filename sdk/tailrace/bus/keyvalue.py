"""A JetStream key-value bucket, read from its leader so that a get never lags a swap."""

from tailrace.bus.connection import FENCE_HEADER, WRONG_LAST_SEQUENCE, Bus, Refused
from tailrace.ports import Versioned


class JetStreamKeyValue:
    def __init__(self, bus: Bus, bucket: str) -> None:
        self._bus = bus
        self._bucket = bucket

    async def get(self, key: str) -> Versioned | None:
        message = await self._bus.stored(f"KV_{self._bucket}", last_by_subj=self._subject(key))
        return None if message is None else Versioned(message.data, message.seq)

    async def swap(self, key: str, value: bytes, revision: int) -> int | None:
        try:
            return await self._bus.store(self._subject(key), value, {FENCE_HEADER: str(revision)})
        except Refused as error:
            if error.err_code == WRONG_LAST_SEQUENCE:
                return None
            raise

    def _subject(self, key: str) -> str:
        return f"$KV.{self._bucket}.{key}"
