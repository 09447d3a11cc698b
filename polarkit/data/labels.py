"""From label cells to numbers, for a task whose labels are known. `label_formats.py` finds a user's own task."""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polarkit.data.annotators import column_votes
from polarkit.data.label_cells import (
    NO_CLASS,
    Answer,
    CellParser,
    class_name,
    joined_votes,
    joins_digits,
    listed_labels,
    number,
    pieces,
    unknown_flag,
)
from polarkit.data.tables import LabelCell, Table, Votes, canonical, listing
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.tasks import Task

# Shares that were rounded may miss a sum of 1 by this much.
ROUNDING = 0.03
_SHARE = re.compile(r"0\.\d+")
NO_OPTIONS = ReadOptions()
# What to do with a cell that can't be read. If it returns, the cell is unknown.
Complaint = Callable[[str], None]


class Labels(NamedTuple):
    """Shaped (rows, labels), with NaN where unknown."""

    gold: np.ndarray
    # None where there are neither votes nor shares.
    soft: np.ndarray | None = None
    # How many votes each soft label is the mean of, or 0. None where no cell tells.
    voters: np.ndarray | None = None


def refuse(message: str) -> None:
    raise UserError(message)


def positional_labels(column: str, count: int) -> tuple[str, ...]:
    """The labels of a multi-hot list are named by their paths."""
    return tuple(f"{column}.{position}" for position in range(count))


class CellReader:
    """Reads a column's cells as a value for each label. Votes, in whatever form, are read one by one and averaged."""

    unknown: Any = np.nan

    def __init__(self, parser: CellParser) -> None:
        self.parser = parser

    def read(self, cell: LabelCell) -> tuple[Any, float]:
        """The value, and the number of votes behind it, if there are votes."""
        value, votes = self._read(self.parser.parse(cell))
        return self._filled(cell, value), votes

    def _filled(self, cell: LabelCell, value: Any) -> Any:
        """--blank_is_zero leaves unknown what --unknown_values names, and a post on which nobody voted."""
        if not self.parser.options.blank_is_zero or isinstance(cell, Votes):
            return value
        return value if cell.strip() and self.parser.is_unknown(cell.strip()) else np.nan_to_num(value)

    def _read(self, answer: Answer) -> tuple[Any, float]:
        if answer is None:
            return self.unknown, 0
        return self.mean(answer) if isinstance(answer, Votes) else self.value(answer)

    def with_options(self, **changes: Any) -> "CellReader":
        changed = copy.copy(self)
        changed.parser = replace(self.parser, options=replace(self.parser.options, **changes))
        return changed

    def mean(self, votes: Iterable[LabelCell]) -> tuple[Any, float]:
        values = [self._filled(vote, self._read(self.parser.parse_vote(vote))[0]) for vote in votes]
        known = ~np.isnan(np.array([self.unknown, *values]))
        if not known.any():
            return self.unknown, 0
        counts = known.sum(axis=0)
        return np.nansum(values, axis=0) / np.where(counts, counts, np.nan), counts.max()

    def value(self, answer: str | list[str] | dict[str, float]) -> tuple[Any, float]:
        raise NotImplementedError


class BinaryReader(CellReader):
    """A column that is itself one label."""

    def read(self, cell: LabelCell) -> tuple[Any, float]:
        # A column of soft labels has as many distinct cells as rows.
        if isinstance(cell, str) and _SHARE.fullmatch(cell) and not self.parser.options.unknown_values:
            return float(cell), 0
        return super().read(cell)

    def value(self, answer: str | list[str] | dict[str, float]) -> tuple[Any, float]:
        if isinstance(answer, list):
            return self.mean(answer)
        if isinstance(answer, dict):
            return _share_of_ones(answer)
        value = number(answer)
        if value is None and len(votes := joined_votes(answer)) > 1 and None not in map(number, votes):
            return self.mean(votes)
        if value is None or value < 0 or (value > 1 and not self.parser.options.votes_out_of):
            raise ValueError(_not_a_share(answer, value))
        return value, 0


