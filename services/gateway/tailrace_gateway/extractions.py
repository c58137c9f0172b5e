"""Beginning the run that extracts facts from a completed one."""

from contextlib import suppress

import msgspec
from msgspec import Raw

from tailrace.bus.journal import JetStreamJournal
from tailrace.engine.learning import extraction_of
from tailrace.errors import Unavailable
from tailrace.ports import Fenced
from tailrace.recorder import Recorder
from tailrace_gateway.intake import impatiently
from tailrace_schemas.events import Event


class _Result(msgspec.Struct):
    extraction: str | None = None


_decode = msgspec.json.Decoder(_Result).decode


async def begin_extraction(journal: JetStreamJournal, result: Event[Raw]) -> bool:
    """If the result names one. False if it must be tried again; the fence lets it begin once."""
    if _decode(result.data).extraction is None:
        return True
    try:
        async with impatiently():
            if entries := await journal.read(result.tenant, result.run):
                state, accepted = extraction_of(Recorder.over(journal, entries).state)
                recorder = Recorder(journal, state)
                recorder.record(accepted)
                with suppress(Fenced):
                    await recorder.commit()
    except Unavailable:
        return False
    return True
