"""How doubtful a given label is, by the probability from a model that never trained on its row."""

import numpy as np

from polarkit.tasks import Task


def label_doubt(task: Task, given: np.ndarray, prob: np.ndarray, langs: np.ndarray) -> np.ndarray:
    """How far each label lies from its probability. It is NaN where either is unknown, and in unreliable cells.

    If labels go wrong at random and the probabilities are calibrated, the chance that a 0 or a 1 is wrong grows with
    this distance.
    """
    # In float32, the distances of the surest disagreements would all round to 1.
    return np.abs(task.mask_unreliable(given, langs).astype(np.float64) - prob)


def row_doubt(doubt: np.ndarray) -> np.ndarray:
    """That of a row's most doubtful label. A sum would put rows with many unsure labels above one with a sure error.

    Among exclusive classes, this is the probability of all classes but the given one.
    """
    return np.fmax.reduce(doubt, axis=1)


def most_doubtful_first(doubt: np.ndarray) -> np.ndarray:
    """The order of these values. Ties keep theirs, and NaN comes last."""
    return np.argsort(-doubt, kind="stable")
