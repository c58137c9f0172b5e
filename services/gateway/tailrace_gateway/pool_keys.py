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
_FINISHED = "done", "undone"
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
        is_own = record.person == names.person(permit.tenant, permit.bounds.user)
        if record.person and not is_own:
            found.data = msgspec.json.encode(structs.replace(record, content=""))
        if record.state not in _FINISHED:
            found.seq = self._stamped(key, found.seq)
        elif record.state == "done" and is_own:
            found.seq = self._stamped(key, found.seq, "undone")
        return found

    async def swap(self, swap: Swap) -> int:
        try:
            record = _decode(swap.value)
        except (ValueError, RecursionError):
            raise InvalidInput("That is not the record of an operation.") from None
        revision = swap.revision % (1 << _REVISION_BITS)
        permitted = (self._stamped(swap.key, revision, only) for only in ("", record.state))
        if revision and swap.revision not in permitted:
            raise AccessDenied(
                "A runner may change only an operation that it read as unfinished, "
                "or mark one of its own user's as undone."
            )
        written = await self._keys.swap(swap.key, swap.value, revision) or 0
        is_open = written and record.state not in _FINISHED
        return self._stamped(swap.key, written) if is_open else written

    def _stamped(self, key: str, revision: int, only: str = "") -> int:
        """`only` is the one state that the record may be changed to."""
        return self._bus.sealer.stamp(f"{key} {only}", revision) << _REVISION_BITS | revision
