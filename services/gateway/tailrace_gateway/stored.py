"""Reading and deleting a stream's messages, with no consumer."""

from datetime import datetime

import msgspec

from tailrace.bus import Bus
from tailrace.bus.connection import Refused

_NO_MESSAGE = 10037


class Stored(msgspec.Struct):
    subject: str
    seq: int
    time: datetime
    hdrs: bytes = b""
    data: bytes = b""

    @property
    def headers(self) -> dict[str, str]:
        lines = self.hdrs.decode(errors="replace").split("\r\n")[1:]
        fields = (line.partition(":") for line in lines if line)
        return {name.strip(): value.strip() for name, _, value in fields}


async def next_stored(bus: Bus, stream: str, subject: str, start: int) -> Stored | None:
    """The first message on `subject` that is left from the sequence `start` on."""
    try:
        found = await bus.api(f"STREAM.MSG.GET.{stream}", {"seq": start, "next_by_subj": subject})
    except Refused as error:
        if error.err_code == _NO_MESSAGE:
            return None
        raise
    return msgspec.convert(found["message"], Stored)


async def discard(bus: Bus, stream: str, sequence: int, *, overwrite: bool = False) -> None:
    """Delete a message, if it is still there. Overwriting its bytes takes some milliseconds."""
    try:
        request = {"seq": sequence, "no_erase": not overwrite}
        await bus.api(f"STREAM.MSG.DELETE.{stream}", request, timeout=3)
    except Refused:
        if await bus.stored(stream, seq=sequence):
            raise
