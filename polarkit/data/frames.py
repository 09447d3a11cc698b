"""Posts from what a Python program holds: strings, or a table of pandas, Arrow or `datasets`."""

import math
import numbers
import sys
from collections.abc import Mapping, Set, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from polarkit.data.flags import Columns
from polarkit.data.headers import TEXT_NAMES
from polarkit.data.ids import Occurrences, hash_ids
from polarkit.data.languages import normalise, refuse_slip
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.data.sources import Reader, checked_texts
from polarkit.data.tables import Table, as_text
from polarkit.errors import UserError


class FrameTable(Table):
    """A table in memory. Unlike a file's cells, its values can be anything, so those in use are checked."""

    def cells(self, column: str) -> list[str]:
        values = self.values[self.header.index(column)]
        return strings(values(), f"{self.file}, column {column!r}")


def as_table(value: Any) -> Table | None:
    """None for what is no table. A column is fetched only when it is read."""
    names = getattr(value, "column_names", None) or getattr(value, "columns", None)
    if names is None or isinstance(value, Mapping):
        return None
    if not isinstance(value, Sized):
        raise UserError(f"A {type(value).__name__} has no end to wait for. Pass its texts as lists, a batch at a time.")
    table: Any = value
    columns = [lambda name=name: table[name] for name in names]
    # Only `datasets` has features, and there a ClassLabel column holds numbers.
    features = table.features if hasattr(type(table), "features") else {}
    coded = {name: feature.names for name, feature in features.items() if hasattr(feature, "names")}
    return FrameTable("The table", list(map(str, names)), columns, range(1, len(value) + 1), "row", class_names=coded)


def posts_from_table(table: Table, columns: Columns, context: bool) -> Posts:
    if not (columns.text_column or any(map(table.find, TEXT_NAMES))):
        table.require("text", "Rename the column of texts, or pass that column itself.")
    # Only references to context need the ids.
    reader = Reader(None, columns if context else replace(columns, id_column="none"), unique_ids=False)
    return reader.whole([table])[0] if context else reader.convert(table)


def posts_from_texts(texts: Any) -> Posts:
    listed = checked_texts(strings([texts] if _is_one(texts) else texts, "texts"), lambda row: f"Text {row + 1}")
    ids, langs = hash_ids(listed, Occurrences()), np.full(len(listed), UNKNOWN_LANGUAGE, object)
    return Posts(np.array(ids, object), langs, np.array(listed, object), np.empty((len(listed), 0), np.float32))


def with_languages(posts: Posts, languages: Any, place: str) -> Posts:
    """`languages` is one for all the posts, or one for each. Where it names none, a post keeps its own."""
    if languages is None:
        return posts
    names = strings([languages] * len(posts) if _is_one(languages) else languages, place)
    if len(names) != len(posts):
        raise UserError(f"There are {len(posts)} texts but {len(names)} languages. Give one, or one for each text.")
    for name in dict.fromkeys(names):
        refuse_slip(name, place)
    langs = np.array([normalise(name) for name in names], object)
    return replace(posts, langs=np.where(langs == UNKNOWN_LANGUAGE, posts.langs, langs))


def strings(values: Any, place: str) -> list[str]:
    """A missing value is an empty text, and a number its digits. Anything else would be scored as its repr."""
    unordered = isinstance(values, Mapping | Set) or (hasattr(values, "keys") and "text" in values.keys())  # noqa: SIM118
    if unordered or isinstance(values, bytes | bytearray) or not np.iterable(values):
        raise UserError(f"{place} is of the type {type(values).__name__}. Give a string, or a list of strings.")
    listed = values.to_pylist() if isinstance(values, pa.Array | pa.ChunkedArray) else list(values)
    missing = (type(None), *_missing_in_pandas())
    for kind in dict.fromkeys(map(type, listed)):
        if not issubclass(kind, (str, numbers.Real, *missing)):
            row = list(map(type, listed)).index(kind)
            remedy = "Decode it first." if issubclass(kind, bytes) else "Give a string in its place."
            raise UserError(f"{place}: item {row + 1} is of the type {kind.__name__}. {remedy}")
    return ["" if isinstance(value, missing) else as_text(value) for value in listed]


def _is_one(value: Any) -> bool:
    """A string, or what a DataFrame's cell holds in the place of one."""
    return isinstance(value, (str, *_missing_in_pandas())) or (isinstance(value, float) and math.isnan(value))


def _missing_in_pandas() -> tuple[type, ...]:
    pandas = sys.modules.get("pandas")
    return (type(pandas.NA), type(pandas.NaT)) if pandas else ()
