"""The record of a training run: run.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polarkit.errors import UserError
from polarkit.folders import read_record
from polarkit.tasks import Task

RUN_RECORD = "run.json"
# The newest that is read. A record states the oldest format that describes it, so that earlier releases open it too.
FORMAT_VERSION = 2
NOT_THE_MODEL = {"probabilities", "adapter", "metrics.json", "history.json", "report.html", "README.md"}


@dataclass(frozen=True)
class Run:
    # "transformer", "probe", "lstm", "tfidf", "svm" or "forest".
    kind: str
    task: Task
    preparation: str
    # The languages that it trained on.
    languages: list[str]
    # Every flag's resolved value. A local path is reduced to its last name, since the record is shared.
    flags: dict[str, Any]
    # The backbone's Hub id, or None for a local backbone and for other kinds.
    base_model: str | None
    # {"fingerprint": hash of the rows, "rows": {split: count}, "credit": a sentence on source and licence, or None}
    data: dict[str, Any]
    # A hash of the weight files, which ties the probability dataset to them.
    weights_hash: str
    versions: dict[str, str]
    folds: int = 1

    def model_folders(self, folder: Path) -> list[Path]:
        return [fold_folder(folder, fold) for fold in range(self.folds)]

    def to_json(self) -> dict[str, Any]:
        task = {"task": self.task.name, "labels": list(self.task.labels), "task_definition": self.task.to_json()}
        return {"format_version": 2 if self.kind == "probe" else 1, **vars(self), **task}

    @classmethod
    def read(cls, folder: Path) -> "Run":
        record = read_record(folder / RUN_RECORD, FORMAT_VERSION)
        try:
            record["task"] = Task.from_json(record["task_definition"])
            return cls(**{name: record[name] for name in cls.__dataclass_fields__})
        except (KeyError, TypeError) as error:
            raise damaged(folder, f"{RUN_RECORD}: {error!r}") from None


def damaged(folder: Path, reason: str) -> UserError:
    return UserError(f"The run in {folder} is damaged ({reason}). Restore it from a copy, or train it again.")


def check_model_files(folder: Path) -> None:
    """Without one of its files a tokenizer may load all the same, and give other tokens."""
    for name in read_record(folder / RUN_RECORD, FORMAT_VERSION).get("files", ()):
        if NOT_THE_MODEL.isdisjoint(name.split("/")) and not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")


def fold_folder(run_folder: Path, fold: int) -> Path:
    return run_folder / "folds" / str(fold) if fold else run_folder
