"""The SVM member. It is linear, because a kernel SVM would store its support vectors, which are training texts."""

from functools import partial

import numpy as np
from scipy import sparse
from sklearn.svm import LinearSVC

from polarkit.models import search
from polarkit.models.arrays import Arrays


def _train(
    features: sparse.csr_array, classes: np.ndarray, weights: np.ndarray, setting: search.Setting, seed: int
) -> Arrays:
    # The dual solver shares one random generator between threads. The primal one needs none.
    svm = LinearSVC(dual=False, tol=1e-3, **setting).fit(features, classes, weights)
    return {"weights": svm.coef_[0].astype(np.float32), "intercept": svm.intercept_}


def _apply(arrays: Arrays, features: sparse.csr_array) -> np.ndarray:
    return features @ arrays["weights"] + arrays["intercept"]


LEARNER = search.Learner("svm", [{"C": c} for c in (0.03, 0.1, 0.3, 1.0)], _train, _apply)
fit = partial(search.fit, LEARNER)
load = partial(search.load, LEARNER)
