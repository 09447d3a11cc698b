"""A saved ensemble: ensemble.json, and applying it to new rows with numpy alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from polarkit import hub
from polarkit.combining.members import find_pinned
from polarkit.combining.rows import Languages
from polarkit.combining.rules import Rule
from polarkit.data.languages import respelled
from polarkit.models.trees import Forest
from polarkit.probabilities import in_label_order
from polarkit.records import ENSEMBLE_RECORD, damaged, read_record, weights_hash
from polarkit.tasks import Task


@dataclass(frozen=True)
class Ensemble:
    """A fitted rule, and the members that it combines."""

    rule: Rule
    # For each member: its "name", the "labels" that are taken from it, and its pin.
    members: list[dict[str, Any]]

    @property
    def task(self) -> Task:
        return self.rule.task

    @property
    def needed(self) -> list[int]:
        """The members that have a say. Where one member won every subtask, the others are never loaded."""
        return np.flatnonzero(np.any(list(self.rule.weights.values()), axis=0)).tolist()

    def member_folders(self, source: hub.Source) -> list[hub.Source]:
        """The needed members, each checked to be the one that was fitted."""
        return [find_pinned(self.members[number], source) for number in self.needed]

    def combine(self, members: Sequence[tuple[Sequence[str], np.ndarray]], langs: np.ndarray) -> np.ndarray:
        """From the labels and probabilities of each of `member_folders`, in its order."""
        prob = np.full((len(self.members), len(langs), len(self.task.labels)), np.nan, dtype=np.float32)
        for number, (labels, own) in zip(self.needed, members, strict=True):
            taken = tuple(self.members[number]["labels"])
            prob[number][:, self.task.columns(taken)] = in_label_order(own, labels, taken)
        return self.rule.combine(prob, Languages.of(langs))

    def decide(self, prob: np.ndarray, langs: np.ndarray) -> np.ndarray:
        """Ungated decisions."""
        return self.rule.decide(prob, Languages.of(langs))

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the forests, if there are any, and return the record, which holds everything else."""
        rule, methods = self.rule, set(self.rule.methods.values())
        for name, forest in rule.forests.items():
            save_file(forest.arrays(), _forest_file(folder, name))
        return {
            "format_version": 2 if any("given_parent" in stacker for stacker in rule.stackers.values()) else 1,
            "task": self.task.name,
            "labels": list(self.task.labels),
            "task_definition": self.task.to_json(),
            "members": self.members,
            "method": methods.pop() if len(methods) == 1 else "mixed",
            "methods": rule.methods,
            "weights": rule.weights,
            "calibration": {"members": rule.member_calibration, "result": rule.calibration},
            "thresholds": rule.thresholds,
            "member_thresholds": rule.member_thresholds,
            "stackers": rule.stackers,
            "forests": list(rule.forests),
            "weights_hash": weights_hash(folder),
        }

    @classmethod
    def read(cls, folder: Path) -> "Ensemble":
        record = _with_current_languages(read_record(folder / ENSEMBLE_RECORD))
        try:
            forests = {name: Forest.from_arrays(load_file(_forest_file(folder, name))) for name in record["forests"]}
        except (KeyError, FileNotFoundError, SafetensorError) as error:
            raise damaged(folder / ENSEMBLE_RECORD, repr(error)) from None
        rule = Rule(
            Task.from_json(record["task_definition"]),
            member_calibration=record["calibration"]["members"],
            calibration=record["calibration"]["result"],
            forests=forests,
            **{name: record[name] for name in ("methods", "weights", "member_thresholds", "stackers", "thresholds")},
        )
        return cls(rule, record["members"])


def _with_current_languages(record: dict[str, Any]) -> dict[str, Any]:
    calibration = record["calibration"]
    by_label = [record["thresholds"], record["stackers"], calibration["result"]]
    for fits in (*by_label, *calibration["members"], *record["member_thresholds"]):
        for fit in fits.values():
            if "by_language" in fit:
                fit["by_language"] = respelled(fit["by_language"])
    return record


def _forest_file(folder: Path, part_name: str) -> Path:
    return folder / f"forest-{part_name}.safetensors"
