"""What an ensemble method is: how members' probabilities become one. The methods themselves are in `methods/`.

Probabilities are shaped (members, rows, labels), with NaN where a member says nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from polarkit.data.languages import respelled
from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.thresholds import OperatingPoint, Thresholds, fit_thresholds
from polarkit.tasks import Task

# By subtask, a weight for each member.
Weights = dict[str, list[float]]


@dataclass(frozen=True)
class FitOptions:
    """The settings that are the same for every method that is tried."""

    task: Task
    # A value of --thresholds.
    thresholds: str = "calibrated"
    operating_point: OperatingPoint = field(default_factory=OperatingPoint)
    # For each member, its say before any row is looked at. By default they are equal.
    priors: tuple[float, ...] = ()

    @property
    def calibrated(self) -> bool:
        return self.thresholds == "calibrated"

    def fit_thresholds(
        self, prob: np.ndarray, rows: FitData, halves: np.ndarray, way: str | None = None
    ) -> dict[str, Thresholds]:
        on_gold = self.calibrated and rows.soft is None
        return fit_thresholds(self.task, way or self.thresholds, prob, rows, halves, self.operating_point, on_gold)


class EnsembleMethod:
    """A value of --method. The defaults give the members' plain mean, and a method overrides what it does otherwise.

    Calibration, thresholds, cross-validation and the choice among methods are done for it.
    """

    name = ""
    # `--method auto` tries the methods in this order, and keeps the first unless another clearly beats it.
    complexity = 100
    can_be_asked_for = True
    takes_weights = False
    # Whether its weights say how much each member counts, and not only whether it is used.
    is_weighted_mean = False
    # Whether its output is a share of votes, which decides at one half whatever --thresholds says.
    decides_by_majority = False
    # Keys that every ensemble.json has, with their values where this method is not used.
    blank_record: Mapping[str, Any] = MappingProxyType({})

    def is_worth_trying(self, rows: FitData) -> bool:
        """Whether `--method auto` should spend the time."""
        return True

    def needs_calibration(self, task: Task) -> bool:
        return True

    def weights(self, options: FitOptions, subtask: Task, rows: FitData) -> list[float]:
        """Prediction never loads a member whose weight is 0 in every subtask."""
        return [1 / len(rows.prob)] * len(rows.prob)

    def fit(self, options: FitOptions, rows: FitData, halves: np.ndarray) -> Any:
        """Whatever `apply` needs besides weights. `halves` is what calibration made of each member's raw 0.5."""
        return None

    def apply(self, fit: Any, task: Task, prob: np.ndarray, weights: Weights, languages: Languages) -> np.ndarray:
        """The combined probabilities, shaped (rows, labels)."""
        return np.hstack([average(prob[:, :, task.columns(own.labels)], weights[own.name]) for own in task.subtasks])

    def to_json(self, fit: Any, subtasks: Sequence[Task], folder: Path) -> dict[str, Any]:
        """Keys for ensemble.json, for the subtasks that chose this method. Arrays go into `folder`, as safetensors."""
        return {}

    def from_json(self, record: dict[str, Any], folder: Path) -> Any:
        return None

    def check_record(self, record: dict[str, Any], task: Task) -> None:
        """Raise ValueError if its keys in an ensemble.json are unsound."""


def average(prob: np.ndarray, weights: Sequence[float] | np.ndarray | None = None) -> np.ndarray:
    """The weighted mean of the members that speak."""
    total, weight_sum = np.zeros(prob.shape[1:]), np.zeros(prob.shape[1:])
    for member, weight in zip(prob, np.ones(len(prob)) if weights is None else weights, strict=True):
        if weight:
            total += weight * np.fmax(member, 0)
            weight_sum += weight * ~np.isnan(member)
    with np.errstate(invalid="ignore"):
        return total / weight_sum


def filled(prob: np.ndarray) -> np.ndarray:
    """The mean of the others in the place of a silent member."""
    silent = np.isnan(prob)
    return np.where(silent, average(prob), prob) if silent.any() else prob


def with_current_languages(by_label: dict[str, Any]) -> dict[str, Any]:
    """Stored fits or thresholds, with each one's values by language under today's codes."""
    return {
        label: {key: respelled(value) if key in ("by_language", "outright") else value for key, value in fit.items()}
        for label, fit in by_label.items()
    }
