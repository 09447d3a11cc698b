"""Soft voting with weights that start from a prior, and move as far as the evidence carries them."""

import numpy as np

from polarkit.ensembling.fit_data import FitData
from polarkit.ensembling.method import EnsembleMethod, FitOptions, filled
from polarkit.ensembling.weight_search import climb, without_silent
from polarkit.evaluation.metrics import mean_of_known
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.tasks import Task

# The concentration of the weights' Dirichlet prior.
PRIOR_STRENGTH = 3.0


@ENSEMBLE_METHODS.register
class AdaptiveVote(EnsembleMethod):
    """The weights with the highest posterior, where the mean's errors are taken to be normal."""

    name = "adaptive"
    complexity = -1
    is_weighted_mean = True

    def weights(self, options: FitOptions, subtask: Task, rows: FitData) -> list[float]:
        columns = options.task.columns(subtask.labels)
        prob = rows.prob[:, :, columns]
        errors = filled(prob) - rows.targets[:, columns]
        cells = int((~np.isnan(errors[0])).sum())
        if subtask.label_type != "exclusive":
            # A label with few examples is not calibrated, and its threshold makes up for scores that are all too high.
            errors -= mean_of_known(errors, axis=1)[:, None]
        errors = np.nan_to_num(errors).reshape(len(prob), -1)
        products = errors @ errors.T
        prior = np.array(options.priors or [1.0] * len(prob))
        prior = np.array(without_silent(prior, prob))

        def log_posterior(weights: np.ndarray) -> float:
            misfit = cells / 2 * np.log(weights @ products @ weights + 1e-9)
            return float(PRIOR_STRENGTH * prior @ np.log(weights) - misfit)

        return without_silent(climb(log_posterior, len(prob)), prob)
