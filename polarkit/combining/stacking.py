"""Second-level models over the members' probabilities: logistic regression and a random forest."""

from collections.abc import Iterator

import numpy as np

from polarkit.combining.calibration import OFFSET_PENALTY, enough
from polarkit.combining.logistic import Logistic, apply_logistic, fit_logistic, logit
from polarkit.combining.rows import Languages, Rows
from polarkit.combining.voting import average, filled
from polarkit.models.trees import Forest
from polarkit.tasks import Task

# How hard a weight is pulled: a member's towards an equal share, a language's change to it towards 0, and another
# label's towards 0. With few rows the stacker is therefore a plain average of logits.
MEMBER_PENALTY = 10.0
LANGUAGE_PENALTY = 50.0
CONTEXT_PENALTY = 50.0
# Each tree sees a sample of fixed size, so a forest takes the same time however many rows there are.
TREES, TREE_ROWS, LEAF_ROWS = 50, 2000, 15


def _features(prob: np.ndarray) -> Iterator[np.ndarray]:
    """For each label: 1, each member's logit, and the members' mean logit of each other label, as (features, rows)."""
    logits = np.ascontiguousarray(logit(filled(prob)).transpose(2, 0, 1))
    context = np.nan_to_num(logits.mean(axis=1))
    for column, own in enumerate(logits):
        yield np.vstack([np.ones(len(own.T)), own, context[:column], context[column + 1 :]])


def fit_stackers(task: Task, rows: Rows) -> dict[str, Logistic]:
    members, others = len(rows.prob), len(task.labels) - 1
    prior = [0.0] + [1 / members] * members + [0.0] * others
    penalty = [1.0] + [MEMBER_PENALTY] * members + [CONTEXT_PENALTY] * others
    by_language = [OFFSET_PENALTY] + [LANGUAGE_PENALTY] * members
    stackers = {}
    for label, features, targets in zip(task.labels, _features(rows.prob), rows.targets.T, strict=True):
        known = ~np.isnan(targets + features[1])
        if enough(targets[known]):
            seen = (features.compress(known, axis=1), targets[known].astype(np.float64), rows.languages.take(known))
            stackers[label] = fit_logistic(*seen, prior, penalty, by_language)
    return stackers


def stack(task: Task, stackers: dict[str, Logistic], prob: np.ndarray, languages: Languages) -> np.ndarray:
    """A label without a stacker gets the members' mean."""
    stacked = average(prob)
    for column, (label, features) in enumerate(zip(task.labels, _features(prob), strict=True)):
        if label in stackers:
            stacked[:, column] = apply_logistic(stackers[label], features, languages)
    return stacked


def _cells(prob: np.ndarray) -> np.ndarray:
    """Each member's probability and their mean, with a row for each row and label."""
    return np.concatenate([filled(prob), average(prob)[None]]).reshape(len(prob) + 1, -1).T


def fit_forest(prob: np.ndarray, gold: np.ndarray) -> Forest | None:
    """One forest for all of a subtask's labels, since a rare label has too few positives for one of its own."""
    from sklearn.ensemble import RandomForestClassifier

    cells, truth = _cells(prob), gold.ravel()
    known = np.flatnonzero(~np.isnan(truth + cells[:, -1]))
    known = np.random.default_rng(0).permutation(known)[: 10 * TREE_ROWS]
    if not enough(truth[known]):
        return None
    forest = RandomForestClassifier(
        TREES,
        max_samples=min(TREE_ROWS, len(known)),
        min_samples_leaf=max(2, min(LEAF_ROWS, len(known) // 20)),
        # A member that grows surer can then never lower the result.
        monotonic_cst=[1] * cells.shape[1],
        random_state=0,
    )
    return Forest.from_sklearn(forest.fit(cells[known], truth[known]))


def stack_forest(forest: Forest, prob: np.ndarray) -> np.ndarray:
    cells = _cells(prob)
    stacked = np.where(np.isnan(cells[:, -1]), np.nan, forest.predict(np.nan_to_num(cells))[:, 1])
    return stacked.reshape(prob.shape[1:])
