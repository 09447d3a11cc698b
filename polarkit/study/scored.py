"""A prediction table, read once: its numbers in memory, and its ids and texts in a temporary file."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from polarkit.data.grouping import Grouping, Groups
from polarkit.data.headers import find_roles
from polarkit.data.ids import Occurrences, hash_ids
from polarkit.data.labels import ROUNDING
from polarkit.data.numbers import numbers_in
from polarkit.data.plain_csv import is_plain_csv, plain_csv_tables
from polarkit.data.sources import Reader, no_rows, read_tables
from polarkit.data.tables import FORMULA_START, Table, canonical, listing
from polarkit.errors import UserError
from polarkit.settings.config import ReadOptions
from polarkit.settings.values import Source

POST_COLUMNS = pa.schema([(name, pa.string()) for name in ("id", "text", "lang")])


@dataclass(frozen=True)
class ScoredTable:
    """Every post of a study, with what the model said about it."""

    name: str
    labels: tuple[str, ...]
    # Shaped (posts, labels).
    prob: np.ndarray
    flagged: np.ndarray
    grouping: Grouping
    groups: Groups
    # Those of `POST_COLUMNS` that the table has. Ids are made from the texts where it has only those.
    has: frozenset[str]
    # Ids that came as integers are given back so.
    id_type: pa.DataType
    spool: IO[bytes]

    def __len__(self) -> int:
        return len(self.prob)

    @cached_property
    def is_exclusive(self) -> bool:
        """Whether the labels are classes, of which each post has one."""
        return len(self.labels) > 1 and bool((np.abs(self.prob.sum(axis=1) - 1) < ROUNDING).all())

    def batches(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """The posts' `POST_COLUMNS` in pieces, each with the number of its first row."""
        self.spool.seek(0)
        start = 0
        for batch in pa.ipc.open_stream(self.spool):
            yield start, batch
            start += len(batch)

    def posts(self, rows: np.ndarray) -> pa.Table:
        ordered = np.sort(rows)
        pieces = []
        for start, batch in self.batches():
            first, last = np.searchsorted(ordered, [start, start + len(batch)])
            pieces.append(batch.take(ordered[first:last] - start))
        return pa.Table.from_batches(pieces).take(np.searchsorted(ordered, rows))


@contextlib.contextmanager
def open_scored(
    source: Source, labels: Sequence[str] | None, by: Sequence[str], options: ReadOptions
) -> Iterator[ScoredTable]:
    """Without `labels`, all those that have a column of probabilities are read."""
    reader, scored = Reader(None, options), None
    # A million long texts would not fit in a laptop's memory, and reading the table twice would double the time.
    with tempfile.TemporaryFile() as spool:
        if is_plain_csv(source, options):
            # Arrow is three times as fast. Whatever it trips on, the usual reader can read or explain.
            with contextlib.suppress(pa.ArrowException, UnicodeError, UserError):
                scored = _gather(str(source), plain_csv_tables(str(source)), labels, by, reader, spool)
        if scored is None:
            tables = read_tables(source, options, others=Grouping.parse(by).names)
            scored = _gather(str(source), tables, labels, by, reader, spool)
        yield scored


def _gather(
    name: str, tables: Iterator[Table], asked: Sequence[str] | None, by: Sequence[str], reader: Reader, spool: IO[bytes]
) -> ScoredTable:
    if (first := next(tables, None)) is None:
        raise no_rows(name, ReadOptions())
    labels, grouping, seen = _labels_of(first, asked), Grouping.parse(by), Occurrences()
    prob, flagged, has, id_types = [], [], set(POST_COLUMNS.names), set()
    spool.seek(0)
    with pa.ipc.new_stream(pa.PythonFile(spool, "w"), POST_COLUMNS) as writer:
        for table in chain([first], tables):
            roles = find_roles(table, reader.options, labels, False, reader.say)
            if roles.text and canonical(roles.text) in map(canonical, grouping.names):
                raise UserError(f"--by {roles.text}: that column holds the posts themselves. Name another.")
            prob.append(np.stack([_probabilities(table, label) for label in labels], axis=1))
            flagged.append(np.stack([_flags(table, *own) for own in zip(labels, prob[-1].T, strict=True)], axis=1))
            grouping.add(table)

            columns = {"id": roles.id, "text": roles.text, "lang": roles.language}
            posts = {role: plain_strings(table, column) for role, column in columns.items()}
            posts["id"] = pc.utf8_trim_whitespace(posts["id"])
            if roles.text and not roles.id:
                posts["id"] = pa.array(hash_ids(posts["text"].to_pylist(), seen), pa.string())
            writer.write_batch(pa.record_batch(posts, POST_COLUMNS))
            has &= {role for role, column in columns.items() if column}
            id_types.add(table.array(roles.id).type if roles.id else pa.string())
    id_type = id_types.pop() if len(id_types) == 1 and pa.types.is_integer(*id_types) else pa.string()
    numbers = np.concatenate(prob), np.concatenate(flagged)
    return ScoredTable(name, tuple(labels), *numbers, grouping, grouping.finish(), frozenset(has), id_type, spool)


def plain_strings(table: Table, column: str | None) -> pa.Array:
    """Without the apostrophe that a table's writer puts before what a spreadsheet would run."""
    if column is None:
        return pa.repeat("", len(table))
    cells = table.array(column)
    if pa.types.is_floating(cells.type):
        cells = pa.array(table.cells(column), pa.string())
    cells = cells.cast(pa.string()).fill_null("")
    if pc.any(pc.starts_with(cells, "'")).as_py():
        return pc.replace_substring_regex(cells, rf"^'(\s*{FORMULA_START}|[\t\r])", r"\1")
    return cells


def _labels_of(table: Table, asked: Sequence[str] | None) -> list[str]:
    found = [name[len("prob_") :] for name in table.header if name.lower().startswith("prob_")]
    if not found:
        raise UserError(
            f"{table.file} has no column such as prob_toxic. Its columns are: {listing(table.header)}. "
            "Give a table that predict.py wrote."
        )
    spelling = {canonical(label): label for label in found}
    if unknown := [label for label in asked or () if canonical(label) not in spelling]:
        raise UserError(f"{table.file} has no column prob_{unknown[0]}. Its labels are: {listing(found)}.")
    return [spelling[canonical(label)] for label in asked] if asked else found


def _probabilities(table: Table, label: str) -> np.ndarray:
    column = table.require(f"prob_{label}", "All the files of a scored table need the same labels.")
    prob = numbers_in(table, column)
    if wrong := np.flatnonzero(~((prob >= 0) & (prob <= 1))).tolist():
        cell = table.cells(column)[wrong[0]]
        raise UserError(
            f"{table.place(wrong[0], column)}: {cell[:40]!r} is not a probability from 0 to 1. "
            "Score the posts again, or leave this label out of --labels."
        )
    return prob.astype(np.float32)


def _flags(table: Table, label: str, prob: np.ndarray) -> np.ndarray:
    column = table.find(f"pred_{label}") or table.find(label)
    return numbers_in(table, column) == 1 if column else prob >= 0.5
