"""A DataFrame, an Arrow table or a `datasets` object as a `Table`, so that it is read just as a file is."""

import datetime
import numbers
import sys
from collections.abc import Mapping, Set, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from polarkit.data.nested import plain
from polarkit.data.tables import Table, Votes, as_text
from polarkit.errors import UserError
from polarkit.settings.values import InMemory

# What a table's cell may hold, besides a string or a number.
OTHER_CELLS = (list, dict, Votes, datetime.date)


class FrameTable(Table):
    """A table in memory. Unlike a file's cells, its values can be anything, so those in use are checked."""

    def stored(self, column: str) -> list[Any]:
        values = self.values[self.header.index(column)]
        values = values() if callable(values) else values
        listed = values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else values
        missing = missing_in_pandas()
        return [None if isinstance(value, missing) else plain(value) for value in listed]

    def cells(self, column: str) -> list[str]:
        return strings(self.objects(column), f"{self.file}, column {column!r}", OTHER_CELLS)

    def _stored_array(self, column: str) -> pa.Array | None:
        if column not in self.header:
            return None
        values = self.values[self.header.index(column)]
        try:
            array = pa.array(values() if callable(values) else values, from_pandas=True)
        except (pa.ArrowException, OverflowError, UnicodeError):
            # Its values are of several types.
            return None
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def as_table(value: Any, name: str = "The table") -> Table | None:
    """None for what is no table. A column is fetched only when it is read."""
    # A DataFrame's columns are its attributes too, so these are looked up on the type.
    names = value.column_names if hasattr(type(value), "column_names") else getattr(value, "columns", None)
    if names is None or isinstance(value, Mapping):
        return None
    if not isinstance(value, Sized):
        raise UserError(
            f"This {type(value).__name__} is a stream, with no end to wait for. Load it as a table, or to score it, "
            "pass its texts as lists, a batch at a time."
        )
    table: Any = value
    if hasattr(type(table), "with_format"):
        table = table.with_format(None)
    columns = {str(column): lambda column=column: table[column] for column in names}
    header = list(map(str, names))
    # pandas keeps a column that was made the index, often the ids, apart from the others.
    for level in getattr(getattr(table, "index", None), "names", ()):
        if level is not None and str(level) not in columns:
            header.append(str(level))
            columns[str(level)] = lambda level=level: table.index.get_level_values(level)
    # Only `datasets` has features, and there a ClassLabel column, or a list of them, holds numbers.
    features = table.features if hasattr(type(table), "features") else {}
    classes = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    coded = {column: feature.names for column, feature in classes.items() if hasattr(feature, "names")}
    rows = range(1, len(value) + 1)
    return FrameTable(name, header, [columns[column] for column in header], rows, "row", class_names=coded)


def table_of(source: InMemory) -> Table:
    table = as_table(source.value, str(source))
    if table is None:
        raise UserError(
            f"{source} is a {type(source.value).__name__}. Give a path, a DataFrame, a Dataset, or a dictionary with "
            "one such table for each split. `pandas.DataFrame(...)` makes a table of lists or records."
        )
    return table


def strings(values: Any, place: str, others: tuple[type, ...] = ()) -> list[str]:
    """A missing value is an empty text, and a number its digits. Any type but `others` would be read as its repr."""
    unordered = isinstance(values, Mapping | Set) or (hasattr(values, "keys") and "text" in values.keys())  # noqa: SIM118
    if unordered or isinstance(values, bytes | bytearray) or not np.iterable(values):
        raise UserError(f"{place} is of the type {type(values).__name__}. Give a string, or a list of strings.")
    listed = values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else list(values)
    missing = (type(None), *missing_in_pandas())
    for kind in dict.fromkeys(map(type, listed)):
        if not issubclass(kind, (str, numbers.Real, *missing, *others)):
            row = list(map(type, listed)).index(kind)
            remedy = "Decode it first." if issubclass(kind, bytes) else "Give a string in its place."
            raise UserError(f"{place}: item {row + 1} is of the type {kind.__name__}. {remedy}")
    return ["" if isinstance(value, missing) else as_text(value) for value in listed]


def missing_in_pandas() -> tuple[type, ...]:
    pandas = sys.modules.get("pandas")
    return (type(pandas.NA), type(pandas.NaT)) if pandas else ()
