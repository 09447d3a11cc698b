"""A saved ensemble: ensemble.json, and applying it to new rows with numpy alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from polarkit.data.probabilities import in_label_order
from polarkit.ensembling.fit_data import Languages
from polarkit.ensembling.fitted import FittedEnsemble
from polarkit.ensembling.members import find_pinned
from polarkit.ensembling.method import with_current_languages
from polarkit.registry import ENSEMBLE_METHODS
from polarkit.storage import hub
from polarkit.storage.records import ENSEMBLE_RECORD, FORMAT_VERSION, damaged, read_record, weights_hash
from polarkit.tasks import Task


@dataclass(frozen=True)
class Ensemble:
    """What was fitted, and the members that it combines."""

    fitted: FittedEnsemble
    # For each member: its "name", the "labels" that are taken from it, and its pin.
    members: list[dict[str, Any]]

    @property
    def task(self) -> Task:
        return self.fitted.task

    @property
    def needed(self) -> list[int]:
        """The members that have a say. Where one member won every subtask, the others are never loaded."""
        return np.flatnonzero(np.any(list(self.fitted.weights.values()), axis=0)).tolist()

    def member_folders(self, source: hub.Source) -> list[hub.Source]:
        """The needed members, each checked to be the one that was fitted."""
        return [find_pinned(self.members[number], source) for number in self.needed]

    def combine(self, members: Sequence[tuple[Sequence[str], np.ndarray]], langs: np.ndarray) -> np.ndarray:
        """From the labels and probabilities of each of `member_folders`, in its order."""
        prob = np.full((len(self.members), len(langs), len(self.task.labels)), np.nan, dtype=np.float32)
        for number, (labels, own) in zip(self.needed, members, strict=True):
            taken = tuple(self.members[number]["labels"])
            prob[number][:, self.task.columns(taken)] = in_label_order(own, labels, taken)
        return self.fitted.combine(prob, Languages.of(langs))

    def decide(self, prob: np.ndarray, langs: np.ndarray) -> np.ndarray:
        """Ungated decisions."""
        return self.fitted.decide(prob, Languages.of(langs))

    def save(self, folder: Path) -> dict[str, Any]:
        """Write the methods' arrays, if they have any, and return the record, which holds everything else."""
        fitted = self.fitted
        of_methods = {key: value for method in ENSEMBLE_METHODS.values() for key, value in method.blank_record.items()}
        for name, fit in fitted.fits.items():
            of_methods |= ENSEMBLE_METHODS[name].to_json(fit, fitted.subtasks_of(name), folder)
        return {
            "format_version": FORMAT_VERSION,
            "task": self.task.name,
            "labels": list(self.task.labels),
            "task_definition": self.task.to_json(),
            "members": self.members,
            "method": next(iter(fitted.fits)) if len(fitted.fits) == 1 else "mixed",
            "methods": fitted.methods,
            "weights": fitted.weights,
            "calibration": {
                "members": fitted.member_calibration,
                "result": fitted.calibration,
                "reported": fitted.reported,
            },
            "thresholds": fitted.thresholds,
            **of_methods,
            "weights_hash": weights_hash(folder),
        }

    @classmethod
    def read(cls, folder: Path) -> "Ensemble":
        record = read_record(folder / ENSEMBLE_RECORD)
        try:
            used = dict.fromkeys(record["methods"].values())
            fits = {name: ENSEMBLE_METHODS[name].from_json(record, folder) for name in used}
        except (KeyError, FileNotFoundError, SafetensorError) as error:
            raise damaged(folder / ENSEMBLE_RECORD, repr(error)) from None
        fitted = FittedEnsemble(
            Task.from_json(record["task_definition"]),
            record["methods"],
            record["weights"],
            fits,
            member_calibration=[with_current_languages(own) for own in record["calibration"]["members"]],
            calibration=with_current_languages(record["calibration"]["result"]),
            thresholds=with_current_languages(record["thresholds"]),
            reported=record["calibration"].get("reported", {}),
        )
        return cls(fitted, record["members"])
