"""--by: rows in groups, by the values of some columns. A column of dates can be cut into periods."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from polarkit.data.dates import PERIODS, periods_of, without_time
from polarkit.data.tables import ESCAPED, Table, as_text, canonical, listing
from polarkit.errors import UserError

# An empty cell is taken: it stands for all rows in the tables that are written.
BLANK = "(blank)"
MAX_GROUPS = 20_000
MISSING_COLUMN = "Check --by. predict.py carries a column into its table only if --keep_columns names it."


@dataclass(frozen=True)
class Groups:
    """The groups that have rows, in order, and each row's index among them."""

    # For each group, a value for each column.
    keys: list[tuple[str, ...]]
    codes: np.ndarray


@dataclass
class GroupColumn:
    """One of the columns, with what has been read of it."""

    name: str
    period: str | None
    # Each distinct value's number, and where it was first seen.
    numbers: dict[str, int] = field(default_factory=dict)
    places: list[str] = field(default_factory=list)
    pieces: list[np.ndarray] = field(default_factory=list)

    def add(self, table: Table, rows: np.ndarray | slice) -> None:
        column = table.require(self.name, MISSING_COLUMN)
        rows = np.arange(len(table))[rows]
        cells = table.array(column).take(rows)
        encoded = (without_time(cells) if self.period else cells).dictionary_encode(null_encoding="encode")
        if len(encoded.dictionary) > MAX_GROUPS:
            raise self._too_many()
        indices = encoded.indices.to_numpy()
        firsts = rows[np.unique(indices, return_index=True)[1]]
        distinct = [ESCAPED.sub("", as_text(value).strip()) for value in encoded.dictionary.to_pylist()]
        values = table.class_named(column, distinct)
        for value, first in zip(values, firsts, strict=True):
            if value not in self.numbers:
                self.numbers[value] = len(self.numbers)
                self.places.append(table.place(first, column))
        if len(self.numbers) > MAX_GROUPS:
            raise self._too_many()
        self.pieces.append(np.array([self.numbers[value] for value in values], np.int32)[indices])

    def finish(self) -> tuple[list[str], np.ndarray]:
        """The values in order, and each row's index among them."""
        values = ["" if value == BLANK else value for value in self.numbers]
        values = periods_of(values, self.period, self.places) if self.period else values
        ordered = {value: index for index, value in enumerate(sorted(set(values), key=_order))}
        indices = np.array([ordered[value] for value in values], np.int32)
        return [value or BLANK for value in ordered], indices[np.concatenate(self.pieces)]

    def _too_many(self) -> UserError:
        remedy = "Check that it holds dates." if self.period else f"If it holds dates, pass --by {self.name}:month."
        return UserError(f"--by {self.name}: the column has over {MAX_GROUPS:,} different values. {remedy}")


@dataclass
class Grouping:
    """Gathers the groups of a file, piece by piece. With no column, all rows form one group."""

    columns: list[GroupColumn]
    rows: int = 0

    @classmethod
    def parse(cls, specs: Sequence[str]) -> "Grouping":
        """Each is a column's name, such as `source`, or a name and a period, such as `date:month`."""
        columns = []
        for spec in specs:
            name, _, period = (part.strip() for part in spec.rpartition(":"))
            is_period = name and period.lower() in PERIODS
            columns.append(GroupColumn(name, period.lower()) if is_period else GroupColumn(spec, None))
        if len({canonical(column.name) for column in columns}) < len(columns):
            raise UserError(f"--by names a column twice: {listing(specs)}. Name it once.")
        return cls(columns)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def add(self, table: Table, rows: np.ndarray | slice = slice(None)) -> None:
        for column in self.columns:
            if ":" in column.name and not table.find(column.name) and table.find(column.name.rpartition(":")[0]):
                raise UserError(f"--by {column.name}: dates can be grouped by {listing(PERIODS)}. Choose one of those.")
            column.add(table, rows)
        self.rows += len(np.arange(len(table))[rows])

    def finish(self) -> Groups:
        keys: list[tuple[str, ...]] = [()]
        codes = np.zeros(self.rows, np.int64)
        for column in self.columns:
            values, indices = column.finish()
            pairs, codes = np.unique(codes * len(values) + indices, return_inverse=True)
            if len(pairs) > MAX_GROUPS:
                raise UserError(
                    f"--by makes {len(pairs):,} groups, and the limit is {MAX_GROUPS:,}. "
                    "Name fewer columns, or a longer period."
                )
            keys = [(*keys[pair // len(values)], values[pair % len(values)]) for pair in pairs.tolist()]
        return Groups(keys, codes)


def _order(value: str) -> tuple[bool, bool, int, str, str]:
    """Whole numbers by their size, then words, and the blank last."""
    is_number = value.isdecimal() and len(value) < 20
    return not value, not is_number, int(value) if is_number else 0, value.casefold(), value
