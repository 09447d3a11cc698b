"""Making probabilities mean what they say, without changing their order within a language.

A calibration maps each label to `b + a * logit(p) + offset[language]`, saved as the weights [b, a]. A label that is
absent from it keeps its raw probability. Exclusive classes are scaled to sum to 1 afterwards. In an ensemble, they
each hold the one temperature that they share instead.
"""

from typing import Any

import numpy as np

from polarkit.ensembling.fit_data import Languages
from polarkit.ensembling.multilevel import CLIP, MultilevelFit, apply_multilevel, fit_multilevel, logit
from polarkit.tasks import Task

Calibration = dict[str, Any]
# With fewer positives or negatives than this, a fit does worse than leaving the label alone.
MIN_EXAMPLES = 10
OFFSET_PENALTY = 4.0
MIN_SLOPE = 0.01


def enough(targets: np.ndarray) -> bool:
    return min(int((targets >= 0.5).sum()), int((targets < 0.5).sum())) >= MIN_EXAMPLES


def fit_calibration(task: Task, prob: np.ndarray, targets: np.ndarray, languages: Languages) -> Calibration:
    known = ~np.isnan(prob + targets)
    if task.label_type == "exclusive":
        rows = known.all(axis=1)
        if rows.sum() < 2 * MIN_EXAMPLES:
            return {}
        return dict.fromkeys(task.labels, {"temperature": _fit_temperature(prob[rows], targets[rows])})  # noqa: RUF024
    calibration = {}
    for label, column, target, rows in zip(task.labels, prob.T, targets.T, known.T, strict=True):
        if enough(target[rows]):
            calibration[label] = fit_scaling(column[rows], target[rows], languages.take(rows))
    return calibration


def calibrate(task: Task, calibration: Calibration, prob: np.ndarray, languages: Languages) -> np.ndarray:
    prob = prob.astype(np.float64)
    for column, label in enumerate(task.labels):
        if label in calibration:
            if "temperature" in calibration[label]:
                return _sharpen(prob, 1 / calibration[label]["temperature"])
            prob[:, column] = scale(calibration[label], prob[:, column], languages)
    return prob / prob.sum(axis=1, keepdims=True) if calibration and task.label_type == "exclusive" else prob


def fit_scaling(prob: np.ndarray, targets: np.ndarray, languages: Languages) -> MultilevelFit:
    features, targets = _features(prob), targets.astype(np.float64)
    scaling = fit_multilevel(features, targets, languages, [0, 1], [1, 1], [OFFSET_PENALTY])
    if scaling["weights"][1] < MIN_SLOPE:
        # The loss is convex, so the best fit that does not invert the model has its slope at the limit.
        scaling = fit_multilevel(features, targets, languages, [0, MIN_SLOPE], [1, 1e12], [OFFSET_PENALTY])
    return scaling


def scale(scaling: MultilevelFit, prob: np.ndarray, languages: Languages) -> np.ndarray:
    return apply_multilevel(scaling, _features(prob), languages)


def _features(prob: np.ndarray) -> np.ndarray:
    return np.stack([np.ones(len(prob)), logit(prob)])


def _sharpen(prob: np.ndarray, slope: float) -> np.ndarray:
    powers = np.maximum(prob, CLIP)
    powers = (powers / powers.max(axis=1, keepdims=True)) ** slope
    return powers / powers.sum(axis=1, keepdims=True)


def _fit_temperature(prob: np.ndarray, targets: np.ndarray) -> float:
    """Bisect on the derivative of the summed log loss + (slope - 1)**2, where the slope is 1 / temperature."""
    prob = prob.astype(np.float64)
    logs = np.log(np.maximum(prob, CLIP))
    low, high = MIN_SLOPE, 1 / MIN_SLOPE
    for _ in range(20):
        slope = (low * high) ** 0.5
        too_sharp = ((_sharpen(prob, slope) - targets) * logs).sum() + 2 * (slope - 1) > 0
        low, high = (low, slope) if too_sharp else (slope, high)
    return 1 / slope
