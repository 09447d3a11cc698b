"""What a training keeps in its output folder in order to continue: its finished models, and a checkpoint."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import save_file

from polarkit.folders import atomic_file
from polarkit.outputs import OutputFolder
from polarkit.records import RUN_RECORD
from polarkit.runs import fold_folder
from polarkit.training.jobs import Job, Result


class Workspace(OutputFolder):
    """A run's output folder, with a place for each job's checkpoint, model and result."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, RUN_RECORD)

    def checkpoint(self, job: Job) -> Path:
        return self.progress / f"{job.name.replace(' ', '-')}.checkpoint"

    def model_folder(self, job: Job) -> Path | None:
        if job.fold is None:
            return None
        folder = fold_folder(self.draft, job.fold)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def result(self, job: Job) -> Result | None:
        path = self.checkpoint(job).with_suffix(".result")
        if not path.exists():
            return None
        with safe_open(path, "np") as saved:
            prob = {name: saved.get_tensor(name) for name in saved.keys()}  # noqa: SIM118
            return Result(prob, **{name: json.loads(note) for name, note in saved.metadata().items()})

    def finish(self, job: Job, result: Result) -> None:
        notes = {"history": json.dumps(result.history), "shift": json.dumps(result.shift)}
        with atomic_file(self.checkpoint(job).with_suffix(".result")) as draft:
            save_file({name: prob.copy("C") for name, prob in result.prob.items()}, draft, notes)
        self.checkpoint(job).unlink(missing_ok=True)
