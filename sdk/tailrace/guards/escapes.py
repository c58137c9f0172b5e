"""JSON's escapes: where they are, and which of a text's bytes each decoded byte came from."""

import re
from collections.abc import Iterable, Iterator

# Each is of bounded length, so none can backtrack.
_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
ESCAPE = re.compile(rb'%b\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]' % _HIGH)
_CUT_SHORT = rb"\\(?:u[0-9a-fA-F]{0,3})?"
_ESCAPE_OR_CUT = re.compile(rb"((?:%b(?:%b)?|%b)\Z)|\\." % (_HIGH, _CUT_SHORT, _CUT_SHORT))


def finished(text: bytes) -> int:
    """The text's length without an escape, or a surrogate pair, that its end cuts short."""
    return next((found.start() for found in _ESCAPE_OR_CUT.finditer(text) if found[1]), len(text))


def raw_offsets(text: bytes, offsets: Iterable[int]) -> Iterator[int]:
    """For rising offsets into the decoded text, those into the text. None splits an escape."""
    escapes = ESCAPE.finditer(text)
    escape, saved = next(escapes, None), 0
    for offset in offsets:
        while escape and escape.start() - saved + (size := _decoded_size(escape[0])) <= offset:
            saved += len(escape[0]) - size
            escape = next(escapes, None)
        yield min(offset + saved, escape.start() if escape else len(text))


def _decoded_size(escape: bytes) -> int:
    if len(escape) != len(rb"\u0000"):
        return 1 if len(escape) == len(rb"\n") else 4
    code = int(escape[2:], 16)
    return 1 if code < 0x80 else 2 if code < 0x800 else 3
