"""Replacing findings by markers, in plain text and inside a JSON document."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise, repeat
from operator import and_, itemgetter, lt

import msgspec

from tailrace.guards.escapes import ESCAPE, raw_offsets

MARKER_START = b"[REDACTED:"

EDGE = b"\0"
"""Stands for each quote that opens or closes a string, in the JSON that a scanner is shown."""

_SYNTAX = msgspec.json.Decoder(msgspec.Raw)
_STRING = json.JSONDecoder(strict=False)
_WELL_ESCAPED = re.compile(rb"(?:[^\\]++|%b)++" % ESCAPE.pattern)
_NUMBER = re.compile(rb"-?\d[\d.eE+-]*")
_KEY_BYTES = 96
_ESCAPES_TO_A_FINDING = 4
"""With more, it costs less to read only the escapes of the strings that hold a finding."""


type Finding = tuple[int, int, str]
"""A start and an end, which count bytes of UTF-8, and a kind."""


type Mark = Callable[[bytes, str], bytes]
"""Given what was found and its kind, what takes its place."""


type NumbersUnder = Callable[[bytes], bool]
"""Given JSON that ends in a key, or nothing, whether a number there may become a string."""


class Crowd(Sequence[Finding]):
    """Many findings of one kind, held so that they can be replaced without being listed."""

    kind: str

    @abstractmethod
    def replaced(self, text: bytes, replacement: bytes) -> bytes: ...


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


def merged(findings: Iterable[Finding]) -> list[Finding]:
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


def joined(lists: Iterable[Sequence[Finding]]) -> Sequence[Finding]:
    """As `merged`, for lists that are each merged already."""
    filled = [*filter(None, lists)]
    return filled[0] if len(filled) == 1 else merged(chain.from_iterable(filled))


def view_of(text: bytes, in_json: bool) -> bytes:
    """What guards look at, and what the offsets of their findings refer to."""
    return _unescaped(text) if in_json else text


def fragment_view(text: bytes) -> bytes:
    """The view of a part of a JSON document, which may begin or end anywhere."""
    return _WELL_ESCAPED.sub(lambda found: _unescaped(found[0]), text)


def shifted(findings: Iterable[Finding], judged: int) -> Iterator[Finding]:
    """Findings as they lie in what follows a text's first `judged` bytes."""
    for start, end, kind in findings:
        if end > judged or start == end == 0:
            yield max(start - judged, 0), max(end - judged, 0), kind


def rewrite(
    text: bytes,
    in_json: bool,
    findings: Sequence[Finding],
    mark: Mark = marker,
    numbers: NumbersUnder = lambda _: False,
) -> tuple[bytes, set[str]]:
    """The text with its merged findings replaced, and the kinds that were replaced.

    JSON stays JSON, and keeps every byte that is no part of a finding.
    """
    if not in_json:
        return _spliced(text, findings, mark)
    view, escapes = _unescaped(text), text.count(b"\\")
    if escapes <= _ESCAPES_TO_A_FINDING * len(findings) and _all_in_strings(view, findings):
        return _spliced(text, _as_written(text, findings) if escapes else findings, mark, True)

    by_piece: dict[int, list[Finding]] = {}
    for piece, finding in _in_pieces(view, findings):
        by_piece.setdefault(piece, []).append(finding)

    masked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    lengths = [0, *accumulate(map(len, masked.split(b'"')))]
    spans: list[Finding] = []
    bare: set[int] = set()
    for piece, inside in by_piece.items():
        start, end = lengths[piece] + piece, lengths[piece + 1] + piece
        if piece % 2:
            edges = raw_offsets(text[start:end], (at for each in inside for at in each[:2]))
            spans += ((start + next(edges), start + next(edges), each[2]) for each in inside)
        else:
            for first, last, kind in _numbers(text, start, end, inside, numbers):
                spans.append((first, last, kind))
                bare.add(first)

    parts: list[bytes] = []
    done = 0
    for start, end, kind in spans:
        replacement = escape(mark(_unescape(text[start:end]), kind))
        parts += text[done:start], b'"%b"' % replacement if start in bare else replacement
        done = end
    parts.append(text[done:])
    return b"".join(parts), {kind for _, _, kind in spans}


