"""Searching for members' weights, which are positive and sum to 1."""

from collections.abc import Callable

import numpy as np

# How far the search moves towards or away from one member, from coarse to fine.
SEARCH_FACTORS = (4.0, 2.0, 1.4, 1.15)
# A member may be the only one that covers some language, so the search never removes it.
MIN_WEIGHT = 0.005


def climb(objective: Callable[[np.ndarray], float], members: int) -> np.ndarray:
    weights = np.full(members, 1 / members)
    best = objective(weights)
    for factor in SEARCH_FACTORS:
        moves = [np.where(np.arange(members) == one, by, 1) for one in range(members) for by in (factor, 1 / factor)]
        improved = True
        while improved:
            improved = False
            for move in moves:
                tried = np.maximum(weights * move / (weights @ move), MIN_WEIGHT)
                tried /= tried.sum()
                if (value := objective(tried)) > best + 1e-9:
                    weights, best, improved = tried, value, True
    return weights


def without_silent(weights: np.ndarray, prob: np.ndarray) -> list[float]:
    """A member that says nothing in `prob` gets no weight, so that prediction need not load it."""
    silent = np.isnan(prob).all(axis=(1, 2))
    weights = np.where(silent & ~silent.all(), 0, weights)
    return (weights / weights.sum()).tolist()
