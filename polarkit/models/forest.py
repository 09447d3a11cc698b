"""The random forest member."""

from functools import partial

import numpy as np
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier

from polarkit.models import search
from polarkit.models.arrays import Arrays
from polarkit.models.trees import Forest

TREES = 100


def _train(
    features: sparse.csr_array, classes: np.ndarray, weights: np.ndarray, setting: search.Setting, seed: int
) -> Arrays:
    classifier = RandomForestClassifier(TREES, random_state=seed, **setting).fit(features, classes, weights)
    return Forest.from_sklearn(classifier).arrays()


def _apply(arrays: Arrays, features: sparse.csr_array) -> np.ndarray:
    return Forest.from_arrays(arrays).predict(features)[:, 1]


LEARNER = search.Learner("forest", [{"min_samples_leaf": rows} for rows in (1, 3)], _train, _apply)
fit = partial(search.fit, LEARNER)
load = partial(search.load, LEARNER)