class HardReader(CellReader):
    """A column in which anything but 0 or 1 is a fault."""

    def _read(self, answer: Answer) -> tuple[Any, float]:
        value, _ = BinaryReader(self.parser)._read(answer) if isinstance(answer, Votes | None) else self.value(answer)
        return value, 0

    def value(self, answer: str | list[str] | dict[str, float]) -> tuple[Any, float]:
        value = number(answer) if isinstance(answer, str) else None
        if value is None or not (value in (0, 1) or np.isnan(value)):
            raise ValueError("is not 0 or 1. Correct it, or leave the cell blank if the label is unknown")
        return value, 0


class NamesReader(CellReader):
    """A column whose cells name labels."""

    def __init__(self, parser: CellParser, task: Task) -> None:
        super().__init__(parser)
        self.task = task
        self.index = {canonical(label): position for position, label in enumerate(task.labels)}
        self.unknown = np.full(len(task.labels), np.nan, np.float32)

    def row(self, values: dict[str, float], otherwise: float) -> np.ndarray:
        row = np.full(len(self.index), otherwise, np.float32)
        for name, value in values.items():
            if canonical(name) not in self.index:
                raise ValueError(
                    f"is not among the labels, which are: {listing(self.task.labels)}. Correct it or leave it blank"
                )
            if value < 0:
                raise ValueError("holds a negative number. If that means unknown, name it with --unknown_values")
            row[self.index[canonical(name)]] = value
        return row

    def is_missing(self, name: str) -> bool:
        return self.parser.is_unknown(name) or (name.casefold() in NO_CLASS and canonical(name) not in self.index)


class ClassReader(NamesReader):
    """Exclusive classes. Since one annotator gives one class, a cell with several holds votes."""

    def read(self, cell: LabelCell) -> tuple[Any, float]:
        # A stored run's class may look like a list, as `[deleted]` does.
        if isinstance(cell, str) and not self.parser.class_names and canonical(cell) in self.index:
            return self.value(cell.strip())
        return super().read(cell)

    def value(self, answer: str | list[str] | dict[str, float]) -> tuple[Any, float]:
        if isinstance(answer, list):
            return self.mean(answer)
        if isinstance(answer, dict):
            row = self.row({class_name(name): value for name, value in answer.items()}, 0)
            return (row / total, total if total > 1 + ROUNDING else 0) if (total := row.sum()) else (self.unknown, 0)
        if self.is_missing(answer):
            return self.unknown, 0
        if canonical(class_name(answer)) not in self.index and len(votes := joined_votes(answer)) > 1:
            return self.mean(votes)
        return self.row({class_name(answer): 1}, 0), 0


class ListReader(NamesReader):
    """Independent labels: a list of those that hold, a flag for each by position, or an object of flags."""

    @cached_property
    def _positions(self) -> tuple[str, ...]:
        """The labels in the order of a multi-hot list's flags, or none if they have names of their own."""
        positions = positional_labels(str(self.task.column), len(self.index))
        return positions if set(positions) == set(self.task.labels) else ()

    def value(self, answer: str | list[str] | dict[str, float]) -> tuple[Any, float]:
        if isinstance(answer, dict):
            if max(answer.values()) > 1 and not self.parser.options.votes_out_of:
                raise ValueError("holds a number above 1. If the numbers count votes, pass --votes_out_of")
            return self.row(answer, np.nan), 0
        if positions := self._positions:
            flags = answer if isinstance(answer, list) else joined_votes(answer)
            if len(flags) != len(positions):
                raise ValueError(f"does not have a flag for each of the {len(positions)} labels. Correct it")
            reader = BinaryReader(self.parser)
            return self.row({name: reader.mean([flag])[0] for name, flag in zip(positions, flags, strict=True)}, 0), 0
        names = answer if isinstance(answer, list) else listed_labels(answer, self.index)
        # doccano joins labels with this mark, and a file to predict comes without --label_separator.
        names = [
            own for name in names for own in ([name] if canonical(name) in self.index else pieces(name, "#") or [name])
        ]
        known = [name for name in names if not self.is_missing(name)]
        return (self.row(dict.fromkeys(known, 1), 0) if known or not names else self.unknown), 0


