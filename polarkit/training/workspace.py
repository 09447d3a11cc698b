"""What a training keeps in its output folder in order to continue: its finished models, and a checkpoint."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import save_file

from polarkit.models.runs import fold_folder
from polarkit.storage.files import atomic_file
from polarkit.storage.output_folder import OutputFolder
from polarkit.storage.records import RUN_RECORD
from polarkit.training.folds import FoldResult, FoldSpec


class Workspace(OutputFolder):
    """A run's output folder, with a place for each fold's checkpoint, model and result."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, RUN_RECORD)

    def checkpoint(self, fold: FoldSpec) -> Path:
        return self.progress / f"{fold.name.replace(' ', '-')}.checkpoint"

    def model_folder(self, fold: FoldSpec) -> Path | None:
        if fold.number is None:
            return None
        folder = fold_folder(self.draft, fold.number)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def result(self, fold: FoldSpec) -> FoldResult | None:
        path = self.checkpoint(fold).with_suffix(".result")
        if not path.exists():
            return None
        with safe_open(path, "np") as saved:
            prob = {name: saved.get_tensor(name) for name in saved.keys()}  # noqa: SIM118
            return FoldResult(prob, **{name: json.loads(note) for name, note in saved.metadata().items()})

    def finish(self, fold: FoldSpec, result: FoldResult) -> None:
        notes = {name: json.dumps(getattr(result, name)) for name in ("history", "shift", "tilt")}
        with atomic_file(self.checkpoint(fold).with_suffix(".result")) as draft:
            save_file({name: prob.copy("C") for name, prob in result.prob.items()}, draft, notes)
        self.checkpoint(fold).unlink(missing_ok=True)
