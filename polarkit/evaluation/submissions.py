"""Submissions: a zip for each subtask. Each shared task says which files go into it."""

import contextlib
import re
import zipfile
from pathlib import Path

from polarkit.data.probabilities import Probabilities
from polarkit.errors import UserError
from polarkit.storage.files import atomic_file
from polarkit.tasks import Task

# What may become part of a file's name inside a zip.
PLAIN_NAME = re.compile(r"\w[\w .-]*")


def check_submission(output: Path, task: Task, *, soft: bool = False, team: str = "polarkit") -> None:
    """Refuse what can be refused before any text is scored."""
    if not task.rules.has_submissions:
        raise UserError("Only the shared tasks have a submission format. Leave out --submission to write a table.")
    if soft and not task.rules.has_soft_track:
        raise UserError(
            f"{task.rules.title} takes only 0/1 labels. Leave out --soft, or --submission for a table of probabilities."
        )
    if not PLAIN_NAME.fullmatch(team):
        raise UserError(f"--team {team!r} goes into a file name. Use letters, digits, spaces, '.', '-' and '_'.")
    if output.suffix.lower() not in ("", ".zip") and not output.is_dir():
        raise UserError(f"A submission is a zip, so --output {output} must end in .zip or name a folder.")


def zip_path(output: Path, task: Task, subtask: Task, stem: str | None = None) -> Path:
    """Where a subtask's zip goes: `output` itself, beside it where the task is joint, or inside a folder."""
    if output.suffix.lower() != ".zip":
        return output / f"{stem or task.rules.subtask_name(subtask)}.zip"
    return output.with_stem(f"{output.stem}_{task.rules.subtask_name(subtask)}") if task.is_joint else output


def write_submission(
    output: Path, task: Task, split: Probabilities, *, soft: bool = False, team: str = "polarkit"
) -> list[Path]:
    """Write the official zip of each subtask, with ungated decisions. No zip appears unless all could be written."""
    check_submission(output, task, soft=soft, team=team)
    zips = {}
    for subtask in task.subtasks:
        if files := task.rules.submission_files(subtask, split.of_labels(subtask.labels), team, soft):
            zips[zip_path(output, task, subtask, task.rules.submission_name(subtask, team, soft))] = files
    if not zips or not len(split):
        raise UserError(f"The input has no rows in a language of {task.name}, so there is nothing to submit.")
    with contextlib.ExitStack() as drafts:
        for path, files in zips.items():
            with zipfile.ZipFile(drafts.enter_context(atomic_file(path)), "w", zipfile.ZIP_DEFLATED) as archive:
                for name, content in files.items():
                    archive.writestr(name, content)
    return list(zips)
