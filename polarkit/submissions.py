"""The organisers' submission formats: a zip of CSV files for POLAR, a zip of JSON for DETESTS-Dis."""

import contextlib
import csv
import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np

from polarkit.data.languages import WITHOUT_MANIFESTATIONS
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.errors import UserError
from polarkit.folders import atomic_file
from polarkit.metrics import class_shares, decisions_of, language_rows
from polarkit.probabilities import Probabilities
from polarkit.tasks import Task

TEST_CASE = "DETESTS-Dis"
# What may become part of a file's name inside a zip.
PLAIN_NAME = re.compile(r"\w[\w .-]*")


def official_classes(part: Task) -> tuple[str, ...]:
    """The names that DETESTS-Dis gives to `part.classes`."""
    return ("NoStereotype", "Stereotype") if part.kind == "binary" else part.classes


def official_name(part: Task) -> str:
    return f"subtask_{part.number}" if part.campaign == "polar" else f"t{part.number}"


def check_submission(output: Path, task: Task, *, soft: bool = False, team: str = "polarkit") -> None:
    """Refuse what can be refused before any text is scored."""
    if task.campaign is None:
        raise UserError("Only the shared tasks have a submission format. Leave out --submission to write a table.")
    if soft and task.campaign != "detests":
        raise UserError("POLAR takes only 0/1 labels. Leave out --soft, or --submission for a table of probabilities.")
    if not PLAIN_NAME.fullmatch(team):
        raise UserError(f"--team {team!r} goes into a file name. Use letters, digits, spaces, '.', '-' and '_'.")
    if output.suffix.lower() not in ("", ".zip") and not output.is_dir():
        raise UserError(f"A submission is a zip, so --output {output} must end in .zip or name a folder.")


def zip_path(output: Path, task: Task, part: Task, stem: str | None = None) -> Path:
    """Where a part's zip goes: `output` itself, beside it where the task has several parts, or inside a folder."""
    if output.suffix.lower() != ".zip":
        return output / f"{stem or official_name(part)}.zip"
    return output.with_stem(f"{output.stem}_{official_name(part)}") if task.subtasks else output


def write_submission(
    output: Path, task: Task, split: Probabilities, *, soft: bool = False, team: str = "polarkit"
) -> list[Path]:
    """Write the official zip of each part, with ungated decisions. No zip appears unless all could be written."""
    check_submission(output, task, soft=soft, team=team)
    zips = {}
    for part in task.parts:
        if part.campaign == "detests":
            stem = f"{team}_{official_name(part)}_{'soft' if soft else 'hard'}_run1"
            zips[zip_path(output, task, part, stem)] = {f"{stem}.json": _detests_file(part, split, soft)}
        elif files := _polar_files(task, part, split):
            zips[zip_path(output, task, part)] = files
    if not zips or not len(split):
        raise UserError(f"The input has no rows in a language of {task.name}, so there is nothing to submit.")
    with contextlib.ExitStack() as drafts:
        for path, files in zips.items():
            with zipfile.ZipFile(drafts.enter_context(atomic_file(path)), "w", zipfile.ZIP_DEFLATED) as archive:
                for name, content in files.items():
                    archive.writestr(name, content)
    return list(zips)


def _polar_files(task: Task, part: Task, split: Probabilities) -> dict[str, str]:
    columns = [split.labels.index(label) for label in part.labels]
    decisions = decisions_of(task, split)[:, columns].astype(int)
    files = {}
    for lang, rows in language_rows(split.langs).items():
        if lang == UNKNOWN_LANGUAGE or not PLAIN_NAME.fullmatch(lang):
            raise UserError(
                f"A POLAR submission has a file for each language, and id {split.ids[rows[0]]!r} has none. "
                "Pass --language_column or --language, or give a split's folder of files such as eng.csv."
            )
        if part.number == 3 and lang in WITHOUT_MANIFESTATIONS and np.isnan(split.gold[rows][:, columns]).all():
            continue
        text = io.StringIO()
        cells = zip(split.ids[rows], *decisions[rows].T.tolist(), strict=True)
        csv.writer(text, lineterminator="\n").writerows([("id", *part.labels), *cells])
        files[f"{official_name(part)}/pred_{lang}.csv"] = text.getvalue()
    return files


def _detests_file(part: Task, split: Probabilities, soft: bool) -> str:
    classes = official_classes(part)
    values: list[object]
    if soft:
        values = [dict(zip(classes, row, strict=True)) for row in class_shares(part, split.prob).tolist()]
    else:
        values = [classes[choice] for choice in class_shares(part, decisions_of(part, split)).argmax(axis=1)]
    items = [{"test_case": TEST_CASE, "id": id_, "value": value} for id_, value in zip(split.ids, values, strict=True)]
    return json.dumps(items, indent=1, allow_nan=False) + "\n"
