"""Stacking: a logistic regression for each label, over the members' probabilities."""

from collections.abc import Callable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import numpy as np

from polarkit.ensembling.calibration import OFFSET_PENALTY, enough
from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.method import EnsembleMethod, FitOptions, Weights, average, filled, with_current_languages
from polarkit.ensembling.multilevel import CLIP, MultilevelFit, apply_multilevel, fit_multilevel, logit, sigmoid
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.storage import records
from polarkit.tasks import Task

# How hard each weight is pulled towards its prior, as (shared, each language's change). The prior is an equal share
# for a member and 0 for a label, so with few rows the stacker is a plain average of logits.
MEMBER_PENALTY = (10.0, 50.0)
LABEL_PENALTY = (5.0, 10.0)
# With more labels, each stands alone, since their cost as features grows with the cube of their number.
MAX_RELATED_LABELS = 24
# A member may rate a label above its parent. This much of the parent is then still taken to be without the label.
LEAST_REST = 0.02


# By label.
Stackers = dict[str, MultilevelFit]


@ENSEMBLE_METHODS.register
class LogisticStack(EnsembleMethod):
    """It can weigh members by language, and draw on their probabilities for related labels."""

    name = "stack"
    complexity = 3
    blank_record = MappingProxyType({"stackers": {}})

    def needs_calibration(self, task: Task) -> bool:
        """A logistic regression is calibrated already, unless its outputs are then scaled to sum to 1."""
        return task.label_type == "exclusive"

    def fit(self, options: FitOptions, rows: FitData, halves: np.ndarray) -> Stackers:
        return fit_stackers(options.task, rows, options.calibrated)

    def apply(self, fit: Stackers, task: Task, prob: np.ndarray, weights: Weights, languages: Languages) -> np.ndarray:
        return stack(task, fit, prob, languages)

    def to_json(self, fit: Stackers, subtasks: Sequence[Task], folder: Path) -> dict[str, Any]:
        # All are kept: a label's stacker needs its parent's, even where the parent's subtask chose another method.
        return {"stackers": fit}

    def from_json(self, record: dict[str, Any], folder: Path) -> Stackers:
        return with_current_languages(record["stackers"])

    def check_record(self, record: dict[str, Any], task: Task) -> None:
        stackers, least = msgspec.convert(record["stackers"], dict[str, records.Stacker]), 1 + len(record["members"])
        records.require(set(stackers) <= set(task.labels), "its fitted values have other labels")
        for stacker in stackers.values():
            is_whole = stacker.has_weights(least, least + len(task.labels))
            alike = all(len(weights) == len(stacker.weights) for weights in stacker.outright.values())
            records.require(is_whole and alike, "a stacker is incomplete")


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


def _fit_stacker(members: int, features: np.ndarray, targets: np.ndarray, languages: Languages) -> MultilevelFit | None:
    known = ~np.isnan(targets + features[1])
    if not enough(targets[known]):
        return None
    related = len(features) - members - 1
    prior = [0.0] + [1 / members] * members + [0.0] * related
    penalties = [(1.0, OFFSET_PENALTY)] + [MEMBER_PENALTY] * members + [LABEL_PENALTY] * related
    seen = (features.compress(known, axis=1), targets[known].astype(np.float64), languages.take(known))
    return fit_multilevel(*seen, prior, *zip(*penalties, strict=True))


def fit_stackers(task: Task, rows: FitData, calibrated: bool) -> dict[str, MultilevelFit]:
    # The ratio of two raw probabilities mostly reflects the weights of a member's loss.
    members, stackers = len(rows.prob), _fit_given_parent(task, rows) if calibrated else {}
    features = _features(rows.prob)
    for column, (label, targets) in enumerate(zip(task.labels, rows.targets.T, strict=True)):
        if label not in stackers and (stacker := _fit_stacker(members, features(column), targets, rows.languages)):
            stackers[label] = stacker
    return stackers


def _fit_given_parent(task: Task, rows: FitData) -> dict[str, MultilevelFit]:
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
                stackers[label] = {**stacker, "given_parent": True, "outright": _fit_outright(rows, column, parent)}
    return stackers


def _fit_outright(rows: FitData, column: int, parent: int) -> dict[str, list[float]]:
    """Weights for each language that has this label but not its parent, and so no rows in a fit given the parent."""
    known = ~np.isnan(rows.targets)
    blocks = rows.languages.named_blocks()
    parentless = [name for name, block in blocks if known[block, column].any() and not known[block, parent].any()]
    if not parentless:
        return {}
    stacker = _fit_stacker(len(rows.prob), _features(rows.prob)(column), rows.targets[:, column], rows.languages)
    if stacker is None:
        return {}
    shared = np.array(stacker["weights"])
    return {name: (shared + stacker["by_language"].get(name, 0)).tolist() for name in parentless}


def stack(task: Task, stackers: dict[str, MultilevelFit], prob: np.ndarray, languages: Languages) -> np.ndarray:
    """A label without a stacker gets the members' mean."""
    stacked, features = average(prob), _features(prob)
    children = {label for label, stacker in stackers.items() if stacker.get("given_parent")}
    for column, label in enumerate(task.labels):
        if label in stackers and label not in children:
            stacked[:, column] = apply_multilevel(stackers[label], features(column), languages)
    if task.parent and children:
        parent = task.labels.index(task.parent)
        # Where no member speaks of the parent, the mean stays.
        has_prob = ~np.isnan(stacked[:, parent])
        given = _features(_given(prob, parent))
        for column, label in enumerate(task.labels):
            if label in children:
                joint = stacked[:, parent] * apply_multilevel(stackers[label], given(column), languages)
                stacked[has_prob, column] = joint[has_prob]
                for lang, weights in stackers[label].get("outright", {}).items():
                    rows = languages.spread({lang: True}, False)
                    stacked[rows, column] = sigmoid(np.array(weights) @ features(column)[:, rows])
    return stacked
