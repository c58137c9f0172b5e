"""One append as it is stored, and reading one.

A runner may put any bytes on its own run's subject, so nothing in a record is taken on trust.
"""

from typing import Any

import msgspec

from tailrace.errors import TailraceError
from tailrace_schemas.events import Event

_LONGEST_NAME = 256
_YEARS = range(1970, 9000)


class Forged(TailraceError):
    """A record that no release of Tailrace writes."""


class Record(msgspec.Struct, omit_defaults=True):
    """Stream sequences stay here, out of the events that users see."""

    previous: int
    events: Any = ()
    payload: str = ""
    """The object that holds the events instead, when they are large."""
    signature: str = ""
    """Of the acceptance that it begins with."""
    revision: str = ""
    """The gateway's signature on all its events, if they replace those of the records before."""


class RawRecord(msgspec.Struct):
    previous: int
    events: list[msgspec.Raw] = []
    payload: str = ""
    signature: str = ""
    revision: str = ""

    @property
    def is_tombstone(self) -> bool:
        return not self.events and not self.payload


_decode_raw_record = msgspec.json.Decoder(RawRecord).decode
decode_event = msgspec.json.Decoder(Event[msgspec.Raw]).decode


def decode_record(body: bytes) -> RawRecord:
    try:
        return _decode_raw_record(body)
    except (ValueError, RecursionError):
        raise Forged("A message in the journal is not a record.") from None


def is_sound(event: Event[msgspec.Raw], tenant: str, run: str) -> bool:
    """Readers put these fields into headers and Postgres."""
    return (
        event.run == run
        and event.tenant == tenant
        and 0 < event.ordinal < 2**31
        and event.id == f"{run}.{event.ordinal}"
        and max(len(event.user), len(event.agent)) <= _LONGEST_NAME
        and "\0" not in event.user + event.agent
        and event.time.tzinfo is not None
        and event.time.year in _YEARS
    )
