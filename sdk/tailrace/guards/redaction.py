"""Replacing findings by markers, in plain text and inside the strings of a JSON document."""

import json
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple, Protocol

import msgspec

MARKER_START = b"[REDACTED:"

EDGE = b"\0"
"""Stands for each quote that opens or closes a string, in the JSON that a scanner is shown."""

_SYNTAX = msgspec.json.Decoder(msgspec.Raw)
_STRING = json.JSONDecoder(strict=False)


class Finding(NamedTuple):
    """Offsets count bytes of UTF-8."""

    start: int
    end: int
    kind: str


class Finder(Protocol):
    def find(self, text: bytes) -> list[Finding]:
        """Findings in order, none overlapping another."""


class TooDeep(Exception):
    """Whether the text is JSON cannot be told."""


def is_json(text: bytes) -> bool:
    try:
        # JSON allows half a surrogate pair, and msgspec does not.
        _SYNTAX.decode(text.replace(b"\\ud", b"\\u0").replace(b"\\uD", b"\\u0"))
    except msgspec.DecodeError:
        return False
    except RecursionError as error:
        raise TooDeep from error
    return True


def redact_text(text: bytes, finder: Finder) -> tuple[bytes, set[str]]:
    """The redacted text, and the kinds that were found."""
    findings = finder.find(text)
    if not findings:
        return text, set()
    return _splice(text, findings), {finding.kind for finding in findings}


def redact_json(document: bytes, finder: Finder) -> tuple[bytes, set[str]]:
    """As `redact_text`, for valid JSON. Only the strings that hold a finding are rewritten."""
    view = _unescaped(document)
    findings = finder.find(view)
    if not findings:
        return document, set()
    by_piece: dict[int, list[Finding]] = {}
    for piece, finding in _inside_strings(view, findings):
        by_piece.setdefault(piece, []).append(finding)

    masked = document.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    lengths = list(accumulate(map(len, masked.split(b'"'))))
    parts: list[bytes] = []
    done = 0
    for piece, inside in by_piece.items():
        start, end = lengths[piece - 1] + piece, lengths[piece] + piece
        parts += document[done:start], _escape(_splice(_unescape(document[start:end]), inside))
        done = end
    parts.append(document[done:])
    return b"".join(parts), {finding.kind for inside in by_piece.values() for finding in inside}


def _unescaped(document: bytes) -> bytes:
    """The whole document with its strings decoded, so that a rule sees a key beside its value."""
    if b"\\" not in document:
        return document.replace(b'"', EDGE)
    spelt_out = document.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022")
    # A string must not be able to forge an edge.
    return _unescape(spelt_out.replace(b"\\u0000", b"\\u0001").replace(b'"', EDGE))


def _inside_strings(view: bytes, findings: Iterable[Finding]) -> Iterator[tuple[int, Finding]]:
    """Cut findings at edges. Edges divide the view into pieces, and odd pieces are strings."""
    piece = piece_start = seen = 0
    for start, end, kind in findings:
        for part in view[start:end].split(EDGE):
            if edges := view.count(EDGE, seen, start):
                piece += edges
                piece_start = view.rindex(EDGE, seen, start) + 1
            seen = start
            if part and piece % 2:
                yield piece, Finding(start - piece_start, start - piece_start + len(part), kind)
            start += len(part) + 1


def _splice(text: bytes, findings: Iterable[Finding]) -> bytes:
    parts: list[bytes] = []
    done = 0
    for start, end, kind in findings:
        parts += text[done:start], MARKER_START, kind.encode(), b"]"
        done = end
    parts.append(text[done:])
    return b"".join(parts)


def _unescape(string: bytes) -> bytes:
    if b"\\" not in string:
        return string
    decoded: str = _STRING.raw_decode(f'"{string.decode(errors="surrogatepass")}"')[0]
    return decoded.encode(errors="surrogatepass")


def _escape(string: bytes) -> bytes:
    quoted = json.dumps(string.decode(errors="surrogatepass"), ensure_ascii=False)
    return quoted[1:-1].encode(errors="backslashreplace")  # Only half a surrogate pair needs it.
