"""A support vector machine on TF-IDF features."""

import numpy as np
from scipy import sparse

from polarkit.models.classic.grid_search import GridSearchKind, Setting
from polarkit.registry import MODEL_KINDS
from polarkit.storage.arrays import Arrays


@MODEL_KINDS.register
class Svm(GridSearchKind):
    """It is linear, because a kernel SVM would store its support vectors, which are training texts."""

    name = "svm"
    description = "An SVM over hashed TF-IDF"
    grid = tuple({"C": c} for c in (0.03, 0.1, 0.3, 1.0))

    def train(
        self, features: sparse.csr_array, classes: np.ndarray, weights: np.ndarray, setting: Setting, seed: int
    ) -> Arrays:
        from sklearn.svm import LinearSVC

        # The dual solver shares one random generator between threads. The primal one needs none.
        svm = LinearSVC(dual=False, tol=1e-3, random_state=0, **setting).fit(features, classes, weights)
        return {"weights": svm.coef_[0].astype(np.float32), "intercept": svm.intercept_}

    def apply(self, arrays: Arrays, features: sparse.csr_array) -> np.ndarray:
        return features @ arrays["weights"] + arrays["intercept"]
