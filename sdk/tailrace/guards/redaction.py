"""Replacing findings by markers, in plain text and inside the strings of a JSON document."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate
from operator import itemgetter

import msgspec

MARKER_START = b"[REDACTED:"

EDGE = b"\0"
"""Stands for each quote that opens or closes a string, in the JSON that a scanner is shown."""

_SYNTAX = msgspec.json.Decoder(msgspec.Raw)
_STRING = json.JSONDecoder(strict=False)


type Finding = tuple[int, int, str]
"""A start and an end, which count bytes of UTF-8, and a kind."""


type Mark = Callable[[bytes, str], bytes]
"""Given what was found and its kind, what takes its place."""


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


def marker(found: bytes, kind: str) -> bytes:
    return _marker(kind)


@cache
def _marker(kind: str) -> bytes:
    return MARKER_START + kind.encode() + b"]"


def merged(findings: list[Finding]) -> list[Finding]:
    """Overlapping findings become one, named by the leftmost and then by the first given."""
    result: list[Finding] = []
    reached = 0
    for finding in sorted(findings, key=itemgetter(0)):
        start, end, _ = finding
        if start >= reached:
            result.append(finding)
            reached = end
        elif end > reached:
            result[-1] = result[-1][0], end, result[-1][2]
            reached = end
    return result


def view_of(text: bytes, in_json: bool) -> bytes:
    """What guards look at, and what the offsets of their findings refer to."""
    return _unescaped(text) if in_json else text


def rewrite(
    text: bytes, in_json: bool, findings: list[Finding], mark: Mark = marker
) -> tuple[bytes, set[str]]:
    """The text with its merged findings replaced, and the kinds that were replaced.

    In JSON, only the strings that hold a finding are rewritten.
    """
    if not in_json:
        return _splice(text, findings, mark), {kind for _, _, kind in findings}
    view = _unescaped(text)
    by_piece: dict[int, list[Finding]] = {}
    for piece, finding in _inside_strings(view, findings):
        by_piece.setdefault(piece, []).append(finding)

    masked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    lengths = list(accumulate(map(len, masked.split(b'"'))))
    parts: list[bytes] = []
    done = 0
    for piece, inside in by_piece.items():
        start, end = lengths[piece - 1] + piece, lengths[piece] + piece
        parts += text[done:start], escape(_splice(_unescape(text[start:end]), inside, mark))
        done = end
    parts.append(text[done:])
    return b"".join(parts), {kind for inside in by_piece.values() for _, _, kind in inside}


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
                yield piece, (start - piece_start, start - piece_start + len(part), kind)
            start += len(part) + 1


def _splice(text: bytes, findings: Iterable[Finding], mark: Mark) -> bytes:
    parts: list[bytes] = []
    done = 0
    for start, end, kind in findings:
        parts += text[done:start], mark(text[start:end], kind)
        done = end
    parts.append(text[done:])
    return b"".join(parts)


def _unescape(string: bytes) -> bytes:
    if b"\\" not in string:
        return string
    return encoded(_STRING.raw_decode(f'"{decoded(string)}"')[0])


def escape(string: bytes) -> bytes:
    quoted = json.dumps(decoded(string), ensure_ascii=False)
    return quoted[1:-1].encode(errors="backslashreplace")  # Only half a surrogate pair needs it.


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def decoded(text: bytes) -> str:
    return text.decode(errors="surrogatepass")