def _share_of_ones(shares: dict[str, float]) -> tuple[float, float]:
    by_side = {number(name): share for name, share in shares.items()}
    if not set(by_side) <= {0, 1} or min(by_side.values()) < 0:
        raise ValueError("is an object of several labels. Give its column alone as --labels, or the path of one label")
    total = sum(by_side.values())
    if len(by_side) == 1 and total <= 1:
        return by_side.get(1, 1 - total), 0
    return by_side.get(1, 0) / total if total else np.nan, total if total > 1 + ROUNDING else 0


def _not_a_share(cell: str, value: float | None) -> str:
    advice = [
        "is not a label. Write 0 or 1, yes or no, true or false, or a share from 0 to 1, and leave unknown cells blank"
    ]
    # A 2 or a 3 is a count or a class. Codes for a missing value are words, -1, or nines.
    if len(cell) <= 40 and "," not in cell and (value is None or re.fullmatch(r"-1|-?9+", class_name(cell))):
        advice.append(f"If it means unknown, pass {unknown_flag(cell)}")
    if value is not None and value > 1 and value.is_integer():
        advice.append("If the cells count votes, give --votes_out_of their total, as a number or a column")
    advice.append("If the column names classes, give it alone as --labels, with --label_format classes")
    return ". ".join(advice)


