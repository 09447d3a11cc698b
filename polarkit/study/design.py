"""A random sample with known chances, leaning towards the posts whose labels say most about a share."""

import numpy as np

from polarkit.study.estimator import levels_of

# Unequal chances pay only if the model knows something. If it knows nothing, they may raise the variance by this
# factor and no more, which widens an interval by 5%.
WORST_COST = 1.1
# This part of a sample is shared equally among the groups, and the rest by their sizes.
EQUAL_PART = 0.5


def uncertainty(prob: np.ndarray) -> np.ndarray:
    """Each post's variance under the model, with a mean of 1. Every label counts alike, however rare."""
    total = np.zeros(len(prob))
    for column in prob.T:
        variance = column.astype(np.float64) * (1 - column) + 1e-9
        total += variance / variance.mean()
    return total / prob.shape[1]


def allocate(sizes: np.ndarray, rows: int) -> np.ndarray:
    """How many posts each group should get, on average."""
    parts = EQUAL_PART / len(sizes) + (1 - EQUAL_PART) * sizes / sizes.sum()
    return _scaled(parts, sizes, np.zeros(len(sizes), int), np.array([rows]))


def chances(prob: np.ndarray, groups: np.ndarray, rows: int) -> np.ndarray:
    """Each post's chance of being among the `rows` that are drawn.

    They follow sqrt(variance + floor), which gives a right model the least variance for a given cost to a wrong one.
    """
    variance = uncertainty(prob)
    low, high = 1e-2, 1e2
    for _ in range(12):
        floor = (low * high) ** 0.5
        leaning = np.sqrt(variance + floor)
        low, high = (floor, high) if leaning.mean() * (1 / leaning).mean() > WORST_COST else (low, floor)
    return _scaled(np.sqrt(variance + high), np.ones(len(prob)), groups, allocate(np.bincount(groups), rows))


def draw(prob: np.ndarray, groups: np.ndarray, chance: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Systematic sampling. Lined up by group and probability, each part of the posts gets its due to within one."""
    certain = chance >= 1
    strata = groups.astype(np.int64) * 1000 + levels_of(prob.max(axis=1))
    line = random.permutation(np.flatnonzero(~certain))
    line = line[np.argsort(strata[line], kind="stable")]
    ends = np.cumsum(chance[line])
    marks = random.random() + np.arange(round(chance[line].sum()))
    return np.concatenate([np.flatnonzero(certain), line[np.searchsorted(ends[:-1], marks, side="right")]])


def _scaled(parts: np.ndarray, limits: np.ndarray, groups: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """`parts`, scaled to add up to their group's total. What would pass its limit goes to the others."""
    full = np.zeros(len(parts), bool)
    while True:
        left = totals - np.bincount(groups, limits * full)
        values = parts * (left / np.maximum(np.bincount(groups, parts * ~full), 1e-300))[groups]
        over = ~full & (values >= limits * (1 - 1e-9))
        if not over.any():
            return np.where(full, limits, values)
        full |= over
