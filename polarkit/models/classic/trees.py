"""A random forest as plain arrays, so that it is saved without pickle and applied with numpy alone."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from polarkit.errors import UserError

# Rows are taken in blocks of about this many feature values or (row, tree) pairs, which keeps memory flat.
BLOCK = 1 << 21


@dataclass(frozen=True)
class Forest:
    """Nodes are numbered across all trees. A split is its number, and leaf `i` is `~i`, which is negative."""

    roots: np.ndarray
    # For each split: the column that it tests, the highest value that goes left, and (left, right).
    feature: np.ndarray
    threshold: np.ndarray
    children: np.ndarray
    # (leaves, classes), in the order of the classifier's `classes_`.
    leaves: np.ndarray

    @classmethod
    def from_sklearn(cls, classifier: Any) -> "Forest":
        """Convert a fitted RandomForestClassifier with one output."""
        trees = [estimator.tree_ for estimator in classifier.estimators_]
        firsts = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        children = np.concatenate([np.c_[tree.children_left, tree.children_right] for tree in trees])
        splits = children[:, 0] >= 0
        children += np.repeat(firsts, [tree.node_count for tree in trees])[:, None]
        number = np.where(splits, np.cumsum(splits) - 1, -np.cumsum(~splits, dtype=int)).astype(np.int32)
        return cls(
            roots=number[firsts],
            feature=np.concatenate([tree.feature for tree in trees])[splits].astype(np.int32),
            threshold=np.concatenate([tree.threshold for tree in trees])[splits],
            children=number[children[splits]],
            leaves=np.concatenate([tree.value[:, 0] for tree in trees])[~splits].astype(np.float32),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Forest":
        forest = cls(**{field.name: arrays[field.name] for field in fields(cls)})
        # The arrays may be a stranger's, and a path that leads backwards would be followed for ever.
        if ((forest.children >= 0) & (forest.children <= np.arange(len(forest.children))[:, None])).any():
            raise UserError("A saved forest is damaged: one of its trees has a loop. Restore it, or fit it again.")
        return forest

    def predict(self, features: Any) -> np.ndarray:
        """Class probabilities for the rows of a dense or CSR matrix without NaN."""
        used, column = np.unique(self.feature, return_inverse=True)
        features = features[:, used]
        prob = np.empty((features.shape[0], self.leaves.shape[1]))
        step = max(1, BLOCK // max(len(used), 8 * len(self.roots)))
        for start in range(0, len(prob), step):
            block = features[start : start + step]
            # scikit-learn chose the thresholds between float32 values.
            block = (block if isinstance(block, np.ndarray) else block.toarray()).astype(np.float32)
            prob[start : start + step] = self.leaves[self._descend(block, column)].mean(axis=0, dtype=np.float64)
        return prob

    def _descend(self, block: np.ndarray, column: np.ndarray) -> np.ndarray:
        """The leaf that each row reaches in each tree, shaped (trees, rows)."""
        rows, width = block.shape
        values, children = block.ravel(), self.children.ravel()
        nodes = np.repeat(self.roots, rows)
        moving = np.flatnonzero(nodes >= 0)
        at, offset = nodes[moving], moving % rows * width
        while len(at):
            at = children[2 * at + (values[offset + column[at]] > self.threshold[at])]
            arrived = at < 0
            if arrived.any():
                nodes[moving[arrived]] = at[arrived]
                moving, at, offset = moving[~arrived], at[~arrived], offset[~arrived]
        return ~nodes.reshape(-1, rows)
