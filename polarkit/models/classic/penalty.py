"""The penalty of a logistic regression, chosen by exact leave-one-out on the ridge regression that resembles it."""

import numpy as np

from polarkit.evaluation.metrics import mean_of_known

# The time grows with the cube of the rows. The best prior does not depend on their number, so a sample finds it.
MOST_ROWS = 1000
# What usually suits features of about length 1, and the others that are tried.
USUAL_VARIANCE = 1.5
VARIANCES = USUAL_VARIANCE * 2 ** np.arange(-1.5, 3.5, 0.5)
# Near a probability of one half, the logistic loss is a squared error with this curvature.
CURVATURE = 0.25


def leave_one_out_errors(kernel: np.ndarray, targets: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Each row's residual under the ridge fit that left it out, shaped (penalties, rows, labels)."""
    values, vectors = np.linalg.eigh(kernel.astype(np.float64))
    projected, squares = vectors.T @ targets, vectors**2
    inverses = 1 / (values + penalties[:, None])
    return np.stack([vectors @ (projected * own[:, None]) / (squares @ own)[:, None] for own in inverses])


def fit_variance(kernel: np.ndarray, targets: np.ndarray) -> float:
    """The variance of the weights' prior, from the rows' products. Few rows move it little from the usual one."""
    targets = np.nan_to_num(targets - mean_of_known(targets, axis=0))
    # The constant stands for the intercept, which each fit must find without the row that it leaves out.
    errors = leave_one_out_errors(kernel + 1, targets, 1 / (CURVATURE * VARIANCES))
    misfit = len(targets) / 2 * np.log((errors**2).sum(axis=(1, 2)) + 1e-9)
    return float(VARIANCES[(misfit + np.log(VARIANCES / USUAL_VARIANCE) ** 2).argmin()])
