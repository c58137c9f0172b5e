"""Reading a run from its journal. The bus only says when to look, so no lost message matters."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
from nats.aio.msg import Msg

from tailrace.bus import Bus
from tailrace.bus.journal import JetStreamJournal, decode_event
from tailrace.engine.endings import status_after
from tailrace.errors import NotFound
from tailrace_schemas import names, subjects
from tailrace_schemas.api import RunPending
from tailrace_schemas.events import RESULT_TYPES, Event
from tailrace_schemas.facts import Fact, RunReleased, RunResult

type RunView = RunResult | RunPending

_LOOK_ANYWAY_SECONDS = 5
_BUFFERED_EVENTS = 64


def no_such_run(run: str) -> NotFound:
    return NotFound(f"There is no run {run[:64]!r}; it may be past its retention.")


def view_of(last: Event[Fact]) -> RunView:
    if isinstance(last.data, RunResult):
        return last.data
    reason = last.data.message if isinstance(last.data, RunReleased) else ""
    return RunPending(last.run, status_after(last.data), reason)  # type: ignore[arg-type]


class Watcher:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._journal = JetStreamJournal(bus)
        self._listeners: set[asyncio.Queue[bytes]] = set()
        self._dismissed = False

    def dismiss(self) -> None:
        """The gateway is stopping: answer those who wait, and end the streams."""
        self._dismissed = True
        for listener in self._listeners:
            _offer(listener, b"")

    @asynccontextmanager
    async def _listening(self, subject: str) -> AsyncIterator[asyncio.Queue[bytes]]:
        heard: asyncio.Queue[bytes] = asyncio.Queue(_BUFFERED_EVENTS)

        async def hear(message: Msg) -> None:
            _offer(heard, message.data)

        self._listeners.add(heard)
        try:
            async with self._bus.subscribed(subject, hear):
                yield heard
        finally:
            self._listeners.remove(heard)

    async def last_event(self, tenant: str, run: str) -> Event[Fact]:
        entry = await self._journal.last(tenant, run) if names.RUN.fullmatch(run) else None
        if entry is None:
            raise no_such_run(run)
        return entry.events[-1]

    async def view(self, tenant: str, run: str, wait: float) -> RunView:
        """Wait up to `wait` seconds for the run to end, or to come to need a person."""
        if not wait or not names.RUN.fullmatch(run):
            return view_of(await self.last_event(tenant, run))
        give_up = time.monotonic() + wait
        async with self._listening(subjects.halted(tenant, run)) as halted:
            first = last = await self.last_event(tenant, run)
            while not (_has_halted(last, first) or self._dismissed):
                if (left := give_up - time.monotonic()) <= 0:
                    break
                with suppress(TimeoutError):
                    await asyncio.wait_for(halted.get(), min(left, _LOOK_ANYWAY_SECONDS))
                last = await self.last_event(tenant, run)
        return view_of(last)

    async def events(
        self, tenant: str, run: str, after: int, follow: bool
    ) -> AsyncGenerator[tuple[int, bytes] | None, None]:
        """Each event past the ordinal `after`, as JSON, with no gap or repeat; None when idle."""
        position = 0
        async with self._listening(subjects.progress(tenant, run)) as live:
            while True:
                for entry in await self._journal.read(tenant, run, position):
                    position = entry.position
                    for event in entry.events:
                        if event.ordinal > after:
                            after = event.ordinal
                            yield after, msgspec.json.encode(event)
                        if isinstance(event.data, RunResult):
                            return
                if not follow or self._dismissed:
                    return
                try:
                    while not self._dismissed:
                        encoded = await asyncio.wait_for(live.get(), _LOOK_ANYWAY_SECONDS)
                        seen = decode_event(encoded)
                        if seen.ordinal > after + 1:
                            break
                        if seen.ordinal > after:
                            after = seen.ordinal
                            yield after, encoded
                        if seen.type in RESULT_TYPES.values():
                            return
                except TimeoutError:
                    yield None
                except msgspec.DecodeError:
                    continue  # A dismissal, or an event too large to be published with its data.


def _offer(listener: asyncio.Queue[bytes], heard: bytes) -> None:
    with suppress(asyncio.QueueFull):  # A slow reader finds the gap, and reads the journal.
        listener.put_nowait(heard)


def _has_halted(last: Event[Fact], first_seen: Event[Fact]) -> bool:
    newly_parked = (
        last.ordinal > first_seen.ordinal and status_after(last.data) == "outcome_unknown"
    )
    return newly_parked or isinstance(last.data, RunResult)
