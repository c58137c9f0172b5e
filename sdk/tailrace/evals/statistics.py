"""Intervals, and the test of a change. A sample is one list of repeats for each case."""

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import NormalDist, fmean, variance

import numpy as np
from numpy.typing import NDArray

type Sample = Sequence[Sequence[float]]

_Z = NormalDist().inv_cdf(0.975)
_PERMUTATIONS = 9999
_MOST_SPLITS = 20_000


def mean_of(sample: Sample) -> float:
    """Each case counts once, however many repeats it has."""
    return fmean(map(fmean, sample))


def interval(sample: Sample, *, is_score: bool) -> tuple[float, float]:
    """95%, for the mean. Repeats of one case are not independent, so the case is the unit."""
    units = [fmean(repeats) for repeats in sample] if len(sample) > 1 else sample[0]
    mean, count = fmean(units), len(units)
    if count == 1:
        return wilson(mean, 1) if is_score else (mean, mean)
    error_squared, t = variance(units) / count, _student(count - 1)
    if not is_score:
        margin = t * math.sqrt(error_squared)
        return max(0.0, mean - margin), mean + margin
    # Korn and Graubard's effective sample size: from one for each case to one for each trial.
    effective = mean * (1 - mean) / error_squared * (_Z / t) ** 2 if error_squared else count
    return wilson(mean, min(max(effective, count), sum(map(len, sample))))


def wilson(rate: float, count: float) -> tuple[float, float]:
    weight = _Z**2 / count
    margin = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    low, high = ((rate + weight / 2 + side) / (1 + weight) for side in (-margin, margin))
    return max(0.0, min(low, rate)), min(1.0, max(high, rate))


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, by Fisher's expansion, which is within 1% from 3 on."""
    if freedom < 3:
        return (12.706, 4.303)[freedom - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def chance_of_rise(before: Sample, after: Sample) -> float:
    """The p-value of the rise in the mean, by a permutation test within cases.

    If nothing changed, any of a case's trials could as well have been the earlier ones. That is
    all that it assumes, so it holds for few cases, one repeat, ties and long tails.
    """
    rng = np.random.default_rng(0)  # The same results always get the same verdict.
    shuffled, observed, scale = np.zeros(_PERMUTATIONS), 0.0, 0.0
    for old, new in zip(before, after, strict=True):
        values = np.array([*old, *new], dtype=float)
        if spread := float(np.ptp(values)):
            rises = _splits(len(old), len(new)) @ values
            shuffled += rises[rng.integers(len(rises), size=_PERMUTATIONS)]
            observed, scale = observed + fmean(new) - fmean(old), scale + spread
    as_large = int(np.count_nonzero(shuffled >= observed - scale * 1e-9))
    return (1 + as_large) / (1 + _PERMUTATIONS)


@functools.lru_cache(maxsize=16)
def _splits(old: int, new: int) -> NDArray[np.float64]:
    """Ways to call some trials the new ones, each as the weights that give the rise."""
    size = old + new
    if math.comb(size, new) <= _MOST_SPLITS:
        is_new = np.zeros((math.comb(size, new), size), dtype=bool)
        np.put_along_axis(is_new, np.array(list(combinations(range(size), new))), True, axis=1)
    else:
        rows = np.tile(np.arange(size) < new, (_MOST_SPLITS, 1))
        is_new = np.random.default_rng(1).permuted(rows, axis=1)
    return np.where(is_new, 1 / new, -1 / old)


def least_chance(before: Sample, after: Sample) -> float:
    """The smallest p-value that samples of this size could give."""
    pairs = zip(before, after, strict=True)
    return math.prod(1 / math.comb(len(old) + len(new), len(new)) for old, new in pairs)


def holm(chances: Mapping[str, float]) -> dict[str, float]:
    """Raise p-values, so that the chance of any false alarm among them all is at most alpha."""
    adjusted, floor = {}, 0.0
    for rank, name in enumerate(sorted(chances, key=chances.__getitem__)):
        floor = adjusted[name] = min(1.0, max(floor, chances[name] * (len(chances) - rank)))
    return adjusted


def kappa(pairs: Sequence[tuple[bool, bool]]) -> float | None:
    """Cohen's: agreement beyond what chance gives. None if chance alone gives all of it."""
    one, other = (fmean(side) for side in zip(*pairs, strict=True))
    by_chance = one * other + (1 - one) * (1 - other)
    agreed = fmean(first == second for first, second in pairs)
    return None if by_chance == 1 else (agreed - by_chance) / (1 - by_chance)