def _decode(
    table: Table, column: str, cells: Sequence[LabelCell], reader: CellReader, complain: Complaint
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's values and its number of votes. Each distinct cell is read once: label columns have few."""
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    is_binary = isinstance(reader, BinaryReader)
    has_joined_votes = is_binary and table.has_shown("joined votes", column, lambda: joins_digits(codes))
    if reader.parser.options.label_format is None and has_joined_votes:
        reader = reader.with_options(label_format="votes")
    results, faulted = [], False
    for cell in codes:
        try:
            results.append(reader.read(cell))
        except ValueError as fault:
            if not faulted:
                complain(f"{table.place(cells.index(cell), column)}: {shown_cell(cell)} {fault}.")
            results.append((reader.unknown, 0))
            faulted = True
    rows = np.fromiter(map(codes.__getitem__, cells), np.intp, len(cells))
    values, voters = (np.array(own, np.float32)[rows] for own in zip(*results, strict=True))
    return values.reshape(len(rows), -1), voters[:, None]


def shown_cell(cell: LabelCell) -> str:
    return repr(cell[:40]) if isinstance(cell, str) else f"one of the votes {str(list(cell))[:60]}"


def _read_label(table: Table, name: str, reader: CellReader, complain: Complaint) -> tuple[np.ndarray, ...]:
    """What a label's own column states, then the soft label and its votes, which annotators' columns may give."""
    stated = np.full((len(table), np.size(reader.unknown)), np.nan, np.float32)
    voters = np.zeros((len(table), 1), np.float32)
    votes = column_votes(table, name)
    if column := table.find(name):
        # Beside annotators' columns, a blank leaves the gold to them.
        own = reader.with_options(blank_is_zero=False) if votes else reader
        stated, voters = _decode(table, column, table.label_cells(column), own, complain)
        if reader.parser.options.votes_out_of and not isinstance(reader, ClassReader):
            voters = _vote_totals(table, reader.parser.options, complain)
            stated = _as_shares(table, column, stated, voters, complain)
    if votes:
        voted, counts = _decode(
            table, *votes, BinaryReader(reader.parser) if type(reader) is HardReader else reader, complain
        )
        return np.where(np.isnan(stated), voted, stated), np.where(np.isnan(voted), stated, voted), counts
    return stated, stated, voters


def _vote_totals(table: Table, options: ReadOptions, complain: Complaint) -> np.ndarray:
    total = str(options.votes_out_of)
    if total.isdecimal():
        return np.full((len(table), 1), int(total), np.float32)
    column = table.require(total, "Give --votes_out_of a number, or the column that holds each row's number of votes.")
    totals = np.nan_to_num(
        _decode(table, column, table.cells(column), BinaryReader(CellParser(column, options)), complain)[0]
    )
    if len(totals) > 3 and totals[-1] >= totals[:-1].sum() > 0:
        complain(f"{table.place(len(totals) - 1, column)} adds up the rows above it. Delete that row of totals.")
    return totals


def _as_shares(table: Table, column: str, counts: np.ndarray, totals: np.ndarray, complain: Complaint) -> np.ndarray:
    unsound = ((counts > totals) | (counts % 1 > 0)).any(axis=1)
    if unsound.any():
        row = int(unsound.argmax())
        complain(
            f"{table.place(row, column)}: {table.cells(column)[row][:40]!r} is no count of votes out of "
            f"{totals[row, 0]:g}. Check --votes_out_of."
        )
    return counts / np.where(unsound[:, None] | (totals == 0), np.nan, totals)


def _labels(stated: np.ndarray, soft: np.ndarray, voters: np.ndarray, exclusive: bool = False) -> Labels:
    gold = majority(stated) if exclusive else np.floor(stated + 0.5)
    has_votes = bool((voters > 1).any())
    is_soft = has_votes or not np.array_equal(gold, soft, equal_nan=True)
    return Labels(gold, soft if is_soft else None, np.broadcast_to(voters, gold.shape) if has_votes else None)


def majority(shares: np.ndarray) -> np.ndarray:
    """The class with the most votes. A tie has none, and giving it to the first class would bias the scores."""
    leads = shares > shares.max(axis=1, keepdims=True) - np.float32(1e-6)
    return np.where(leads.sum(axis=1, keepdims=True) == 1, leads, np.float32(np.nan))


def read_columns(
    table: Table, labels: Sequence[str], complain: Complaint, options: ReadOptions = NO_OPTIONS, *, hard: bool = False
) -> Labels:
    """A column, or a set of annotators' columns, for each label. An absent column is unknown."""
    reader = HardReader if hard else BinaryReader
    # With several columns, `classes` says that they exclude each other, and nothing about their cells.
    options = options if options.label_format == "votes" else replace(options, label_format=None)
    parts = [_read_label(table, label, reader(CellParser(label, options)), complain) for label in labels]
    stated, soft, voters = (np.hstack(own) for own in zip(*parts, strict=True))
    return _labels(stated, soft, voters)


def read_class_columns(table: Table, task: Task, complain: Complaint, options: ReadOptions) -> Labels:
    """Exclusive classes with a column each: of flags, shares or counts."""
    gold, soft, voters = read_columns(table, task.labels, complain, options)
    shares = gold if soft is None else soft
    unsound = np.abs(shares.sum(axis=1) - 1) > ROUNDING
    if unsound.any():
        complain(
            f"{table.place(int(unsound.argmax()))}: {listing(task.labels)} do not add up to one class or to all the "
            "votes. Correct the row, or pass --label_format lists if these labels are independent."
        )
    shares = np.where(unsound[:, None] | np.isnan(shares).any(axis=1, keepdims=True), np.float32(np.nan), shares)
    return Labels(majority(shares), None if soft is None else shares, voters)


def read_named(table: Table, task: Task, complain: Complaint, options: ReadOptions) -> Labels:
    """The one column, or set of annotators' columns, that names a row's class or lists its labels."""
    name, exclusive = str(task.column), task.label_type == "exclusive"
    options = replace(options, blank_is_zero=False) if exclusive else options
    parser = CellParser(name, options, table.class_names.get(table.find(name) or name, ()))
    reader = (ClassReader if exclusive else ListReader)(parser, task)
    stated, soft, voters = _read_label(table, name, reader, complain)
    return _labels(stated, soft, voters, exclusive)
