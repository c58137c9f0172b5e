"""Business keys: one record per operation, so that it happens once across a tenant's runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec

from tailrace.driver.shift import Shift
from tailrace.tasks import until_available
from tailrace_schemas import names

_MAX_KEPT_BYTES = 512 << 10
_ERASED = "This was done earlier. Its result has been erased."


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    state: Literal["free", "pending", "done", "undone"]
    run: str = ""
    deadline: datetime | None = None
    """While pending: after this the call can no longer take effect."""
    content: str = ""
    trusted: bool = False
    person: str = ""
    """A digest of the user whose run made the call. An erasure finds the record by it."""


def without_result(record: Record) -> Record:
    """Done stays done. A pending one is marked, so that a result which comes late is not kept."""
    if record.state == "free":
        return record
    return Record(record.state, record.run, record.deadline, _ERASED, trusted=True)


_FREE = Record("free")


@dataclass(slots=True)
class Operation:
    """The record as last read. Every change is conditional on nobody else having changed it."""

    shift: Shift
    key: str
    record: Record = _FREE
    before: Record = _FREE
    revision: int = 0

    async def read(self) -> Record:
        found = await until_available(
            lambda: self.shift.host.keys.get(self._name), self.shift.recorder.rng
        )
        if found is not None:
            self.record = msgspec.json.decode(found.value, type=Record)
            self.revision = found.revision
        return self.record

    async def begin(self, deadline: datetime) -> bool:
        self.before = self.record
        run = self.shift.state.run
        return await self._change(Record("pending", run, deadline, person=self._person))

    async def take_back(self) -> None:
        """This try did nothing, which leaves any doubt about an earlier one as it was."""
        await self._change(self.before)

    async def free(self) -> None:
        await self._change(_FREE)

    async def finish(self, content: str, trusted: bool) -> None:
        state = self.shift.state
        done = Record("done", state.run, None, content, trusted, self.record.person or self._person)
        if len(msgspec.json.encode(done)) > _MAX_KEPT_BYTES:
            done = Record("done", done.run, None, self.shift.phrases.too_large_to_keep, True)
        while self.record.state not in ("done", "undone"):
            is_erased = (self.record.run, self.record.content) == (state.run, _ERASED)
            await self._change(without_result(done) if is_erased else done)

    async def mark_undone(self) -> None:
        while (await self.read()).state != "undone":
            await self._change(Record("undone", self.record.run, person=self.record.person))

    def successor(self) -> "Operation":
        """What was undone may be done anew, under a key that its receiver has not seen."""
        return Operation(self.shift, names.digest(self.key, "again"))

    async def _change(self, wanted: Record) -> bool:
        value = msgspec.json.encode(wanted)
        revision = await until_available(
            lambda: self.shift.host.keys.swap(self._name, value, self.revision),
            self.shift.recorder.rng,
        )
        if revision is None:
            return await self.read() == wanted  # A try whose answer was lost may have written it.
        self.record, self.revision = wanted, revision
        return True

    @property
    def is_anothers(self) -> bool:
        """Another user's run made the call, so its result is not for this one."""
        return self.record.person not in ("", self._person)

    @property
    def _person(self) -> str:
        return names.person(self.shift.state.tenant, self.shift.state.user)

    @property
    def _name(self) -> str:
        return f"{self.shift.state.tenant}.{self.key}"
