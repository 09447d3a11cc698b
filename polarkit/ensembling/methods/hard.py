"""Hard voting."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import numpy as np

from polarkit.ensembling.fit_data import FitData, Languages
from polarkit.ensembling.method import EnsembleMethod, FitOptions, Weights, average, with_current_languages
from polarkit.ensembling.multilevel import logit, sigmoid
from polarkit.ensembling.thresholds import OperatingPoint, Thresholds, decide, threshold_matrix
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.storage import records
from polarkit.tasks import Task

# By member, then by label.
MemberThresholds = list[dict[str, Thresholds]]


@ENSEMBLE_METHODS.register
class HardVote(EnsembleMethod):
    """Each member decides by its own thresholds, and the majority wins."""

    name = "hard"
    complexity = 2
    decides_by_majority = True
    blank_record = MappingProxyType({"member_thresholds": []})

    def fit(self, options: FitOptions, rows: FitData, halves: np.ndarray) -> MemberThresholds:
        # A minimum precision or recall is asked of the result, not of each member.
        options = replace(options, operating_point=OperatingPoint())
        return [options.fit_thresholds(prob, rows, half) for prob, half in zip(rows.prob, halves, strict=True)]

    def apply(
        self, fit: MemberThresholds, task: Task, prob: np.ndarray, weights: Weights, languages: Languages
    ) -> np.ndarray:
        thresholds = np.stack([threshold_matrix(task, own, languages) for own in fit])
        decisions = np.stack([decide(task, own, member, languages) for own, member in zip(fit, prob, strict=True)])
        return vote(prob, thresholds, decisions)

    def to_json(self, fit: MemberThresholds, subtasks: Sequence[Task], folder: Path) -> dict[str, Any]:
        return {"member_thresholds": fit}

    def from_json(self, record: dict[str, Any], folder: Path) -> MemberThresholds:
        return [with_current_languages(own) for own in record["member_thresholds"]]

    def check_record(self, record: dict[str, Any], task: Task) -> None:
        by_member = msgspec.convert(record["member_thresholds"], list[dict[str, records.Thresholds]])
        records.require(len(by_member) == len(record["members"]), "its fitted values are not one for each member")
        records.require(set().union(*by_member) <= set(task.labels), "its fitted values have other labels")


def vote(prob: np.ndarray, thresholds: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """The share of votes, with one more, fractional, vote that is too small to overturn a majority and settles ties.

    That vote is the members' mean probability, once each is shifted to put its own threshold at 0.5.
    """
    shifted = sigmoid(logit(prob) - logit(thresholds)) if (thresholds != 0.5).any() else prob
    return (decisions.sum(axis=0) + average(shifted)) / ((~np.isnan(prob)).sum(axis=0) + 1)
