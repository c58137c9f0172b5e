"""Telling a run whether another is over. From the journal, since the index may be behind."""

from contextlib import AbstractAsyncContextManager

from tailrace.bus import Bus
from tailrace.bus.calls import each, serve
from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.standing import STANDING
from tailrace_schemas import names
from tailrace_schemas.facts import RunResult
from tailrace_schemas.standing import RunNamed, Standing


def answering_standings(bus: Bus) -> AbstractAsyncContextManager[None]:
    journal = JetStreamJournal(bus)

    async def standing(asked: RunNamed) -> Standing:
        home, is_an_id = bus.sealer.mark("home", asked.tenant), names.RUN.fullmatch(asked.run)
        last = await journal.last(asked.tenant, asked.run) if is_an_id else None
        if last is not None and isinstance(result := last.events[-1].data, RunResult):
            return Standing(home, True, result.cost_usd)
        return Standing(home, last is None)

    return serve(bus, STANDING, each(standing))
