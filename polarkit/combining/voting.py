"""Averages and votes over members. Probabilities are shaped (members, rows, labels), NaN where a member is silent."""

from collections.abc import Callable, Sequence

import numpy as np

from polarkit.combining.logistic import logit, sigmoid
from polarkit.combining.rows import Rows
from polarkit.metrics import count_by_language, overall_score
from polarkit.tasks import Task

# How far the search moves towards or away from one member, from coarse to fine.
SEARCH_FACTORS = (4.0, 2.0, 1.4, 1.15)
# A member may be the only one that covers some language, so the search never removes it.
MIN_WEIGHT = 0.005


def average(prob: np.ndarray, weights: Sequence[float] | np.ndarray | None = None) -> np.ndarray:
    """The weighted mean of the members that speak."""
    total, weight_sum = np.zeros(prob.shape[1:]), np.zeros(prob.shape[1:])
    for member, weight in zip(prob, np.ones(len(prob)) if weights is None else weights, strict=True):
        if weight:
            total += weight * np.fmax(member, 0)
            weight_sum += weight * ~np.isnan(member)
    with np.errstate(invalid="ignore"):
        return total / weight_sum


def filled(prob: np.ndarray) -> np.ndarray:
    """The mean of the others in the place of a silent member."""
    silent = np.isnan(prob)
    return np.where(silent, average(prob), prob) if silent.any() else prob


def vote(prob: np.ndarray, thresholds: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """The share of votes, with one more, fractional, vote that is too small to overturn a majority and settles ties.

    That vote is the members' mean probability, once each is shifted to put its own threshold at 0.5.
    """
    shifted = sigmoid(logit(prob) - logit(thresholds)) if (thresholds != 0.5).any() else prob
    return (decisions.sum(axis=0) + average(shifted)) / ((~np.isnan(prob)).sum(axis=0) + 1)


def search_weights(task: Task, part: Task, rows: Rows, calibrated: bool) -> list[float]:
    """Calibrated members are weighted for the least squared error, which is far steadier than an F1.

    Raw members are weighted as in the paper, for the best official score at 0.5.
    """
    columns = task.columns(part.labels)
    prob, gold = rows.prob[:, :, columns], rows.gold[:, columns]
    if calibrated:
        errors = np.nan_to_num(filled(prob) - rows.targets[:, columns]).reshape(len(prob), -1)
        products = errors @ errors.T
        weights = _climb(lambda weights: -float(weights @ products @ weights), len(prob))
    else:
        languages = [np.arange(block.start, block.stop) for _, block in rows.languages.blocks()]

        def score(weights: np.ndarray) -> float:
            return float(overall_score(part, count_by_language(gold, part.decide(average(prob, weights)), languages)))

        weights = _climb(score, len(prob))
    silent = np.isnan(prob).all(axis=(1, 2))
    weights[silent & ~silent.all()] = 0
    return (weights / weights.sum()).tolist()


def _climb(objective: Callable[[np.ndarray], float], members: int) -> np.ndarray:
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
