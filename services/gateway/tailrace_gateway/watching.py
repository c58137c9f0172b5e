"""Reading a run from its journal. The bus only says when to look, so no lost message matters."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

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

    async def last_event(self, tenant: str, run: str) -> Event[Fact]:
        entry = await self._journal.last(tenant, run) if names.RUN.fullmatch(run) else None
        if entry is None:
            raise no_such_run(run)
        return entry.events[-1]

    async def view(self, tenant: str, run: str, wait: float) -> RunView:
        """Wait up to `wait` seconds for the run to end, or to come to need a person."""
        if not wait or not names.RUN.fullmatch(run):
            return view_of(await self.last_event(tenant, run))
        halted = asyncio.Event()

        async def on_halt(_: Msg) -> None:
            halted.set()

        loop = asyncio.get_running_loop()
        give_up = loop.time() + wait
        async with self._bus.subscribed(subjects.halted(tenant, run), on_halt):
            first = last = await self.last_event(tenant, run)
            while not _has_halted(last, first) and (left := give_up - loop.time()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(halted.wait(), min(left, _LOOK_ANYWAY_SECONDS))
                halted.clear()
                last = await self.last_event(tenant, run)
        return view_of(last)

    async def events(
        self, tenant: str, run: str, after: int, follow: bool
    ) -> AsyncGenerator[tuple[int, bytes] | None, None]:
        """Each event past the ordinal `after`, as JSON, with no gap or repeat; None when idle."""
        live: asyncio.Queue[bytes] = asyncio.Queue(_BUFFERED_EVENTS)

        async def on_progress(message: Msg) -> None:
            with suppress(asyncio.QueueFull):  # A slow reader finds the gap, and reads the journal.
                live.put_nowait(message.data)

        position = 0
        async with self._bus.subscribed(subjects.progress(tenant, run), on_progress):
            while True:
                for entry in await self._journal.read(tenant, run, position):
                    position = entry.position
                    for event in entry.events:
                        if event.ordinal > after:
                            after = event.ordinal
                            yield after, msgspec.json.encode(event)
                        if isinstance(event.data, RunResult):
                            return
                if not follow:
                    return
                try:
                    while True:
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
                except msgspec.ValidationError:
                    continue  # Too large to be published with its data.


def _has_halted(last: Event[Fact], first_seen: Event[Fact]) -> bool:
    newly_parked = (
        last.ordinal > first_seen.ordinal and status_after(last.data) == "outcome_unknown"
    )
    return newly_parked or isinstance(last.data, RunResult)
