"""Telling whether a stream's snapshot is whole.

If a file of the stream is removed while the server reads it, as a purge or an acknowledgement can
cause, an older server ends its tar with `errors.txt` and still reports success. A snapshot is in
S2, for which Python has no library. Its frames are independent, so only the last are decoded.
"""

import os
from collections import deque
from collections.abc import Mapping
from pathlib import Path

_COMPRESSED, _PLAIN = 0, 1
_FIRST_SKIPPABLE = 0x80
_CHECKSUM = 4
_COMPLETE = "204"
_TAR_BLOCK = 512
_TAR_END = bytes(2 * _TAR_BLOCK)
_NEWER_FORMAT, _NEWER_END = b"NATSARC1", bytes(5)  # From nats-server 2.15 on.
_TAIL = 4 * _TAR_BLOCK
_ERRORS = b"errors.txt".ljust(100, b"\0")
_REPEATS = {5: (1, 4), 6: (2, 1 << 8), 7: (3, 1 << 16)}
"""By a long repeat's code: how many bytes its length takes, and what is added to that."""


def flaw_in(snapshot: Path, status: Mapping[str, str]) -> str | None:
    """`status` is the headers of the message that ended it."""
    if status.get("Status", _COMPLETE) != _COMPLETE:
        return status.get("Description", "the server gave up")
    try:
        tail = tail_of(snapshot, _TAIL)
    except (ValueError, IndexError):
        return "a part of it was lost on the way"
    with snapshot.open("rb") as file:
        end = _NEWER_END if _NEWER_FORMAT in file.read(64) else _TAR_END
    if not tail.endswith(end):
        return "it was cut short"
    if tail.startswith(_ERRORS):
        return tail[_TAR_BLOCK:].rstrip(b"\0").decode(errors="replace")
    return None


def tail_of(snapshot: Path, wanted: int) -> bytes:
    """So many of its last bytes, once expanded."""
    frames = deque[tuple[int, int, int]](maxlen=wanted)
    with snapshot.open("rb") as file:
        while header := file.read(4):
            kind, size = header[0], int.from_bytes(header[1:], "little")
            if kind in (_COMPRESSED, _PLAIN):
                frames.append((kind, file.tell() + _CHECKSUM, size - _CHECKSUM))
            elif kind < _FIRST_SKIPPABLE:
                raise ValueError("not a frame")
            file.seek(size, os.SEEK_CUR)
        if file.tell() != snapshot.stat().st_size:
            raise ValueError("the last frame is not whole")
        tail = b""
        while frames and len(tail) < wanted:
            kind, start, size = frames.pop()
            file.seek(start)
            body = file.read(size)
            tail = (_expanded(body) if kind == _COMPRESSED else body) + tail
    return tail[-wanted:]


def _expanded(block: bytes) -> bytes:
    """Snappy's block format, in which S2 lets an offset of 0 repeat the one before."""
    at = offset = 0
    out = bytearray()

    def number(size: int) -> int:
        nonlocal at
        at += size
        return int.from_bytes(block[at - size : at], "little")

    while number(1) & 0x80:  # The expanded length.
        pass
    while at < len(block):
        code, kind = divmod(number(1), 4)
        if kind == 0:
            length = 1 + (code if code < 60 else number(code - 59))
            out += block[at : at + length]
            at += length
            continue
        if kind != 1:
            length, offset = 1 + code, number(2 if kind == 2 else 4)
        elif near := (code >> 3) << 8 | number(1):
            length, offset = 4 + (code & 7), near
        else:
            size, least = _REPEATS.get(code & 7, (0, code & 7))
            length = 4 + least + number(size)
        if not 0 < offset <= len(out):
            raise ValueError("a copy from nowhere")
        start = len(out) - offset
        out += (out[start : start + length] * (length // offset + 1))[:length]
    return bytes(out)
