"""Second-level models over the members' probabilities: logistic regression and a random forest."""

from collections.abc import Callable

import numpy as np

from polarkit.combining.calibration import OFFSET_PENALTY, enough
from polarkit.combining.logistic import CLIP, Logistic, apply_logistic, fit_logistic, logit
from polarkit.combining.rows import Languages, Rows
from polarkit.combining.voting import average, filled
from polarkit.models.trees import Forest
from polarkit.tasks import Task

# How hard each weight is pulled towards its prior, as (shared, each language's change). The prior is an equal share
# for a member and 0 for a label, so with few rows the stacker is a plain average of logits.
MEMBER_PENALTY = (10.0, 50.0)
LABEL_PENALTY = (5.0, 10.0)
# With more labels, each stands alone, since their cost as features grows with the cube of their number.
MAX_RELATED_LABELS = 24
# A member may rate a label above its parent. This much of the parent is then still taken to be without the label.
LEAST_REST = 0.02
# Each tree sees a sample of fixed size, so a forest takes the same time however many rows there are.
TREES, TREE_ROWS, LEAF_ROWS, LEAVES = 40, 2000, 15, 24


def _features(prob: np.ndarray) -> Callable[[int], np.ndarray]:
    """From a label's column to (features, rows): 1, each member's logit, and the members' mean of every label."""
    logits = np.ascontiguousarray(logit(filled(prob)).transpose(2, 0, 1))
    related = [np.nan_to_num(average(prob)).T.copy()] if len(logits) <= MAX_RELATED_LABELS else []
    return lambda column: np.vstack([np.ones(prob.shape[1]), logits[column], *related])


def _given(prob: np.ndarray, parent: int) -> np.ndarray:
    """Each label's probability if the parent holds. The parent keeps its own."""
    prob = filled(prob)
    whole = np.maximum(prob[:, :, parent, None], CLIP)
    given = prob / (prob + np.maximum(whole - prob, LEAST_REST * whole))
    given[:, :, parent] = prob[:, :, parent]
    return given


def _fit_stacker(members: int, features: np.ndarray, targets: np.ndarray, languages: Languages) -> Logistic | None:
    known = ~np.isnan(targets + features[1])
    if not enough(targets[known]):
        return None
    related = len(features) - members - 1
    prior = [0.0] + [1 / members] * members + [0.0] * related
    penalties = [(1.0, OFFSET_PENALTY)] + [MEMBER_PENALTY] * members + [LABEL_PENALTY] * related
    seen = (features.compress(known, axis=1), targets[known].astype(np.float64), languages.take(known))
    return fit_logistic(*seen, prior, *zip(*penalties, strict=True))


def fit_stackers(task: Task, rows: Rows, calibrated: bool) -> dict[str, Logistic]:
    # The ratio of two raw probabilities mostly reflects the weights of a member's loss.
    members, stackers = len(rows.prob), _fit_given_parent(task, rows) if calibrated else {}
    features = _features(rows.prob)
    for column, (label, targets) in enumerate(zip(task.labels, rows.targets.T, strict=True)):
        if label not in stackers and (stacker := _fit_stacker(members, features(column), targets, rows.languages)):
            stackers[label] = stacker
    return stackers


def _fit_given_parent(task: Task, rows: Rows) -> dict[str, Logistic]:
    """Among the rows where the parent holds, labels compete to describe them, which a fit on all rows blurs."""
    if task.parent is None:
        return {}
    parent = task.labels.index(task.parent)
    truth = rows.targets[:, parent]
    if (truth % 1 > 0).any() or np.isnan(rows.prob[:, :, parent]).all(axis=0).any():
        return {}
    within, stackers = rows.take(np.flatnonzero(truth == 1)), {}
    features = _features(_given(within.prob, parent))
    for column, label in enumerate(task.labels):
        # Data in which a label holds without its parent does not fit this model.
        if column != parent and not (rows.targets[:, column] > truth).any():
            stacker = _fit_stacker(len(rows.prob), features(column), within.targets[:, column], within.languages)
            if stacker:
                stackers[label] = {**stacker, "given_parent": True}
    return stackers


def stack(task: Task, stackers: dict[str, Logistic], prob: np.ndarray, languages: Languages) -> np.ndarray:
    """A label without a stacker gets the members' mean."""
    stacked, features = average(prob), _features(prob)
    children = {label for label, stacker in stackers.items() if stacker.get("given_parent")}
    for column, label in enumerate(task.labels):
        if label in stackers and label not in children:
            stacked[:, column] = apply_logistic(stackers[label], features(column), languages)
    if task.parent and children:
        parent = task.labels.index(task.parent)
        # Where no member speaks of the parent, the mean stays.
        spoken = ~np.isnan(stacked[:, parent])
        features = _features(_given(prob, parent))
        for column, label in enumerate(task.labels):
            if label in children:
                joint = stacked[:, parent] * apply_logistic(stackers[label], features(column), languages)
                stacked[spoken, column] = joint[spoken]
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
        max_leaf_nodes=LEAVES,
        # A member that grows surer can then never lower the result.
        monotonic_cst=[1] * cells.shape[1],
        random_state=0,
    )
    return Forest.from_sklearn(forest.fit(cells[known], truth[known]))


def stack_forest(forest: Forest, prob: np.ndarray) -> np.ndarray:
    cells = _cells(prob)
    stacked = np.where(np.isnan(cells[:, -1]), np.nan, forest.predict(np.nan_to_num(cells))[:, 1])
    return stacked.reshape(prob.shape[1:])
