"""Business keys as a pool has them: another user's result is hidden, and what is done stays done.

The revision that a runner is told is stamped if the record is still open. So a change proves what
it replaces, and the gateway need not read the record again.
"""

import msgspec
from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.connection import StoredMessage
from tailrace.bus.keyvalue import JetStreamKeyValue
from tailrace.bus.remote import Swap
from tailrace.bus.seals import Permit
from tailrace.driver.operations import Record
from tailrace.errors import AccessDenied, InvalidInput
from tailrace_schemas import names, subjects

SUBJECT = f"$KV.{subjects.KEYS_BUCKET}."

_REVISION_BITS = 64
_decode = msgspec.json.Decoder(Record).decode


class PoolKeys:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._keys = JetStreamKeyValue(bus, subjects.KEYS_BUCKET)

    async def read(self, permit: Permit, key: str) -> StoredMessage | None:
        found = await self._bus.stored(f"KV_{subjects.KEYS_BUCKET}", last_by_subj=SUBJECT + key)
        if found is None:
            return None
        record = _decode(found.data)
        if record.person not in ("", names.person(permit.tenant, permit.bounds.user)):
            found.data = msgspec.json.encode(structs.replace(record, content=""))
        if record.state != "done":
            found.seq = self._stamped(key, found.seq)
        return found

    async def swap(self, swap: Swap) -> int:
        try:
            record = _decode(swap.value)
        except (ValueError, RecursionError):
            raise InvalidInput("That is not the record of an operation.") from None
        revision = swap.revision % (1 << _REVISION_BITS)
        if revision and swap.revision != self._stamped(swap.key, revision):
            raise AccessDenied("A runner may change only an operation that it read as unfinished.")
        written = await self._keys.swap(swap.key, swap.value, revision) or 0
        return self._stamped(swap.key, written) if written and record.state != "done" else written

    def _stamped(self, key: str, revision: int) -> int:
        return self._bus.sealer.stamp(key, revision) << _REVISION_BITS | revision
