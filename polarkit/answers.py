"""Predictions as they are handed in: a submission, zipped or not, or a prediction table."""

import json
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from polarkit.data.flags import Columns
from polarkit.data.formats import format_of, read_file
from polarkit.data.headers import expected_names
from polarkit.data.ids import given_ids
from polarkit.data.labels import read_columns, read_named, refuse
from polarkit.data.languages import POLAR_LANGUAGES
from polarkit.data.layouts import name_stem
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.data.tables import Table, listing
from polarkit.errors import UserError
from polarkit.metrics import class_shares
from polarkit.submissions import official_classes
from polarkit.tasks import Task

MAX_UNZIPPED_BYTES = 2**31
_OFFICIAL_FILE = re.compile(r"(^|/)pred_[^/]+\.csv$|_t\d_(hard|soft)[^/]*\.json$")
_PART_NUMBER = re.compile(r"(?:subtask_?|_t)(\d)(?=[/_.])")


@dataclass(frozen=True)
class Answers:
    """One part's values in some rows of a file. NaN marks a blank cell or an absent column."""

    table: Table
    ids: list[str]
    # Hard: 0/1 for each label. Soft: a share for each of the part's classes.
    values: np.ndarray
    soft: bool = False


def answer_tables(path: Path, columns: Columns) -> list[tuple[str, Table]]:
    """The tables of a file, zip or folder, each with its file's name inside that."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give --pred a submission's zip or folder, or a prediction table.")
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [("", table) for table in _tables(path, str(path), columns)]
    with tempfile.TemporaryDirectory() as scratch:
        files = [(name, file) for name, file in _files(path, Path(scratch)) if format_of(file) not in (None, "text")]
        # Beside official files, any other is a note or a score.
        files = [(name, file) for name, file in files if _OFFICIAL_FILE.search(name)] or files
        if not files:
            raise UserError(f"{path} holds no predictions, such as subtask_1/pred_eng.csv or Team_t1_hard_run1.json.")
        return [(name, table) for name, file in files for table in _tables(file, f"{path}/{name}", columns)]


def _files(path: Path, scratch: Path) -> Iterator[tuple[str, Path]]:
    if not path.is_dir():
        yield from _unzipped(path, scratch)
        return
    for file in sorted(path.rglob("*")):
        name = file.relative_to(path).as_posix()
        if file.is_file() and _visible(name):
            if file.suffix.lower() == ".zip":
                yield from ((f"{name}/{inner}", copy) for inner, copy in _unzipped(file, scratch))
            else:
                yield name, file


def _visible(name: str) -> bool:
    return not any(piece.startswith((".", "__MACOSX")) for piece in Path(name).parts)


def _unzipped(path: Path, scratch: Path) -> list[tuple[str, Path]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir() and _visible(member.filename)]
            if sum(member.file_size for member in members) > MAX_UNZIPPED_BYTES:
                raise UserError(f"{path} unzips to over {MAX_UNZIPPED_BYTES:,} bytes. Unzip it, and give the folder.")
            # A folder for each member, because a zip can hold two files of one name.
            return [(m.filename, Path(archive.extract(m, tempfile.mkdtemp(dir=scratch)))) for m in members]
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(f"{path} cannot be unzipped ({error}). Write it again, with no password.") from None


def _tables(file: Path, shown: str, columns: Columns) -> list[Table]:
    """Messages say `shown`, since a file from a zip has a temporary path."""
    try:
        tables = list(read_file(file, Columns(encoding=columns.encoding), expected_names(columns, ())))
    except UserError as error:
        raise UserError(str(error).replace(str(file), shown)) from None
    official = file.name.startswith("pred_") and name_stem(file) in POLAR_LANGUAGES
    language = name_stem(file) if official else UNKNOWN_LANGUAGE
    return [replace(table, file=shown, language=language) for table in tables]


def tables_of(part: Task, tables: Sequence[tuple[str, Table]]) -> list[Table]:
    """Without the files whose names give them to another subtask."""
    return [table for name, table in tables if _PART_NUMBER.findall(name)[-1:] in ([], [str(part.number)])]


def in_organisers_form(part: Task, table: Table) -> bool:
    return part.campaign == "detests" and table.find("value") is not None


def read_answers(part: Task, table: Table, columns: Columns) -> list[Answers]:
    """A table's hard answers, its soft ones, both or neither. Only DETESTS-Dis has soft ones."""
    id_column = table.find("id") or table.require(columns.id_column or "id", "Predictions are joined to gold by id.")
    ids = given_ids(table, id_column)
    if in_organisers_form(part, table):
        return [Answers(table, ids, *_organisers_values(part, table))]
    has_soft_track = part.campaign == "detests"
    decided = _values(part, table, "pred_", hard=True)
    if decided is None:
        decided = _values(part, table, "", hard=not has_soft_track)
    if decided is None and part.column and (column := table.find(part.column)):
        decided = read_named(table, column, part, refuse)
    prob = _values(part, table, "prob_", hard=False) if has_soft_track or decided is None else None
    if decided is not None and ((decided > 0) & (decided < 1)).any():
        decided, prob = None, decided
    if prob is not None and not has_soft_track:
        # As in a run's probability dataset, and so in its metrics.json.
        decided, prob = np.where(np.isnan(prob), np.nan, part.decide(prob)), None
    answers = [] if prob is None else [Answers(table, ids, class_shares(part, prob), soft=True)]
    if decided is not None:
        if part.kind == "exclusive" and len(faults := np.flatnonzero(np.abs(decided.sum(axis=1) - 1) > 0)):
            raise UserError(f"{table.place(faults[0])}: put a 1 in exactly one of {listing(part.labels)}.")
        answers.append(Answers(table, ids, decided))
    return answers


def _values(part: Task, table: Table, prefix: str, hard: bool) -> np.ndarray | None:
    names = [prefix + label for label in part.labels]
    found = [column for name in names if (column := table.find(name))]
    if not found:
        return None
    # The reader would take annotators' votes, which --keep_columns may have carried along, for the values.
    alone = replace(table, header=found, values=[table.values[table.header.index(column)] for column in found])
    whole, shares = read_columns(alone, names, refuse, hard)
    return whole if shares is None else shares


def _organisers_values(part: Task, table: Table) -> tuple[np.ndarray, bool]:
    classes = official_classes(part)
    column = table.require("value", "")
    cells = table.cells(column)
    soft = cells[0].startswith("{")
    rows = []
    for row, cell in enumerate(cells):
        shares = _shares(cell, classes) if soft else [cell == name for name in classes] if cell in classes else None
        if shares is None:
            form = "a number from 0 to 1 for each of" if soft else "one of"
            raise UserError(
                f"{table.place(row, column)}: {cell[:80]!r} is not a {'soft' if soft else 'hard'} value of "
                f"{part.name}. Check --task, or write {form} {listing(classes)}."
            )
        rows.append(shares)
    values = np.array(rows, np.float64)
    return values if soft else values[:, -len(part.labels) :], soft


def _shares(cell: str, classes: Sequence[str]) -> list[float] | None:
    try:
        given = json.loads(cell)
        shares = [given[name] for name in classes]
        # 1 - s - i can come out a rounding error below 0, which the official scorer takes.
        return shares if len(given) == len(classes) and all(-1e-6 <= share <= 1 + 1e-6 for share in shares) else None
    except (ValueError, KeyError, TypeError):
        return None
