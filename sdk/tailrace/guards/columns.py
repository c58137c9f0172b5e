"""Reading at many places of one text at once.

A call into RE2 takes half a microsecond, and a text can hold a candidate in every twenty bytes.
These are the array operations from which sieves are made. Each takes linear time, or a sort's.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailrace.guards.redaction import Crowd, Finding
from tailrace.guards.scanner import NEAR, Span, places, regex

type Bytes = NDArray[np.uint8]
type Flags = NDArray[np.bool_]
type Places = NDArray[np.intp]

MARGIN = NEAR
"""Line ends around the text, so that looking to either side of a place never leaves it."""

_BATCH = 2048
_NO_UTF8 = b"\xff"


@cache
def any_of(byte_class: bytes) -> Flags:
    """For each byte, whether it is in this class of RE2's."""
    program = regex(byte_class)
    return np.array([bool(program.fullmatch(bytes([byte]))) for byte in range(256)])


class Columns:
    """A text between margins. Places count from the start of the first margin."""

    def __init__(self, text: bytes) -> None:
        self.text = text.center(len(text) + 2 * MARGIN, b"\n")
        self.data: Bytes = np.frombuffer(self.text, np.uint8)

    def holds(self, byte_class: bytes, at: Places) -> Flags:
        return any_of(byte_class).take(self.data.take(at))

    def where(self, byte_class: bytes) -> Flags:
        return np.frombuffer(self.text.translate(any_of(byte_class).tobytes()), np.bool_)

    def run_ends(self, byte_class: bytes, starts: Places) -> Places:
        """Of the runs of such bytes, perhaps empty, that begin there. No run has a line end."""
        return self._past(byte_class, starts, 1)

    def run_starts(self, byte_class: bytes, ends: Places) -> Places:
        return self._past(byte_class, ends - 1, -1) + 1

    def _past(self, byte_class: bytes, at: Places, step: int) -> Places:
        # Most runs are of one byte or none, and need no pass over the whole text.
        if not (in_run := self.holds(byte_class, at)).any():
            return at
        at = at + step * in_run
        if (longer := self.holds(byte_class, at)).any():
            flags = self.where(byte_class)
            if step > 0:
                lasts = np.flatnonzero(flags[:-1] > flags[1:])
                at[longer] = lasts.take(lasts.searchsorted(at[longer])) + 1
            else:
                leads = np.flatnonzero(flags[:-1] < flags[1:])
                at[longer] = leads.take(leads.searchsorted(at[longer]) - 1)
        return at

    def preceding(self, ends: Places, width: int) -> bytes:
        """So many bytes from before each place, joined."""
        rows = np.ndarray(len(self.text) - width + 1, f"V{width}", self.text, strides=1)
        return bytes(rows[ends - width].data)

    def judged(self, ends: Places, width: int, judge: Callable[[bytes], object]) -> Flags:
        """By so many bytes from before each place."""
        batches = (
            self.preceding(ends[at : at + _BATCH], width) for at in range(0, len(ends), _BATCH)
        )
        rows = chain.from_iterable(np.frombuffer(it, f"V{width}").tolist() for it in batches)
        return np.fromiter(map(judge, rows), np.bool_, len(ends))

    def lines(self, starts: Places, ends: Places) -> "Lines":
        """These spans are in order, do not touch, and hold no line end."""
        data = self.data.copy()
        data[ends] = ord("\n")
        return Lines(data[within(starts, ends + 1, len(data))].tobytes(), ends + 1 - starts)


class Lines:
    """Short texts, one on a line, so that one pass asks a question of them all."""

    def __init__(self, text: bytes, lengths: Places) -> None:
        self._text = text
        self._starts = lengths.cumsum() - lengths

    def matching(self, pattern: bytes) -> Flags:
        """It costs a call for each run of lines that match. The pattern matches no line end."""
        runs = places(rb"(?m)(?:^.*?(?:%b).*\n)+" % pattern, self._text)
        edges = self._starts.searchsorted(np.fromiter(chain.from_iterable(runs), np.intp))
        return within(edges[::2], edges[1::2], len(self._starts))

    def classes(self, *byte_classes: bytes) -> Bytes:
        """For each line, a bit for each of the classes that it has a byte of."""
        bits = np.packbits([*map(any_of, byte_classes)], axis=0, bitorder="little").tobytes()
        of_bytes = np.frombuffer(self._text.translate(bits), np.uint8)
        of_lines: Bytes = np.bitwise_or.reduceat(of_bytes, self._starts)
        return of_lines


def edges_of(flags: Flags) -> Places:
    """The start and the end of each run of flags, in turn. The first and last flags are unset."""
    return np.flatnonzero(flags[:-1] != flags[1:]) + 1


def within(starts: Places, ends: Places, size: int) -> Flags:
    """Flags that are set in these spans, which are in order."""
    edges = np.empty(2 * len(starts) + 2, np.intp)
    edges[0], edges[1:-1:2], edges[2::2], edges[-1] = 0, starts, ends, size
    is_span = np.zeros(len(edges) - 1, np.bool_)
    is_span[1::2] = True
    return is_span.repeat(np.diff(edges))


def by_example(keys: Places, judge: Callable[[int], bool]) -> Flags:
    """Candidates with equal keys are alike to the rule, so it is asked about one of each key."""
    distinct, which = np.unique(keys, return_inverse=True)
    examples = np.empty(len(distinct), np.intp)
    examples[which] = np.arange(len(keys))
    return np.fromiter(map(judge, examples.tolist()), np.bool_).take(which)


def words_in(text: bytes, spans: Sequence[Span], byte_class: bytes, kind: str) -> "Found":
    """Each run of such bytes within these spans."""
    columns = Columns(text)
    starts, ends = np.array(spans, np.intp).reshape(-1, 2).T + MARGIN
    edges = edges_of(columns.where(byte_class) & within(starts, ends, len(columns.text)))
    return Found(edges[::2], edges[1::2], kind)


class Found(Crowd):
    """The findings at these places, which are in order and do not overlap."""

    def __init__(self, starts: Places, ends: Places, kind: str) -> None:
        self._starts, self._ends, self.kind = starts - MARGIN, ends - MARGIN, kind

    def replaced(self, text: bytes, replacement: bytes) -> bytes:
        data = np.frombuffer(text, np.uint8).copy()
        data[self._starts] = ord(_NO_UTF8)
        kept = data[~within(self._starts + 1, self._ends, len(data))]
        return kept.tobytes().replace(_NO_UTF8, replacement)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self._listed)

    def __getitem__(self, index: Any) -> Any:
        return self._listed[index]

    @cached_property
    def _listed(self) -> list[Finding]:
        return list(zip(self._starts.tolist(), self._ends.tolist(), repeat(self.kind)))
