"""Stacking with a random forest for each subtask."""

from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import numpy as np
from safetensors.numpy import load_file, save_file

from polarkit.ensembling.calibration import enough
from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.method import EnsembleMethod, FitOptions, Weights, average, filled
from polarkit.models.classic.trees import Forest
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.storage import records
from polarkit.tasks import Task

# Each tree sees a sample of fixed size, so a forest takes the same time however many rows there are.
TREES, TREE_ROWS, LEAF_ROWS, LEAVES = 40, 2000, 15, 24
# Past this many rows times labels the forest would take most of the time of `--method auto`. The logistic stacker,
# which learns from every row, is then the better one.
MAX_CELLS = 100_000
# By subtask. One with too few examples has none, and gets the members' mean.
Forests = dict[str, Forest]


@ENSEMBLE_METHODS.register
class ForestStack(EnsembleMethod):
    """It can learn that a member is to be trusted only over part of its range."""

    name = "stack-forest"
    complexity = 4
    blank_record = MappingProxyType({"forests": []})

    def is_worth_trying(self, rows: FitData) -> bool:
        return rows.gold.size <= MAX_CELLS

    def fit(self, options: FitOptions, rows: FitData, halves: np.ndarray) -> Forests:
        forests = {}
        for subtask in options.task.subtasks:
            columns = options.task.columns(subtask.labels)
            if forest := fit_forest(rows.prob[:, :, columns], rows.gold[:, columns]):
                forests[subtask.name] = forest
        return forests

    def apply(self, fit: Forests, task: Task, prob: np.ndarray, weights: Weights, languages: Languages) -> np.ndarray:
        combined = super().apply(None, task, prob, weights, languages)
        for subtask in task.subtasks:
            if subtask.name in fit:
                columns = task.columns(subtask.labels)
                combined[:, columns] = stack_forest(fit[subtask.name], prob[:, :, columns])
        return combined

    def to_json(self, fit: Forests, subtasks: Sequence[Task], folder: Path) -> dict[str, Any]:
        names = [subtask.name for subtask in subtasks if subtask.name in fit]
        for name in names:
            save_file(fit[name].arrays(), _forest_file(folder, name))
        return {"forests": names}

    def from_json(self, record: dict[str, Any], folder: Path) -> Forests:
        return {name: Forest.from_arrays(load_file(_forest_file(folder, name))) for name in record["forests"]}

    def check_record(self, record: dict[str, Any], task: Task) -> None:
        names = msgspec.convert(record["forests"], set[str])
        records.require(names <= {subtask.name for subtask in task.subtasks}, "it has a forest for an unknown subtask")


def _forest_file(folder: Path, subtask_name: str) -> Path:
    return folder / f"forest-{subtask_name}.safetensors"


def _cells(prob: np.ndarray) -> np.ndarray:
    """Each member's probability and their mean, with a row for each row and label."""
    return np.concatenate([filled(prob), average(prob)[None]]).reshape(len(prob) + 1, -1).T


def fit_forest(prob: np.ndarray, gold: np.ndarray) -> Forest | None:
    """One forest for all of a subtask's labels, since a rare label has too few positives for one of its own."""
    from sklearn.ensemble import RandomForestClassifier

    cells, truth = _cells(prob), gold.ravel()
    mean: np.ndarray = cells[:, -1]
    known = np.flatnonzero(~np.isnan(truth + mean))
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
