"""Writing to a run from outside its runner: read, decide, append, and on losing the fence again."""

from collections.abc import Awaitable, Callable
from datetime import datetime

import msgspec

from tailrace.bus import Bus
from tailrace.bus.work import Eviction
from tailrace.ports import Entry, Fenced
from tailrace.recorder import Recorder
from tailrace_gateway.ballast import InsistentJournal
from tailrace_gateway.intake import impatiently
from tailrace_gateway.watching import read_run
from tailrace_schemas import subjects
from tailrace_schemas.events import Event
from tailrace_schemas.facts import Fact

type Act = Callable[[Recorder, datetime], Awaitable[None]]
"""Records facts, or nothing, given the run and the time of its last event."""


async def amend(
    bus: Bus, tenant: str, run: str, act: Act, just_read: list[Entry] | None = None
) -> Event[Fact]:
    """Return the run's last event."""
    journal = InsistentJournal(bus)
    async with impatiently():
        entries = just_read or await read_run(journal, tenant, run)
        while True:
            recorder = Recorder.over(journal, entries)
            written = [entries[-1].events[-1]]
            recorder.on_commit = written.extend
            try:
                await act(recorder, written[0].time)
                await recorder.commit()
                break
            except Fenced:
                newer = await journal.read(tenant, run, entries[-1].position)
                follows = newer and newer[0].events[0].ordinal > 1  # A revision begins afresh.
                entries = entries + newer if follows else await read_run(journal, tenant, run)
    if len(written) > 1:
        hint = msgspec.json.encode(Eviction(run, recorder.state.ordinal))
        await bus.publish(subjects.evict(recorder.state.accepted.pool), hint)
    return written[-1]
