"""What a label would score at each threshold of its probabilities."""

import numpy as np

from polarkit.evaluation.metrics import Counts
from polarkit.tasks import Task

# The thresholds that may be moved to 0.5. One nearer to 0 or 1 would let a few rows decide, or flag at random.
THRESHOLD_RANGE = (0.03, 0.97)
# With fewer examples, the best threshold is the one that flags the label's rate. From here on, 0.5 does as well.
FEW_EXAMPLES = 100


def has_few_examples(task: Task, targets: np.ndarray) -> np.ndarray:
    """For each label: whether its positives are few, or its negatives are and count in the score."""
    positives, negatives = (targets >= 0.5).sum(axis=0), (targets < 0.5).sum(axis=0)
    examples = np.minimum(positives, negatives) if task.metric == "two_class_f1" else positives
    return (positives > 0) & (negatives > 0) & (examples < FEW_EXAMPLES)


def is_starved(flagged: np.ndarray | int, positives: np.ndarray | int) -> np.ndarray:
    """Whether a label is flagged on clearly fewer rows than have it."""
    return np.asarray(3 * flagged < 2 * positives)


def threshold_that_flags(scores: np.ndarray, count: int, otherwise: float) -> float:
    """The middle of the gap that has most nearly `count` scores above it. Equal scores leave no gap."""
    ranked = np.sort(scores)[::-1].astype(np.float64)
    above = np.flatnonzero(ranked[:-1] > ranked[1:]) + 1
    if not len(above):
        return otherwise
    taken = above[np.abs(above - count).argmin()]
    return float(ranked[taken - 1] + ranked[taken]) / 2


def counts_by_threshold(
    scores: np.ndarray, positives: np.ndarray, cutoffs: np.ndarray | None = None
) -> tuple[np.ndarray, Counts]:
    """Counts shaped (thresholds, 1), where a row may be partly positive. By default one lies in each gap."""
    order = np.argsort(-scores)
    ranked = scores[order]
    if cutoffs is None:
        edges = np.concatenate([[1], ranked, [0]])
        taken = np.flatnonzero(edges[:-1] > edges[1:])
        cutoffs = (edges[taken] + edges[taken + 1]) / 2
    else:
        taken = np.searchsorted(-ranked, -cutoffs, side="right")
    hits = np.concatenate([[0], np.cumsum(positives[order])])
    whole = np.ones((len(taken), 1))
    return cutoffs, Counts(hits[taken, None], taken[:, None], hits[-1] * whole, len(scores) * whole)


def best_expected_threshold(subtask: Task, scores: np.ndarray, chance: np.ndarray, on_gold: bool) -> float:
    """The threshold with the highest expected score. It needs no gold, so a handful of positives can't mislead it."""
    cutoffs, counts = counts_by_threshold(scores, chance)
    if subtask.metric == "two_class_f1":
        return float(cutoffs[counts.with_negative_class().f1.sum(axis=1).argmax()])
    # A row raises the expected F1 exactly when its chance is above half of the best F1.
    half = float(counts.f1.max() / 2)
    return half if on_gold else float(np.interp(half, np.r_[0, np.sort(chance), 1], np.r_[0, np.sort(scores), 1]))
