"""The information measures of DETESTS-Dis, in bits, as its official scorer (PyEvALL 0.2.11) defines them.

The ICM functions take the classes in the order Implicit, Explicit, NoStereotype. The first two lie under Stereotype.
"""

import math

import numpy as np

SMOOTHING = 0.001


def cross_entropy(gold: np.ndarray, pred: np.ndarray) -> np.ndarray:
    """For each row of two (rows, classes) matrices."""

    def smooth(values: np.ndarray) -> np.ndarray:
        values = np.where(values > 0, values, SMOOTHING)
        return values / values.sum(axis=1, keepdims=True)

    return -(smooth(gold) * np.log2(smooth(pred))).sum(axis=1)


def icm(hits: np.ndarray, predicted: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """The mean ICM, from counts shaped (..., classes). It is NaN where there are no rows.

    IC(union) = IC(pred) + IC(gold) - IC(what they share), so a row's 2 IC(pred) + 2 IC(gold) - 3 IC(union) equals
    3 IC(shared) - IC(pred) - IC(gold), and the sum over rows needs only these counts.
    """
    rows = positives.sum(axis=-1)

    def information(count: np.ndarray) -> np.ndarray:
        return np.log2(np.maximum(rows, 1)[..., None] / np.maximum(count, 1))

    stereotypes = positives[..., :2].sum(axis=-1, keepdims=True)
    both_say_stereotype = stereotypes - predicted[..., 2:] + hits[..., 2:]
    siblings = both_say_stereotype - hits[..., :2].sum(axis=-1, keepdims=True)
    total = ((3 * hits - predicted - positives) * information(positives)).sum(axis=-1)
    total += 3 * (siblings * information(stereotypes))[..., 0]
    return total / np.where(rows > 0, rows, np.nan)


def icm_soft(gold: np.ndarray, pred: np.ndarray) -> np.ndarray:
    """For each row of two (rows, classes) matrices."""
    nodes = np.column_stack([gold, gold[:, :2].max(axis=1)])
    mean = nodes.mean(axis=0)
    # The official scorer stops on a class whose gold never varies. Here its normal curve narrows to a step.
    deviation = np.maximum(np.abs(nodes - mean).mean(axis=0), 1e-12)

    def information(values: np.ndarray) -> np.ndarray:
        values = np.column_stack([values, values[:, :2].min(axis=1)])
        # erfc would be more exact far out, but the official score depends on where this form rounds to 0.
        tail = 1 - 0.5 * (1 + np.vectorize(math.erf)((values - mean) / (deviation * math.sqrt(2))))
        bits = np.where(values == 0, 0, -np.log2(np.where(tail > 0, tail, 1 / len(gold))))
        return bits[:, :3].sum(axis=1) - bits[:, 3]

    return 2 * information(pred) + 2 * information(gold) - 3 * information(np.maximum(gold, pred))
