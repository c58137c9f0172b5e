"""BM25 over one collection, in memory. Its statistics owe nothing to any other's text."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tailrace.memory.retrieval_ports import Scores
from tailrace_memory.terms import terms_of

# Lucene's defaults.
_K1 = 1.2
_B = 0.75

_POSTING = np.dtype([("term", "<u4"), ("count", "<u2")])


def packed_terms(text: str) -> bytes:
    """A chunk's terms and their counts, as Postgres keeps them."""
    terms, counts = np.unique(np.array(terms_of(text), np.uint32), return_counts=True)
    postings = np.empty(len(terms), _POSTING)
    postings["term"], postings["count"] = terms, counts
    return postings.tobytes()


@dataclass(frozen=True, slots=True)
class _Segment:
    """The first three arrays have a row for each chunk. The rest are postings, sorted by term."""

    ids: NDArray[np.int64]
    lengths: NDArray[np.float64]
    alive: NDArray[np.bool_]
    # These take 10 bytes for each distinct word of a chunk.
    terms: NDArray[np.uint32]
    rows: NDArray[np.int32]
    counts: NDArray[np.uint16]

    @classmethod
    def of(cls, chunks: Mapping[int, bytes]) -> Self:
        postings = np.frombuffer(b"".join(chunks.values()), _POSTING)
        sizes = [len(packed) // _POSTING.itemsize for packed in chunks.values()]
        rows = np.repeat(np.arange(len(chunks), dtype=np.int32), sizes)
        order = np.argsort(postings["term"])
        return cls(
            np.fromiter(chunks, np.int64),
            np.bincount(rows, postings["count"], len(chunks)).astype(np.float64),
            np.ones(len(chunks), np.bool_),
            postings["term"][order],
            rows[order],
            postings["count"][order],
        )

    @classmethod
    def merged(cls, segments: Sequence["_Segment"]) -> Self:
        """Of their live chunks."""
        starts = np.cumsum([0, *(len(each.ids) for each in segments)])
        rows = np.concatenate([each.rows + at for each, at in zip(segments, starts, strict=False)])
        ids, lengths, alive, terms, counts = (
            np.concatenate([getattr(each, name) for each in segments])
            for name in ("ids", "lengths", "alive", "terms", "counts")
        )
        order = np.argsort(terms, kind="stable")
        order = order[alive[rows[order]]]
        new_rows = (np.cumsum(alive) - 1).astype(np.int32)[rows[order]]
        return cls(ids[alive], lengths[alive], alive[alive], terms[order], new_rows, counts[order])

    def postings(self, term: np.uint32) -> tuple[NDArray[np.int32], NDArray[np.uint16]]:
        span = slice(self.terms.searchsorted(term), self.terms.searchsorted(term, "right"))
        live = self.alive[self.rows[span]]
        return self.rows[span][live], self.counts[span][live]


class KeywordIndex:
    """Immutable, so that a thread can build the next while this one is searched."""

    def __init__(self, segments: Sequence[_Segment] = ()) -> None:
        self._segments = segments
        self._size = sum(int(each.alive.sum()) for each in segments)
        self._length = sum(float(each.lengths[each.alive].sum()) for each in segments)

    def adding(self, chunks: Mapping[int, bytes]) -> "KeywordIndex":
        """Segments merge with others of their size, so a chunk is copied log(n) times in all."""
        segments = [*self._segments, _Segment.of(chunks)]
        while len(segments) > 1 and len(segments[-2].ids) <= 2 * len(segments[-1].ids):
            segments[-2:] = [_Segment.merged(segments[-2:])]
        return KeywordIndex(segments)

    def removing(self, ids: Collection[int]) -> "KeywordIndex":
        gone = np.fromiter(ids, np.int64)
        marked = [replace(s, alive=s.alive & ~np.isin(s.ids, gone)) for s in self._segments]
        return KeywordIndex(
            [s if s.alive.mean() > 0.5 else _Segment.merged([s]) for s in marked if s.alive.any()]
        )

    def search(self, query: str, limit: int, among: Collection[int] | None = None) -> Scores:
        if not self._length:
            return {}
        mean_length = self._length / self._size
        totals = [np.zeros(len(each.ids)) for each in self._segments]
        for term in map(np.uint32, set(terms_of(query))):
            postings = [each.postings(term) for each in self._segments]
            having = sum(len(rows) for rows, _ in postings)
            rarity = math.log(1 + (self._size - having + 0.5) / (having + 0.5))
            for each, total, (rows, counts) in zip(self._segments, totals, postings, strict=True):
                saturation = _K1 * (1 - _B + _B * each.lengths[rows] / mean_length)
                total[rows] += rarity * (_K1 + 1) * counts / (counts + saturation)

        ids, scores = np.concatenate([each.ids for each in self._segments]), np.concatenate(totals)
        if among is not None:
            scores *= np.isin(ids, np.fromiter(among, np.int64))
        least = np.partition(scores, -limit)[-limit] if len(scores) > limit else 0
        best = np.flatnonzero((scores > 0) & (scores >= least))
        best = best[np.lexsort((ids[best], -scores[best]))[:limit]]
        return dict(zip(ids[best].tolist(), scores[best].tolist(), strict=True))
