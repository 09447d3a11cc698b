"""A rule takes the members' probabilities to decisions: calibrate each, combine, calibrate again, and cut."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from polarkit.combining.calibration import Calibration, calibrate, fit_calibration
from polarkit.combining.logistic import CLIP, Logistic
from polarkit.combining.rows import Languages, Rows
from polarkit.combining.stacking import fit_forest, fit_stackers, stack, stack_forest
from polarkit.combining.thresholds import Cuts, Floors, decide, fit_thresholds, threshold_matrix
from polarkit.combining.voting import average, search_weights, vote
from polarkit.models.trees import Forest
from polarkit.tasks import Task


@dataclass(frozen=True)
class Method:
    # One of --method's choices, or "member" for one member alone.
    name: str
    # Given for "member". For "weighted", None asks for a search.
    weights: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Settings:
    task: Task
    thresholds: str = "calibrated"
    floors: Floors = field(default_factory=Floors)

    @property
    def calibrated(self) -> bool:
        return self.thresholds == "calibrated"


@dataclass(frozen=True)
class Rule:
    task: Task
    # By subtask. A member with weight 0 is not needed for it.
    methods: dict[str, str]
    weights: dict[str, list[float]]
    # By member, then by label.
    member_calibration: list[Calibration]
    member_thresholds: list[dict[str, Cuts]] = field(default_factory=list)
    # By label.
    stackers: dict[str, Logistic] = field(default_factory=dict)
    calibration: Calibration = field(default_factory=dict)
    thresholds: dict[str, Cuts] = field(default_factory=dict)
    # By subtask.
    forests: dict[str, Forest] = field(default_factory=dict)

    def combine(self, prob: np.ndarray, languages: Languages) -> np.ndarray:
        """From raw probabilities shaped (members, rows, labels)."""
        return self.combine_calibrated(
            calibrate_members(self.task, self.member_calibration, prob, languages), languages
        )

    def combine_calibrated(self, prob: np.ndarray, languages: Languages) -> np.ndarray:
        # Decisions are made on the float32 values that are stored, so that anyone can repeat them from the files.
        return calibrate(self.task, self.calibration, self.merge(prob, languages), languages).astype(np.float32)

    def merge(self, prob: np.ndarray, languages: Languages) -> np.ndarray:
        task, methods = self.task, self.methods.values()
        whole = {}
        if "stack" in methods:
            whole["stack"] = stack(task, self.stackers, prob, languages)
        if "hard" in methods:
            cuts = np.stack([threshold_matrix(task, own, languages) for own in self.member_thresholds])
            voters = zip(self.member_thresholds, prob, strict=True)
            whole["hard"] = vote(prob, cuts, np.stack([decide(task, *voter, languages) for voter in voters]))
        merged = np.empty(prob.shape[1:])
        for part in task.parts:
            method, columns = self.methods[part.name], task.columns(part.labels)
            if method in whole:
                merged[:, columns] = whole[method][:, columns]
            elif part.name in self.forests:
                merged[:, columns] = stack_forest(self.forests[part.name], prob[:, :, columns])
            else:
                merged[:, columns] = average(prob[:, :, columns], self.weights[part.name])
        if task.kind == "exclusive":
            # The stackers judge each class against the rest.
            merged = np.maximum(merged, CLIP**2)
            merged /= merged.sum(axis=1, keepdims=True)
        return merged

    def decide(self, prob: np.ndarray, languages: Languages) -> np.ndarray:
        return decide(self.task, self.thresholds, prob, languages)


def calibrate_members(
    task: Task, calibrations: list[Calibration], prob: np.ndarray, languages: Languages
) -> np.ndarray:
    return np.stack([calibrate(task, fit, own, languages) for fit, own in zip(calibrations, prob, strict=True)])


def fit_rules(settings: Settings, methods: Sequence[Method], rows: Rows) -> list[Rule]:
    """One rule for each method. They share the members' calibration."""
    task, languages = settings.task, rows.languages
    calibrations = [
        fit_calibration(task, own, rows.targets, languages) if settings.calibrated else {} for own in rows.prob
    ]
    rows = replace(rows, prob=calibrate_members(task, calibrations, rows.prob, languages))
    return [_fit_rule(settings, method, calibrations, rows) for method in methods]


def _fit_rule(settings: Settings, method: Method, calibrations: list[Calibration], rows: Rows) -> Rule:
    task, languages, members = settings.task, rows.languages, len(rows.prob)
    on_gold = settings.calibrated and rows.soft is None

    each = languages.each()
    half = np.full((len(each.names), len(task.labels)), 0.5)
    halves = calibrate_members(task, calibrations, np.stack([half] * members), each)

    def cut(way: str, prob: np.ndarray, halves: np.ndarray, floors: Floors) -> dict[str, Cuts]:
        return fit_thresholds(task, way, prob, rows, halves, floors, on_gold)

    def weights(part: Task) -> list[float]:
        if method.name == "weighted" and method.weights is None:
            return search_weights(task, part, rows, settings.calibrated)
        return list(method.weights or [1 / members] * members)

    names = {part.name: method.name for part in task.parts}
    rule = Rule(task, names, {part.name: weights(part) for part in task.parts}, calibrations)
    if method.name == "hard":
        cuts = [cut(settings.thresholds, *own, Floors()) for own in zip(rows.prob, halves, strict=True)]
        rule = replace(rule, member_thresholds=cuts)
    if method.name == "stack":
        rule = replace(rule, stackers=fit_stackers(task, rows, settings.calibrated))
    if method.name == "stack-forest":
        for part in task.parts:
            columns = task.columns(part.labels)
            if forest := fit_forest(rows.prob[:, :, columns], rows.gold[:, columns]):
                rule.forests[part.name] = forest
    merged = rule.merge(rows.prob, languages)
    # The logistic stacker is its own calibration.
    if settings.calibrated and (method.name != "stack" or task.kind == "exclusive"):
        rule = replace(rule, calibration=fit_calibration(task, merged, rows.targets, languages))
        merged = calibrate(task, rule.calibration, merged, languages)
    if method.name == "hard":
        # The majority decides, wherever calibration has put it.
        way, half = "global", calibrate(task, rule.calibration, half, each)
    else:
        # A member that lacks a label must not pull the average for it.
        silent = np.isnan(rows.prob).all(axis=1, keepdims=True)
        way, half = settings.thresholds, rule.combine_calibrated(np.where(silent, np.nan, halves), each)
    halves = half if settings.calibrated else np.full(half.shape, 0.5)
    return replace(rule, thresholds=cut(way, merged, halves, settings.floors))


def join_rules(by_part: dict[Task, Rule]) -> Rule:
    """The rule that treats each subtask as its own rule does."""
    first = next(iter(by_part.values()))

    def gather(name: str) -> Any:
        return {
            key: value
            for part, rule in by_part.items()
            for key, value in getattr(rule, name).items()
            if key in ((part.name,) if name in ("methods", "weights", "forests") else part.labels)
        }

    fields = ("methods", "weights", "forests", "calibration", "thresholds")
    voters = max((rule.member_thresholds for rule in by_part.values()), key=len)
    # A label's stacker needs its parent's, even where the parent's own subtask chose another method.
    stackers = max((rule.stackers for rule in by_part.values()), key=len)
    return replace(first, member_thresholds=voters, stackers=stackers, **{name: gather(name) for name in fields})
