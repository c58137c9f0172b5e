"""The journal and the key-value store, in memory."""

from collections.abc import Sequence
from itertools import count
from threading import Lock

from tailrace.ports import Entry, Fenced, Versioned
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact


class MemoryJournal:
    def __init__(self) -> None:
        self._runs: dict[tuple[str, str], list[Entry]] = {}

    async def append(self, events: Sequence[Event[Fact]], after: int) -> int:
        entries = self._runs.setdefault((events[0].tenant, events[0].run), [])
        entry = Entry(after + 1, list(events))
        if after == len(entries):
            entries.append(entry)
        elif entries[after : after + 1] != [entry]:
            raise Fenced(f"Another writer has taken {events[0].run}.")
        return entry.position

    async def read(self, tenant: str, run: str, after: int = 0) -> list[Entry]:
        return self._runs.get((tenant, run), [])[after:]


class MemoryKeyValue:
    def __init__(self) -> None:
        self._values: dict[str, Versioned] = {}
        self._revisions = count(1)
        self._lock = Lock()  # One store serves every event loop in the process.

    async def get(self, key: str) -> Versioned | None:
        return self._values.get(key)

    async def swap(self, key: str, value: bytes, revision: int) -> int | None:
        with self._lock:
            current = self._values.get(key)
            if revision != (current.revision if current else 0):
                return None
            stored = self._values[key] = Versioned(value, next(self._revisions))
        return stored.revision
