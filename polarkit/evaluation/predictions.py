"""Predictions as they are handed in: a submission, zipped or not, or a prediction table."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from polarkit.data.archives import is_visible, zip_members
from polarkit.data.formats import format_of, read_file
from polarkit.data.headers import expected_names
from polarkit.data.ids import given_ids
from polarkit.data.labels import read_columns, read_named, refuse
from polarkit.data.layouts import name_stem
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.tables import Table, listing
from polarkit.errors import UserError
from polarkit.evaluation.metrics import class_shares
from polarkit.evaluation.renaming import renamed
from polarkit.evaluation.submissions import zip_path
from polarkit.registry import SHARED_TASKS
from polarkit.settings.config import ReadOptions
from polarkit.tasks import Task, organisers_languages

_SUBTASK_NUMBER = re.compile(r"(?:subtask_?|_t)(\d)(?=[/_.])")


@dataclass(frozen=True)
class Predictions:
    """One subtask's values in some rows of a file. NaN marks a blank cell or an absent column."""

    table: Table
    ids: list[str]
    # Hard: 0/1 for each label. Soft: a share for each of the subtask's classes.
    values: np.ndarray
    soft: bool = False


class PredictionFiles:
    """The files behind --pred, each read once, with their labels under the gold's names."""

    def __init__(self, path: Path, options: ReadOptions, renames: Mapping[str, str]) -> None:
        self.path, self.options, self.renames = path, options, renames
        self.read: dict[Path, list[tuple[str, Table]]] = {}

    def paths(self, task: Task, subtasks: Sequence[Task]) -> dict[Task, Path]:
        """predict.py turns --output x.zip into a zip for each subtask, so --pred x.zip means those."""
        beside = {subtask: zip_path(self.path, task, subtask) for subtask in subtasks}
        is_split = not self.path.exists() and any(map(Path.exists, beside.values()))
        return beside if is_split else dict.fromkeys(subtasks, self.path)

    def tables(self, path: Path) -> list[tuple[str, Table]]:
        if path not in self.read:
            found = prediction_tables(path, self.options)
            tables = renamed([table for _, table in found], self.renames, path)
            self.read[path] = [(name, table) for (name, _), table in zip(found, tables, strict=True)]
        return self.read[path]


def prediction_tables(path: Path, options: ReadOptions) -> list[tuple[str, Table]]:
    """The tables of a file, zip or folder, each with its file's name inside that."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give --pred a submission's zip or folder, or a prediction table.")
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [("", table) for table in _tables(path, str(path), options)]
    with tempfile.TemporaryDirectory() as scratch:
        files = [(name, file) for name, file in _files(path, Path(scratch)) if format_of(file) not in (None, "text")]
        # Beside official files, any other is a note or a score.
        files = [(name, file) for name, file in files if _is_submitted(name)] or files
        if not files:
            raise UserError(f"{path} holds no predictions, such as subtask_1/pred_eng.csv or Team_t1_hard_run1.json.")
        return [(name, table) for name, file in files for table in _tables(file, f"{path}/{name}", options)]


def _files(path: Path, scratch: Path) -> Iterator[tuple[str, Path]]:
    if not path.is_dir():
        yield from _unzipped(path, scratch)
        return
    for file in sorted(path.rglob("*")):
        name = file.relative_to(path).as_posix()
        if file.is_file() and is_visible(name):
            if file.suffix.lower() == ".zip":
                yield from ((f"{name}/{inner}", copy) for inner, copy in _unzipped(file, scratch))
            else:
                yield name, file


def _is_submitted(name: str) -> bool:
    return any(shared.is_submitted_file(name) for shared in SHARED_TASKS.values())


def _unzipped(path: Path, scratch: Path) -> list[tuple[str, Path]]:
    with zip_members(path) as (archive, members):
        # A folder for each member, because a zip can hold two files of one name.
        return [(m.filename, Path(archive.extract(m, tempfile.mkdtemp(dir=scratch)))) for m in members]


def _tables(file: Path, shown: str, options: ReadOptions) -> list[Table]:
    """Messages say `shown`, since a file from a zip has a temporary path."""
    try:
        tables = list(read_file(file, ReadOptions(encoding=options.encoding), expected_names(options, ())))
    except UserError as error:
        raise UserError(str(error).replace(str(file), shown)) from None
    official = file.name.startswith("pred_") and name_stem(file) in organisers_languages()
    language = name_stem(file) if official else UNKNOWN_LANGUAGE
    return [replace(table, file=shown, language=language) for table in tables]


def tables_of(subtask: Task, tables: Sequence[tuple[str, Table]]) -> list[Table]:
    """Without the files whose names give them to another subtask."""
    return [table for name, table in tables if _SUBTASK_NUMBER.findall(name)[-1:] in ([], [str(subtask.number)])]


def read_predictions(subtask: Task, table: Table, options: ReadOptions) -> list[Predictions]:
    """A table's hard answers, its soft ones, both or neither. Soft ones need a task with a soft track.

    Decision columns win over `prob_` ones, since a model's threshold need not be 0.5.
    """
    id_column = table.find("id") or table.require(options.id_column or "id", "Predictions are joined to gold by id.")
    ids = given_ids(table, id_column)
    if subtask.rules.is_in_own_format(table):
        return [Predictions(table, ids, *subtask.rules.read_own_format(subtask, table))]
    has_soft_track = subtask.rules.has_soft_track
    decided = _values(subtask, table, "pred_", hard=True)
    if decided is None:
        decided = _values(subtask, table, "", hard=not has_soft_track)
    if decided is None and subtask.column and table.find(subtask.column):
        decided = read_named(table, subtask, refuse, options).gold
    prob = _values(subtask, table, "prob_", hard=False) if has_soft_track or decided is None else None
    if decided is not None and ((decided > 0) & (decided < 1)).any():
        decided, prob = None, decided
    if prob is not None and not has_soft_track:
        # With no decisions in the table, there is only the plain threshold to go by.
        decided, prob = np.where(np.isnan(prob), np.nan, subtask.decide(prob)), None
    predictions = [] if prob is None else [Predictions(table, ids, class_shares(subtask, prob), soft=True)]
    if decided is not None:
        if subtask.label_type == "exclusive" and len(faults := np.flatnonzero(np.abs(decided.sum(axis=1) - 1) > 0)):
            raise UserError(f"{table.place(int(faults[0]))}: put a 1 in exactly one of {listing(subtask.labels)}.")
        predictions.append(Predictions(table, ids, decided))
    return predictions


def read_prob_columns(subtask: Task, found: Predictions) -> Predictions | None:
    """The probability of each label in the same rows, where their table has any."""
    values = _values(subtask, found.table, "prob_", hard=False)
    return None if values is None else replace(found, values=values)


def _values(subtask: Task, table: Table, prefix: str, hard: bool) -> np.ndarray | None:
    names = [prefix + label for label in subtask.labels]
    found = [column for name in names if (column := table.find(name))]
    if not found:
        return None
    # The reader would take annotators' votes, which --keep_columns may have carried along, for the values.
    alone = replace(table, header=found, values=[table.values[table.header.index(column)] for column in found])
    whole, shares, _ = read_columns(alone, names, refuse, hard=hard)
    return whole if shares is None else shares