def _all_in_strings(view: bytes, findings: Sequence[Finding]) -> bool:
    """Whether each lies within one string: an odd number of edges before it, and none in it."""
    starts, ends = list(map(itemgetter(0), findings)), list(map(itemgetter(1), findings))
    edges = list(accumulate(map(view.count, repeat(EDGE), [0, *ends], starts)))
    return (
        bool(findings)
        and edges[-1] == view.count(EDGE, 0, ends[-1])
        and all(map(and_, edges, repeat(1)))
        and all(map(lt, starts, ends))
    )


def _as_written(text: bytes, findings: Sequence[Finding]) -> list[Finding]:
    offsets = raw_offsets(text, chain.from_iterable(map(itemgetter(0, 1), findings)))
    return list(zip(offsets, offsets, map(itemgetter(2), findings), strict=False))


def _numbers(
    text: bytes, start: int, end: int, inside: list[Finding], wanted: NumbersUnder
) -> Iterator[Finding]:
    """The numbers between two strings that hold a finding, each one whole."""
    is_value = text[start:end].lstrip().startswith(b":")
    key = text[max(0, start - _KEY_BYTES) : start] if is_value else b""
    under_key, under_none = wanted(key), wanted(b"")
    if not (under_key or under_none):
        return
    if not under_none and (closed := text.find(b"}", start, end)) >= 0:
        end = closed
    findings = iter(inside)
    finding = next(findings, None)
    for number in _NUMBER.finditer(text, start, end):
        while finding and start + finding[1] <= number.start():
            finding = next(findings, None)
        if finding is None:
            return
        if start + finding[0] < number.end():
            yield number.start(), number.end(), finding[2]


def _unescaped(document: bytes) -> bytes:
    """The whole document with its strings decoded, so that a rule sees a key beside its value."""
    if b"\\" not in document:
        return document.replace(b'"', EDGE)
    spelt_out = document.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022")
    # A string must not be able to forge an edge.
    return _unescape(spelt_out.replace(b"\\u0000", b"\\u0001").replace(b'"', EDGE))


def _in_pieces(view: bytes, findings: Iterable[Finding]) -> Iterator[tuple[int, Finding]]:
    """Cut findings at edges. Edges divide the view into pieces, and odd pieces are strings."""
    piece = piece_start = seen = 0
    for start, end, kind in findings:
        for part in view[start:end].split(EDGE):
            if edges := view.count(EDGE, seen, start):
                piece += edges
                piece_start = view.rindex(EDGE, seen, start) + 1
            seen = start
            if part:
                yield piece, (start - piece_start, start - piece_start + len(part), kind)
            start += len(part) + 1


def _spliced(
    text: bytes, findings: Sequence[Finding], mark: Mark, in_strings: bool = False
) -> tuple[bytes, set[str]]:
    if not findings:
        return text, set()
    read, written = (_unescape, escape) if in_strings else (bytes, bytes)
    if mark is marker and isinstance(findings, Crowd):
        return findings.replaced(text, written(_marker(findings.kind))), {findings.kind}
    between = [text[one[1] : other[0]] for one, other in pairwise(findings)]
    kept = [text[: findings[0][0]], *between, text[findings[-1][1] :]]
    kinds = set(map(itemgetter(2), findings))
    if mark is not marker:
        marks = [written(mark(read(text[start:end]), kind)) for start, end, kind in findings]
    elif len(kinds) == 1:
        return written(_marker(*kinds)).join(kept), kinds
    else:
        markers = {kind: written(_marker(kind)) for kind in kinds}
        marks = [markers[kind] for _, _, kind in findings]
    parts = kept + marks
    parts[::2], parts[1::2] = kept, marks
    return b"".join(parts), kinds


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
