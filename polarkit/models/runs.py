"""The record of a training run: run.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from polarkit.data.languages import normalise
from polarkit.storage.records import FORMAT_VERSION, RUN_RECORD, read_record
from polarkit.tasks import Task


@dataclass(frozen=True)
class Run:
    """One trained model, or its folds, apart from the weights."""

    # A name in `MODEL_KINDS`.
    kind: str
    task: Task
    preparation: str
    # The languages that it trained on.
    languages: list[str]
    # Every flag's resolved value. A local path is reduced to its last name, since the record is shared.
    flags: dict[str, Any]
    # The first backbone's Hub id, or None for a local backbone and for other kinds.
    base_model: str | None
    # {"fingerprint": hash of the rows, "rows": {split: count}, "credit": a sentence on the source, or None,
    # "license": the one that the user stated, or None, "cross_validated": whether its one model learnt from train and
    # validation, which were scored in folds, "rates": each label's share of the training rows, from 0.8.0}
    data: dict[str, Any]
    # A hash of the weight files, which ties the probability dataset to them.
    weights_hash: str
    versions: dict[str, str]
    folds: int = 1
    # By label, what turns a score into a probability. Formats 1 and 2 have none, so there the two are the same.
    calibration: dict[str, Any] = field(default_factory=dict)

    def model_folders(self, folder: Path) -> list[Path]:
        return [fold_folder(folder, fold) for fold in range(self.folds)]

    def to_json(self) -> dict[str, Any]:
        task = {"task": self.task.name, "labels": list(self.task.labels), "task_definition": self.task.to_json()}
        return {"format_version": FORMAT_VERSION, **vars(self), **task}

    @classmethod
    def read(cls, folder: Path) -> "Run":
        record = read_record(folder / RUN_RECORD)
        record["task"] = Task.from_json(record["task_definition"])
        record["languages"] = sorted(set(map(normalise, record["languages"])))
        return cls(**{name: record[name] for name in cls.__dataclass_fields__ if name in record})


def fold_folder(run_folder: Path, fold: int) -> Path:
    return run_folder / "folds" / str(fold) if fold else run_folder
