"""An unfinished run on disk: its settings, its finished models, and the checkpoint of the one in training."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from polarkit.errors import UserError
from polarkit.folders import OutputFolder, atomic_file, read_json, write_json
from polarkit.processes import is_main, on_main
from polarkit.runs import RUN_RECORD, fold_folder
from polarkit.training.jobs import Job, Result

# A run whose launcher was killed needs a moment to notice, save and leave.
LOCK_SECONDS = 20
ERRORS_PAGE = "errors.html"


def require_same(before: dict[str, Any], now: dict[str, Any], what: str) -> None:
    now = json.loads(json.dumps(now))
    changed = [
        f"--{name} was {before.get(name)} and is now {now[name]}"
        for name in now
        if name != "data" and before.get(name) != now[name]
    ]
    if before["data"] != now["data"]:
        changed.insert(0, "the data has changed")
    if changed:
        raise UserError(
            f"{what}, and since then {'; '.join(changed)}. Undo that, choose another --output_dir, "
            "or pass --overwrite_output_dir to start anew."
        )


class Workspace(OutputFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, RUN_RECORD)
        self.progress = self.work / "progress"
        self.lock = FileLock(self.work / "lock", LOCK_SECONDS)

    @contextlib.contextmanager
    def claimed(self, settings: dict[str, Any], overwrite: bool) -> Iterator[None]:
        """Continue what these settings began, or begin. A failure with nothing to continue leaves nothing behind."""
        try:
            on_main(lambda: self._claim(settings, overwrite))
            yield
        except SafetensorError as error:
            raise UserError(f"Could not save in {self.path}: {error}. Mend that and run the command again.") from None
        finally:
            if is_main() and self.lock.is_locked:
                if not self._has_progress():
                    self.discard()
                self.lock.release()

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
            return Result(prob, json.loads(saved.metadata()["history"]))

    def finish(self, job: Job, result: Result) -> None:
        with atomic_file(self.checkpoint(job).with_suffix(".result")) as draft:
            save_file(
                {name: prob.copy("C") for name, prob in result.prob.items()},
                draft,
                {"history": json.dumps(result.history)},
            )
        self.checkpoint(job).unlink(missing_ok=True)

    def publish(self) -> None:
        # Once the models have left the draft, a result that outlived them would pass for a finished model.
        shutil.rmtree(self.progress, ignore_errors=True)
        (self.path / ERRORS_PAGE).unlink(missing_ok=True)
        super().publish()

    def _claim(self, settings: dict[str, Any], overwrite: bool) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Timeout:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or use another --output_dir."
            ) from None
        # Another process may have finished while this one waited.
        self.check_free(overwrite)
        saved = self.work / "settings.json"
        try:
            if self._has_progress() and saved.exists():
                require_same(read_json(saved), settings, f"{self.path} holds an unfinished run")
                # A kill in mid-write leaves these, and they can be as large as a checkpoint.
                for stray in list(self.work.rglob(".*")):
                    stray.unlink()
                return
        except UserError:
            if not overwrite:
                raise
        for folder in (self.draft, self.progress):
            shutil.rmtree(folder, ignore_errors=True)
        write_json(saved, settings)

    def _has_progress(self) -> bool:
        return self.sealed or any(self.progress.glob("[!.]*"))
