"""Beginning the run that extracts facts from a completed one."""

import logging
from contextlib import suppress

import msgspec
from msgspec import Raw

from tailrace.bus.journal import JetStreamJournal
from tailrace.bus.records import Forged
from tailrace.engine.learning import extraction_id, extraction_of
from tailrace.errors import Unavailable
from tailrace.ports import Fenced
from tailrace.recorder import Recorder
from tailrace_gateway.intake import impatiently
from tailrace_schemas.events import Event

log = logging.getLogger("tailrace.gateway")


class _Result(msgspec.Struct):
    extraction: str | None = None


_decode = msgspec.json.Decoder(_Result).decode


async def begin_extraction(journal: JetStreamJournal, result: Event[Raw]) -> bool:
    """If the result names one. False if it must be tried again; the fence lets it begin once."""
    try:
        if _decode(result.data).extraction is None:
            return True
        async with impatiently():
            if entries := await journal.read(result.tenant, result.run):
                source = Recorder.over(journal, entries).state
                state, accepted = extraction_of(source)
                if state.run != extraction_id(source):
                    raise Forged("It names another run as its extraction.")
                recorder = Recorder(journal, state)
                recorder.record(accepted)
                with suppress(Fenced):
                    await recorder.commit()
    except Unavailable:
        return False
    except Exception:
        # A runner wrote the journal, and what it made up must not stop the leader.
        log.exception("No extraction can follow %s", result.run)
    return True
