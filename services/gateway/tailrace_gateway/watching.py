"""Reading a run from its journal. The bus only says when to look, so no lost message matters."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from msgspec import structs

from tailrace.bus import Bus
from tailrace.bus.control import Mirrored, switch_stopping
from tailrace.bus.journal import JetStreamJournal
from tailrace.engine.endings import status_after
from tailrace.errors import NotFound
from tailrace.ports import Entry
from tailrace_gateway.live_events import LOOK_ANYWAY_SECONDS, Frames, Listener
from tailrace_schemas import names, subjects
from tailrace_schemas.api import RunPending, Switch
from tailrace_schemas.approvals import Approval
from tailrace_schemas.events import APPROVAL_REQUESTED, Event
from tailrace_schemas.facts import Fact, RunAccepted, RunReleased, RunResult, RunUndoing

type RunView = RunResult | RunPending


def no_such_run(run: str) -> NotFound:
    return NotFound(f"There is no run {run[:64]!r}; it may be past its retention.")


async def read_run(journal: JetStreamJournal, tenant: str, run: str) -> list[Entry]:
    entries = await journal.read(tenant, run) if names.RUN.fullmatch(run) else []
    if not entries:
        raise no_such_run(run)
    return entries


def view_of(last: Event[Fact]) -> RunView:
    if isinstance(last.data, RunResult):
        return last.data
    reason = last.data.message if isinstance(last.data, RunReleased) else ""
    if isinstance(asked := last.data, Approval) and asked.status == "pending":
        reason = f"Waiting for a person to decide {asked.id}, on {asked.tool}."
    if isinstance(last.data, RunUndoing):
        reason = f"Undoing its effects. {last.data.error.message}"
    if isinstance(last.data, RunAccepted) and last.data.joins_session:
        reason = "Waiting for its turn in the session."
    return RunPending(last.run, status_after(last.data), reason)  # type: ignore[arg-type]


class Watcher:
    def __init__(self, bus: Bus, switches: Mirrored[Switch]) -> None:
        self._bus = bus
        self._switches = switches
        self._journal = JetStreamJournal(bus)
        self._listeners: set[Listener] = set()
        self._dismissed = False

    def dismiss(self) -> None:
        """The gateway is stopping: answer those who wait, and end the streams."""
        self._dismissed = True
        for listener in self._listeners:
            listener.dismiss()

    @asynccontextmanager
    async def listening(self, *wanted: str) -> AsyncIterator[Listener]:
        listener = Listener()
        listener.dismissed = self._dismissed
        self._listeners.add(listener)
        async with AsyncExitStack() as stack:
            stack.callback(self._listeners.remove, listener)
            for subject in wanted:
                await stack.enter_async_context(self._bus.subscribed(subject, listener.hear))
            yield listener

    async def last_event(self, tenant: str, run: str) -> Event[Fact]:
        entry = await self._journal.last(tenant, run) if names.RUN.fullmatch(run) else None
        if entry is None:
            raise no_such_run(run)
        return entry.events[-1]

    async def view(self, tenant: str, run: str, wait: float) -> RunView:
        """Wait up to `wait` seconds for the run to end, or to come to need a person."""
        if not wait or not names.RUN.fullmatch(run):
            return self._explained(await self.last_event(tenant, run))
        give_up = time.monotonic() + wait
        async with self.listening(subjects.halted(tenant, run)) as halted:
            first = last = await self.last_event(tenant, run)
            while not (_has_halted(last, first) or self._dismissed):
                if (left := give_up - time.monotonic()) <= 0:
                    break
                await halted.take(min(left, LOOK_ANYWAY_SECONDS))
                last = await self.last_event(tenant, run)
        return self._explained(last)

    def _explained(self, last: Event[Fact]) -> RunView:
        """A run that a stop switch keeps in the queue has no event that says so."""
        view = view_of(last)
        if view.status == "queued" and (
            switch := switch_stopping(self._switches.items, last.tenant, last.agent)
        ):
            return structs.replace(view, reason=f"The stop switch is on. {switch.reason}".strip())
        return view

    async def events_so_far(self, tenant: str, run: str, after: int) -> bytes:
        return b"".join(Frames(after).of(await read_run(self._journal, tenant, run)))

    async def events(self, tenant: str, run: str, after: int) -> AsyncGenerator[bytes]:
        """Each event past the ordinal `after`, with no gap or repeat, and text as it is written."""
        async with (
            self.listening(subjects.progress(tenant, run), subjects.text(tenant, run)) as live,
            aclosing(Frames(after).follow(self._journal, tenant, run, live)) as frames,
        ):
            async for frame in frames:
                yield frame


def _has_halted(last: Event[Fact], first_seen: Event[Fact]) -> bool:
    is_parked = last.type == APPROVAL_REQUESTED or status_after(last.data) == "outcome_unknown"
    # Only newly, or a caller who waits for the result of a parked run would spin.
    newly_parked = is_parked and last.ordinal > first_seen.ordinal
    return newly_parked or isinstance(last.data, RunResult)
