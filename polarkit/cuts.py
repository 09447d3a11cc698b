"""What a label would score at each cut of its probabilities."""

import numpy as np

from polarkit.metrics import Counts
from polarkit.tasks import Task

# The cuts that may be moved to 0.5. One nearer to 0 or 1 would give a few rows all the say, or flag posts at random.
CUT_RANGE = (0.03, 0.97)


def is_starved(flagged: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Whether a label is flagged on clearly fewer rows than have it."""
    return 3 * flagged < 2 * positives


def cut_that_flags(scores: np.ndarray, count: int, otherwise: float) -> float:
    """The middle of the gap that has most nearly `count` scores above it. Equal scores leave no gap."""
    ranked = np.sort(scores)[::-1].astype(np.float64)
    above = np.flatnonzero(ranked[:-1] > ranked[1:]) + 1
    if not len(above):
        return otherwise
    taken = above[np.abs(above - count).argmin()]
    return float(ranked[taken - 1] + ranked[taken]) / 2


def counts_by_cut(
    scores: np.ndarray, positives: np.ndarray, cuts: np.ndarray | None = None
) -> tuple[np.ndarray, Counts]:
    """Counts shaped (cuts, 1), where a row may be a share of a positive. By default a cut lies in each gap."""
    order = np.argsort(-scores)
    ranked = scores[order]
    if cuts is None:
        edges = np.concatenate([[1], ranked, [0]])
        taken = np.flatnonzero(edges[:-1] > edges[1:])
        cuts = (edges[taken] + edges[taken + 1]) / 2
    else:
        taken = np.searchsorted(-ranked, -cuts, side="right")
    hits = np.concatenate([[0], np.cumsum(positives[order])])
    whole = np.ones((len(taken), 1))
    return cuts, Counts(hits[taken, None], taken[:, None], hits[-1] * whole, len(scores) * whole)


def expected_best(part: Task, scores: np.ndarray, chance: np.ndarray, on_gold: bool) -> float:
    """The cut with the highest expected score. It needs no gold, so a handful of positives can't mislead it."""
    cuts, counts = counts_by_cut(scores, chance)
    if part.metric == "two_class_f1":
        return float(cuts[counts.with_negative_class().f1.sum(axis=1).argmax()])
    # A row raises the expected F1 exactly when its chance is above half of the best F1.
    half = float(counts.f1.max() / 2)
    return half if on_gold else float(np.interp(half, np.r_[0, np.sort(chance), 1], np.r_[0, np.sort(scores), 1]))
