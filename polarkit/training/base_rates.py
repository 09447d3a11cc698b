"""Moving a model's logits so that 0.5 flags about as many rows as it should.

A model that has seen few positives is rarely half sure of a new one, and so flags almost nothing. One that balances
its classes on a teacher's soft targets flags far too much, and one that learnt from picked rows, whose negatives look
like positives, flags too little. These faults show on rows that the model has not trained on.
"""

from collections.abc import Callable

import numpy as np

from polarkit.ensembling.calibration import MIN_EXAMPLES
from polarkit.ensembling.multilevel import logit, sigmoid
from polarkit.evaluation.thresholds import FEW_EXAMPLES, is_starved, threshold_that_flags
from polarkit.tasks import Task

# Logits that vary less than this are those of a collapsed model. Moving them to 0 would only flag rows at random.
LEAST_SPREAD = 0.02
MAX_ROUNDS, CLOSE_ENOUGH = 20, 0.01


def rare_sides(task: Task, targets: np.ndarray) -> np.ndarray:
    """For each label: 1 where its positives are few, -1 where its negatives are and count in the score, else 0."""
    positives, negatives = (targets >= 0.5).sum(axis=0), (targets < 0.5).sum(axis=0)
    # Among many classes all may have few rows, and then none is at a disadvantage.
    rivals = 2 * len(task.labels) - 1 if task.label_type == "exclusive" else 1
    sides = ((positives > 0) & (positives < FEW_EXAMPLES) & (rivals * positives < negatives)).astype(int)
    if task.metric == "two_class_f1":
        sides -= (negatives > 0) & (negatives < FEW_EXAMPLES) & (negatives < positives)
    return sides


def fit_shift(
    task: Task,
    score: Callable[[np.ndarray], np.ndarray],
    flags: np.ndarray,
    sides: np.ndarray,
    skewed: bool = False,
    matched: np.ndarray | bool = False,
) -> np.ndarray:
    """What to add to each label's logit. `score` gives held-out rows' probabilities under such a shift.

    `flags` says which of those rows should be flagged, but only their number is used. A rare side is moved where it is
    starved. A `skewed` model, which learnt from a teacher or from picked rows, is also moved wherever there are enough
    flags to go by. A `matched` label is always moved.
    """
    shift, known = np.zeros(len(task.labels)), ~np.isnan(flags)
    wanted, rows = np.nansum(flags, axis=0).round().astype(int), known.sum(axis=0)
    margins = _margins(task, score(shift))
    flagged = ((margins >= 0) & known).sum(axis=0)
    moved = np.where(sides < 0, is_starved(rows - flagged, rows - wanted), (sides > 0) & is_starved(flagged, wanted))
    moved |= matched & (wanted > 0)
    if skewed:
        moved |= np.minimum(wanted, rows - wanted) >= MIN_EXAMPLES
    moved &= margins.std(axis=0) > LEAST_SPREAD
    if task.label_type == "exclusive":
        # Only the gaps between classes matter, so the commonest stays where it is.
        moved[wanted.argmax()] = False
    # A shift is not always passed on in full, and it can move other labels' margins, so it is found in rounds.
    for _ in range(MAX_ROUNDS):
        cutoffs = np.zeros(len(shift))
        for label in np.flatnonzero(moved):
            cutoffs[label] = threshold_that_flags(margins[known[:, label], label], wanted[label], otherwise=0.0)
        if np.abs(cutoffs).max() < CLOSE_ENOUGH:
            break
        # Classes that all made their whole move at once would overshoot.
        shift -= cutoffs / 2 if task.label_type == "exclusive" and moved.sum() > 1 else cutoffs
        margins = _margins(task, score(shift))
    return shift


def shifted(task: Task, prob: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """What a stock model's probabilities become when the shift is added to its logits."""
    if task.label_type != "exclusive":
        return sigmoid(logit(prob) + shift)
    odds = np.maximum(prob, 1e-12) * np.exp(shift)
    return odds / odds.sum(axis=1, keepdims=True)


def _margins(task: Task, prob: np.ndarray) -> np.ndarray:
    """How far each label's logit lies above the point where it is flagged."""
    if task.label_type != "exclusive":
        return logit(prob)
    logs = np.log(np.maximum(prob, 1e-12))
    second, first = np.hsplit(np.sort(logs, axis=1)[:, -2:], 2)
    return logs - np.where(logs == first, second, first)
