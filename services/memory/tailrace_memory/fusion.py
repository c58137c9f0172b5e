"""One ranking from those of keywords and of vectors."""

from collections.abc import Container

from tailrace.memory.retrieval_ports import Scores

DEPTH = 100
"""How many candidates each method offers. No search may ask for more hits."""


def fused(keyword: Scores, vector: Scores, embedded: Container[int]) -> Scores:
    """The mean of the two scores, each scaled to the range of its own candidates.

    Unlike a fusion of ranks, this keeps how far ahead a method's best are, so the method that is
    sure of itself prevails. A chunk that has no vector yet is judged on its keywords alone.
    """
    # If the keywords' list is not full, every other chunk scored 0.
    by_words = _scaled(keyword, None if len(keyword) >= DEPTH else 0.0)
    by_meaning = _scaled(vector, None)
    scores = {}
    for chunk in by_words | by_meaning:
        words = by_words.get(chunk, 0.0)
        meaning = by_meaning.get(chunk, 0.0) if vector and chunk in embedded else words
        scores[chunk] = (words + meaning) / 2 if keyword else meaning
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def _scaled(scores: Scores, floor: float | None) -> Scores:
    low = min(scores.values(), default=0.0) if floor is None else floor
    spread = max(scores.values(), default=0.0) - low
    return {chunk: (score - low) / spread if spread else 1.0 for chunk, score in scores.items()}
