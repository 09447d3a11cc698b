"""Weighted soft voting, with weights that are given or searched for."""

from collections.abc import Callable

import numpy as np

from polarkit.ensembling.fit_data import FitData
from polarkit.ensembling.method import EnsembleMethod, FitOptions, average, filled
from polarkit.evaluation.metrics import count_by_language, overall_score
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.tasks import Task

# How far the search moves towards or away from one member, from coarse to fine.
SEARCH_FACTORS = (4.0, 2.0, 1.4, 1.15)
# A member may be the only one that covers some language, so the search never removes it.
MIN_WEIGHT = 0.005


@ENSEMBLE_METHODS.register
class WeightedVote(EnsembleMethod):
    """A weighted mean of the members' probabilities."""

    name = "weighted"
    complexity = 1
    takes_weights = True
    is_weighted_mean = True

    def weights(self, options: FitOptions, subtask: Task, rows: FitData) -> list[float]:
        return search_weights(options.task, subtask, rows, options.calibrated)


def search_weights(task: Task, subtask: Task, rows: FitData, calibrated: bool) -> list[float]:
    """Calibrated members are weighted for the least squared error, which is far steadier than an F1.

    Raw members are weighted as in the paper, for the best official score at 0.5.
    """
    columns = task.columns(subtask.labels)
    prob, gold = rows.prob[:, :, columns], rows.gold[:, columns]
    if calibrated:
        errors = np.nan_to_num(filled(prob) - rows.targets[:, columns]).reshape(len(prob), -1)
        products = errors @ errors.T
        weights = _climb(lambda weights: -float(weights @ products @ weights), len(prob))
    else:
        languages = [np.arange(block.start, block.stop) for _, block in rows.languages.blocks()]

        def score(weights: np.ndarray) -> float:
            return float(
                overall_score(subtask, count_by_language(gold, subtask.decide(average(prob, weights)), languages))
            )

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
