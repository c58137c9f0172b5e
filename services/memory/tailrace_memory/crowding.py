"""Small talk is near to much else, and so to any question. This measures by how much."""

from collections.abc import Mapping

import numpy as np

_NEIGHBOURS = 10
_FEWEST = 50
"""Among fewer, the neighbours of a memory are most of the scope, and show nothing."""
_REPEAT = 0.95


def crowding(vectors: Mapping[int, bytes]) -> dict[int, float]:
    """Each chunk's mean cosine with its nearest others, as in CSLS (Conneau et al., 2018).

    Its own repeats are left out, so that a fact is none the worse for being said often.
    """
    if len(vectors) < _FEWEST:
        return {}
    matrix = np.stack([np.frombuffer(vector, np.float32) for vector in vectors.values()])
    matrix /= np.linalg.norm(matrix, axis=1, keepdims=True).clip(1e-9)
    cosines = matrix @ matrix.T
    cosines[cosines > _REPEAT] = 0
    means = np.sort(cosines)[:, -_NEIGHBOURS:].mean(axis=1)
    return dict(zip(vectors, means.tolist(), strict=True))
