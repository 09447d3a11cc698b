"""Logistic regression on sparse or dense features, for all labels at once.

Nearly all the time goes into walking the matrix, so the labels share each walk: two of them an iteration.
"""

import numpy as np
from scipy import sparse
from scipy.special import expit, log_expit, softmax

from polarkit.tasks import Task

# Keeps the intercept finite for a label that has only one class.
INTERCEPT_PENALTY = 1e-3
MAX_ITERATIONS = 200
TINY = 1e-20


class SideBySide:
    """A dense and a sparse matrix as the columns of one, so that neither has to take the other's form."""

    def __init__(self, left: np.ndarray, right: sparse.csr_array) -> None:
        self.left, self.right = left, by_longer_side(right)
        self.shape = (len(left), left.shape[1] + right.shape[1])

    def __matmul__(self, weights: np.ndarray) -> np.ndarray:
        left, right = np.split(weights, [self.left.shape[1]])
        # BLAS is a quarter faster with the narrow matrix on the left.
        return (left.T @ self.left.T).T + self.right @ right

    def transposed_times(self, values: np.ndarray) -> np.ndarray:
        return np.vstack([(values.T @ self.left).T, self.right.T @ values])


def by_longer_side(matrix: sparse.csr_array) -> sparse.csr_array | sparse.csc_array:
    """A product then jumps about only in the smaller of its dense arrays, which may fit the cache."""
    return matrix.tocsc() if matrix.shape[1] > matrix.shape[0] else matrix


def balance(targets: np.ndarray) -> np.ndarray:
    """How much each row counts as a positive and as a negative, (2, rows, labels), so that the classes weigh alike."""
    sides = np.nan_to_num(np.stack([targets, 1 - targets]))
    return sides * sides.sum(axis=(0, 1)) / 2 / np.maximum(sides.sum(axis=1, keepdims=True), 1)


def label_probabilities(logits: np.ndarray, task: Task) -> np.ndarray:
    """Exclusive classes are each fitted against the rest, so their probabilities are scaled to sum to 1."""
    prob = softmax(log_expit(logits), axis=1) if task.label_type == "exclusive" else expit(logits)
    return prob.astype(np.float32)


def fit_logistic(
    features: sparse.csr_array | sparse.csc_array | np.ndarray | SideBySide,
    positive: np.ndarray,
    negative: np.ndarray,
    variance: np.ndarray | float,
    tolerance: float = 0.05,
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return weights (features, labels) and intercepts, by conjugate gradients.

    `positive` and `negative` (rows, labels) say how much each row counts as an example of either class, which
    covers class weights, soft targets and unknown cells. `variance` is that of the weights' Gaussian prior:
    scikit-learn's C, or one for each weight. It stops once the gradient is `tolerance` times the weights.
    With `start`, which holds another model's logits, the result is what to add to that model.
    """
    mass = positive + negative
    weights = np.zeros((features.shape[1], mass.shape[1]), np.float32)
    direction, previous = np.zeros_like(weights), np.zeros_like(weights)
    previous_size = np.full(mass.shape[1], np.inf, np.float32)
    intercept = np.log((positive.sum(axis=0) + 0.01) / (negative.sum(axis=0) + 0.01))
    logits = np.zeros_like(mass) + intercept
    if start is not None:
        intercept = _search(start, np.zeros_like(mass), mass, positive, *np.zeros((3, mass.shape[1]), np.float32))[1]
        logits = start + intercept
    # Weights are in units of the prior's deviation, where the penalty is half their squared length.
    deviation = np.sqrt(variance, dtype=np.float32)
    for _ in range(MAX_ITERATIONS):
        residual = mass * expit(logits) - positive
        gradient = features.transposed_times(residual) if isinstance(features, SideBySide) else features.T @ residual
        gradient *= deviation
        gradient += weights
        size = _dot(gradient, gradient)
        if (size <= tolerance**2 * np.maximum(_dot(weights, weights), 1)).all():
            break
        direction *= np.maximum(size - _dot(gradient, previous), 0) / (previous_size + TINY)
        direction -= gradient
        previous, previous_size = gradient, size
        change = features @ (direction * deviation)
        slope, curvature = _dot(weights, direction), _dot(direction, direction)
        step, shift = _search(logits, change, mass, positive, slope, curvature, intercept)
        weights += step * direction
        intercept += shift
        logits += step * change + shift
    return weights * deviation, intercept


def _dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", left, right)


def _search(
    logits: np.ndarray,
    change: np.ndarray,
    mass: np.ndarray,
    positive: np.ndarray,
    slope: np.ndarray,
    curvature: np.ndarray,
    intercept: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The best step along a direction, and the best shift of the intercept with it, by Newton's method.

    Fitting the intercept here centres the features in effect, which removes the problem's steepest direction.
    """
    step, shift = np.zeros_like(slope), np.zeros_like(slope)
    for _ in range(3):
        prob = expit(logits + step * change + shift)
        residual, bend = mass * prob - positive, mass * prob * (1 - prob)
        by_step = _dot(residual, change) + slope + step * curvature
        by_shift = residual.sum(axis=0) + INTERCEPT_PENALTY * (intercept + shift)
        total = bend.sum(axis=0) + INTERCEPT_PENALTY
        centre = _dot(bend, change) / total
        centred = change - centre
        more = (centre * by_shift - by_step) / (_dot(bend * centred, centred) + curvature + TINY)
        further = -by_shift / total - centre * more
        # Where the loss is flat a full step overshoots, so no logit moves by more than 4.
        damping = 4 / np.maximum(np.abs(more * change + further).max(axis=0), 4)
        step += damping * more
        shift += damping * further
    return step, shift
