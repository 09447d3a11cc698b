"""From the members' probabilities to decisions: calibrate each, combine them, calibrate again, and apply thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from polarkit.ensembling.calibration import Calibration, calibrate, fit_calibration
from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.method import FitOptions, Weights
from polarkit.ensembling.multilevel import CLIP
from polarkit.ensembling.thresholds import Thresholds, decide
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.tasks import Task


@dataclass(frozen=True)
class Candidate:
    """A method to fit, by name, and the members' weights where they are not for it to find."""

    method: str
    weights: tuple[float, ...] | None = None


@dataclass(frozen=True)
class FittedEnsemble:
    """Everything that was fitted, and that prediction applies."""

    task: Task
    # By subtask. A member with weight 0 is not needed for it.
    methods: dict[str, str]
    weights: Weights
    # By method, what its `fit` gave.
    fits: dict[str, Any]
    # By member, then by label.
    member_calibration: list[Calibration]
    # By label.
    calibration: Calibration = field(default_factory=dict)
    thresholds: dict[str, Thresholds] = field(default_factory=dict)
    # By label, from the values that the thresholds apply to, to the probabilities that are reported.
    reported: Calibration = field(default_factory=dict)

    def combine(self, prob: np.ndarray, languages: Languages) -> np.ndarray:
        """From raw probabilities shaped (members, rows, labels)."""
        members = calibrate_members(self.task, self.member_calibration, prob, languages)
        return self.combine_calibrated(members, languages)

    def combine_calibrated(self, prob: np.ndarray, languages: Languages) -> np.ndarray:
        combined = self.apply_methods(prob, languages)
        # Decisions are made on the float32 values that are stored, so that anyone can repeat them from the files.
        return calibrate(self.task, self.calibration, combined, languages).astype(np.float32)

    def apply_methods(self, prob: np.ndarray, languages: Languages) -> np.ndarray:
        task, combined = self.task, np.empty(prob.shape[1:])
        for name, fit in self.fits.items():
            columns = task.columns(sum((subtask.labels for subtask in self.subtasks_of(name)), ()))
            combined[:, columns] = ENSEMBLE_METHODS[name].apply(fit, task, prob, self.weights, languages)[:, columns]
        if task.label_type == "exclusive":
            # A stacker judges each class against the rest.
            combined = np.maximum(combined, CLIP**2)
            combined /= combined.sum(axis=1, keepdims=True)
        return combined

    def subtasks_of(self, method: str) -> list[Task]:
        return [subtask for subtask in self.task.subtasks if self.methods[subtask.name] == method]

    def decide(self, prob: np.ndarray, languages: Languages) -> np.ndarray:
        return decide(self.task, self.thresholds, prob, languages)


def calibrate_members(
    task: Task, calibrations: list[Calibration], prob: np.ndarray, languages: Languages
) -> np.ndarray:
    return np.stack([calibrate(task, fit, own, languages) for fit, own in zip(calibrations, prob, strict=True)])


def fit_candidates(options: FitOptions, candidates: Sequence[Candidate], rows: FitData) -> list[FittedEnsemble]:
    """They share the members' calibration."""
    task, languages = options.task, rows.languages
    calibrations = [
        fit_calibration(task, own, rows.targets, languages) if options.calibrated else {} for own in rows.prob
    ]
    rows = replace(rows, prob=calibrate_members(task, calibrations, rows.prob, languages))
    return [_fit_candidate(options, candidate, calibrations, rows) for candidate in candidates]


def _fit_candidate(
    options: FitOptions, candidate: Candidate, calibrations: list[Calibration], rows: FitData
) -> FittedEnsemble:
    task, languages, method = options.task, rows.languages, ENSEMBLE_METHODS[candidate.method]
    # With little evidence a threshold stays near where a raw 0.5 ends up, so that is followed through every stage.
    each = languages.each()
    half = np.full((len(each.names), len(task.labels)), 0.5)
    member_halves = calibrate_members(task, calibrations, np.stack([half] * len(rows.prob)), each)

    fitted = FittedEnsemble(
        task,
        methods={subtask.name: method.name for subtask in task.subtasks},
        weights={own.name: list(candidate.weights or method.weights(options, own, rows)) for own in task.subtasks},
        fits={method.name: method.fit(options, rows, member_halves)},
        member_calibration=calibrations,
    )
    combined = fitted.apply_methods(rows.prob, languages)
    if options.calibrated and method.needs_calibration(task):
        fitted = replace(fitted, calibration=fit_calibration(task, combined, rows.targets, languages))
        combined = calibrate(task, fitted.calibration, combined, languages)

    if options.calibrated and method.decides_by_majority:
        half = calibrate(task, fitted.calibration, half, each)
    elif options.calibrated:
        # A member that lacks a label must not pull the average for it.
        silent = np.isnan(rows.prob).all(axis=1, keepdims=True)
        half = fitted.combine_calibrated(np.where(silent, np.nan, member_halves), each)
    way = "global" if method.decides_by_majority else None
    return replace(fitted, thresholds=options.fit_thresholds(combined, rows, half, way))


def join_subtasks(by_subtask: dict[Task, FittedEnsemble]) -> FittedEnsemble:
    """One ensemble that treats each subtask as that subtask's own does."""
    first = next(iter(by_subtask.values()))
    joined = FittedEnsemble(first.task, {}, {}, {}, first.member_calibration)
    for subtask, own in by_subtask.items():
        joined.methods[subtask.name] = own.methods[subtask.name]
        joined.weights[subtask.name] = own.weights[subtask.name]
        joined.fits.update(own.fits)
        joined.calibration.update({label: fit for label, fit in own.calibration.items() if label in subtask.labels})
        joined.thresholds.update({label: fit for label, fit in own.thresholds.items() if label in subtask.labels})
    return joined
