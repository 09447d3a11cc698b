"""Weighted soft voting, with weights that are given or searched for."""

import numpy as np

from polarkit.ensembling.fit_data import FitData
from polarkit.ensembling.method import EnsembleMethod, FitOptions, average, filled
from polarkit.ensembling.weight_search import climb, without_silent
from polarkit.evaluation.metrics import count_by_language, overall_score
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.tasks import Task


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
        gaps: np.ndarray = filled(prob) - rows.targets[:, columns]
        errors = np.nan_to_num(gaps).reshape(len(prob), -1)
        products = errors @ errors.T
        weights = climb(lambda weights: -float(weights @ products @ weights), len(prob))
    else:
        languages = [np.arange(block.start, block.stop) for _, block in rows.languages.blocks()]

        def score(weights: np.ndarray) -> float:
            return float(
                overall_score(subtask, count_by_language(gold, subtask.decide(average(prob, weights)), languages))
            )

        weights = climb(score, len(prob))
    return without_silent(weights, prob)
