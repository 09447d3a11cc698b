"""A random forest on TF-IDF features."""

import numpy as np
from scipy import sparse

from polarkit.models.classic.grid_search import GridSearchKind, Setting
from polarkit.models.classic.trees import Forest
from polarkit.registry import MODEL_KINDS
from polarkit.storage.arrays import Arrays

TREES = 100


@MODEL_KINDS.register
class RandomForest(GridSearchKind):
    """scikit-learn grows it, and it is stored as plain arrays."""

    name = "forest"
    description = "A random forest over hashed TF-IDF"
    grid = tuple({"min_samples_leaf": rows} for rows in (1, 3))

    def train(
        self, features: sparse.csr_array, classes: np.ndarray, weights: np.ndarray, setting: Setting, seed: int
    ) -> Arrays:
        from sklearn.ensemble import RandomForestClassifier

        classifier = RandomForestClassifier(TREES, random_state=seed, **setting).fit(features, classes, weights)
        return Forest.from_sklearn(classifier).arrays()

    def apply(self, arrays: Arrays, features: sparse.csr_array) -> np.ndarray:
        return Forest.from_arrays(arrays).predict(features)[:, 1]
