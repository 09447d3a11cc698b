"""A member of an ensemble: its probabilities, and the pin by which prediction finds the same model again."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.data.posts import language_rows
from polarkit.data.probabilities import Probabilities, in_label_order, read_probabilities
from polarkit.errors import UserError
from polarkit.registry import MODEL_KINDS
from polarkit.settings.config import AUTO
from polarkit.storage import hub
from polarkit.storage.files import content_hash
from polarkit.storage.records import RUN_RECORD, Terms, check_weights, listed_files, read_record, record_path, terms_of
from polarkit.tasks import TASKS, Task, custom_task

# These can be edited, or given test labels, without changing what a member predicts or what was fitted on it.
UNPINNED = {"README.md", "report.html", "metrics.json", "probabilities/test.parquet"}
# Where an ensemble from --model auto holds its members, so that they move and are pushed with it.
MEMBERS_FOLDER = "members"
# A kind that was not pretrained knows only what its training rows taught it.
ROWS_FOR_HALF_A_SAY = 150


@dataclass(frozen=True)
class Member:
    """A run, an ensemble or a bare probability dataset, as far as fitting needs it."""

    name: str
    # A bare probability dataset has neither a task nor a model.
    task: Task | None
    splits: dict[str, Probabilities]
    source: hub.Source | None
    # What the user called it, and where its parquet files are.
    ref: str
    folder: Path
    terms: Terms
    # Splits whose `prob` averages to the labels' rates, such as its calibrated ones. `splits` holds raw scores.
    rates: dict[str, Probabilities] = field(default_factory=dict)
    # Its say in an adaptive vote before any row is looked at, up to 1.
    prior: float = 1.0
    # Whether it learnt from train and validation alike.
    is_cross_validated: bool = False

    @property
    def labels(self) -> tuple[str, ...]:
        return next(iter(self.splits.values())).labels

    def place(self, split: str, row: int) -> str:
        return f"{self.ref}, {split}.parquet, row {row + 1} (id {self.splits[split].ids[row]!r})"


def load_member(ref: str) -> Member:
    source, folder = hub.probabilities_source(ref)
    task, terms, prior, pooled = None, Terms(None), 1.0, False
    if source and (file := record_path(source.folder)):
        record = read_record(file)
        check_weights(file, record)
        task, terms = Task.from_json(record["task_definition"]), terms_of(record)
        pooled = bool(record.get("data", {}).get("cross_validated")) or record["flags"].get("model") == AUTO
        if file.name == RUN_RECORD and not MODEL_KINDS[record["kind"]].is_pretrained:
            rows = record["data"].get("rows", {}).get("train") or ROWS_FOR_HALF_A_SAY
            prior = rows / (rows + ROWS_FOR_HALF_A_SAY)
    name = ref
    if Path(ref).exists():
        path = Path(os.path.abspath(ref))
        name = path.parent.name if path.name == "probabilities" else path.name
    # An ensemble calibrates its members itself, on all their rows at once, or averages their scores as they are.
    stored = read_probabilities(folder)
    splits = {split: rows.uncalibrated() for split, rows in stored.items()}
    calibrated = {split: rows for split, rows in stored.items() if rows.score is not None}
    return Member(name, task, splits, source, ref, folder, terms, calibrated, prior, pooled)


def load_members(refs: Sequence[str]) -> list[Member]:
    """Checked members with distinct names."""
    members: dict[str, Member] = {}
    for number, ref in enumerate(refs, 1):
        member = load_member(ref)
        _refuse_holes(member)
        for other in members.values():
            if other.folder.resolve() == member.folder.resolve():
                raise UserError(
                    f"{other.ref} and {ref} are the same member. Name it once; --weights gives it more say."
                )
        name = f"{member.name} (member {number})" if member.name in members else member.name
        members[name] = replace(member, name=name)
    return list(members.values())


def _refuse_holes(member: Member) -> None:
    """A member may say nothing about a label in a whole language. Any other missing probability is a fault."""
    cells = []
    has_prob: dict[str, np.ndarray] = {}
    for name, split in member.splits.items():
        silent = np.isnan(in_label_order(split.prob, split.labels, member.labels))
        for lang, rows in language_rows(split.langs).items():
            has_prob[lang] = has_prob.get(lang, False) | ~silent[rows].all(axis=0)
            cells.append((name, lang, rows, silent[rows]))
    for name, lang, rows, silent in cells:
        if len(holes := np.argwhere(silent & has_prob[lang])):
            row, column = holes[0]
            raise UserError(
                f"{member.place(name, rows[row])}: prob_{member.labels[column]} is null or NaN, which is not a "
                f"probability. That is allowed only in all rows of a language ({lang!r}). Make this member again."
            )


def pin(member: Member, ensemble_folder: Path) -> dict[str, Any]:
    """A Hub model by its commit; anything else by where it is and a hash of what it holds."""
    source = member.source
    if source and source.repo_id:
        return {"repo_id": source.repo_id, "revision": source.revision}
    if Path(member.ref).exists():
        place = {"path": Path(os.path.relpath(Path(member.ref).resolve(), ensemble_folder.resolve())).as_posix()}
    else:
        place = {"repo_id": hub.split_revision(member.ref)[0], "revision": member.folder.name}
    if source:
        return {**place, "hash": _model_hash(source.folder)}
    return {**place, "hash": hub.probabilities_hash(member.folder), "probabilities_only": True}


def find_pinned(pinned: dict[str, Any], ensemble: hub.Source) -> hub.Source:
    """The model that an ensemble was fitted on, with its weights."""
    name, owner = pinned["name"], ensemble.repo_id or ensemble.folder
    if pinned.get("probabilities_only"):
        raise UserError(
            f"{owner} can't score new text: its member {name} is a probability dataset without a model. "
            "Run ensemble.py again on runs or ensembles only."
        )
    if "repo_id" in pinned:
        return hub.model_source(f"{pinned['repo_id']}@{pinned['revision']}")
    folder = (ensemble.folder.resolve() / pinned["path"]).resolve()
    if ensemble.repo_id and not folder.is_relative_to(ensemble.folder.resolve() / MEMBERS_FOLDER):
        raise UserError(
            f"{owner} has a member, {name}, that is a folder on its author's machine. "
            "The author must push the members, and fit the ensemble on their Hub ids."
        )
    if record_path(folder) is None:
        raise UserError(
            f"{owner} needs its member {name} at {folder}, and it is not there. "
            "Move an ensemble and its members together, or run ensemble.py again."
        )
    if _model_hash(folder) != pinned["hash"]:
        raise UserError(
            f"The member {name} ({folder}) has changed since {owner} was fitted. "
            "Restore it, or run ensemble.py again with --overwrite_output_dir."
        )
    return hub.Source(folder)


def _model_hash(folder: Path) -> str:
    record = record_path(folder)
    assert record is not None
    names = {record.name, *listed_files(record)} - UNPINNED
    return content_hash(folder, [folder / name for name in names if (folder / name).is_file()])


def common_task(members: Sequence[Member]) -> Task:
    """The task that the members' labels add up to, such as `polar` for one run a subtask."""
    labels = tuple(dict.fromkeys(label for member in members for label in member.labels))
    declared = [member.task for member in members if member.task]
    for task in [*declared, *TASKS.values()]:
        if set(task.labels) == set(labels):
            # A run that trusted all labels does not make that choice for the ensemble.
            return TASKS.get(task.name, task)
    if any(task.shared_task or task.label_type == "exclusive" for task in declared):
        covered = "; ".join(f"{member.ref}: {', '.join(member.labels)}" for member in members)
        raise UserError(f"The members' labels make up no one task ({covered}). Pass --task, or change the members.")
    splits = [split for member in members for split in member.splits.values()]
    sum_to_one = all(np.allclose(split.prob.sum(axis=1), 1, atol=0.01) for split in splits)
    return custom_task(labels, exclusive=len(labels) > 1 and sum_to_one and not declared)
