import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier

from polarkit.errors import UserError
from polarkit.models.classic import trees
from polarkit.models.classic.trees import Forest


@pytest.mark.parametrize("seed", range(8))
def test_a_forest_gives_scikit_learns_probabilities(seed, monkeypatch):
    monkeypatch.setattr(trees, "BLOCK", 1000)
    random = np.random.default_rng(seed)
    features = random.normal(size=(150, 9)) * (random.random((150, 9)) < 0.5)
    features = sparse.csr_array(features) if seed % 2 else features
    classes = random.integers(1 + seed % 4, size=90)
    weights = "balanced" if seed > 3 else None
    reference = RandomForestClassifier(7, class_weight=weights, random_state=seed).fit(features[:90], classes)
    forest = Forest.from_arrays(Forest.from_sklearn(reference).arrays())
    np.testing.assert_allclose(forest.predict(features), reference.predict_proba(features), atol=1e-6)
    assert forest.predict(features[:0]).shape == (0, len(reference.classes_))


def test_a_tree_with_a_loop_is_refused():
    arrays = Forest.from_sklearn(RandomForestClassifier(1, bootstrap=False).fit([[0], [1]], [0, 1])).arrays()
    arrays["children"][0, 0] = 0
    with pytest.raises(UserError, match="loop"):
        Forest.from_arrays(arrays)
