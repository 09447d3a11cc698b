"""Some rows of one file, whatever its format, with what a message needs to point at a cell."""

import datetime
import difflib
import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from polarkit.data.nested import follow, joined_text, paths_in, structure
from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.errors import UserError

FORMULA_START = r"[=+\-@]"
# The apostrophe that a table's writer, or a spreadsheet's user, puts before what would otherwise be run.
ESCAPED = re.compile(f"^'(?={FORMULA_START})")
# Marks between two letters, or one between a letter and a digit. Others have a meaning: "-" is not "--", nor
# "score -1" "score 1", nor "1/2" "1-2".
_LETTER, _MARK = r"[^\s\d_/-]", "(?: [/-] |[ /-])"
_SEPARATOR = re.compile(rf"(?<={_LETTER})(?:[ _/-]+(?={_LETTER})|{_MARK}(?=\d))|(?<=\d){_MARK}(?={_LETTER})")


# How a list or an object begins, as JSON or Python writes it.
STRUCTURE_STARTS = frozenset(("[]", "{}", '["', "['", "[{", "[[", '{"', "{'", "{\n", "[\n", "{ ", "[ "))


class Votes(tuple):
    """Several annotators' cells for one post. Every shape in which votes come is turned into this."""

    __slots__ = ()


LabelCell = str | Votes


@functools.lru_cache(maxsize=4096)
def canonical(name: str) -> str:
    """A name without the differences that people don't mean: case, outer spaces, separators and forms of accents."""
    name = unicodedata.normalize("NFC", name).strip(" \t\r\n\xa0\ufeff\u200b").casefold()
    return _SEPARATOR.sub("_", ESCAPED.sub("", " ".join(name.split())))


def listing(names: Iterable[str], most: int = 12) -> str:
    shown = [name if len(name) <= 40 else name[:37] + "..." for name in names if name]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    # Names come from users' files, and a control character in one could rewrite the terminal.
    names = ["".join(char if char.isprintable() else "?" for char in row[0]) for row in rows]
    name_width = max(map(len, names))
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][1:]
    lines = (
        name.ljust(name_width) + "".join(map(str.rjust, row[1:], widths)) for name, row in zip(names, rows, strict=True)
    )
    return "\n".join(lines)


def as_text(value: Any) -> str:
    """A typed cell as it would stand in a CSV file."""
    if isinstance(value, str):
        # JSON can hold half of an emoji, which neither tokenizers nor Arrow accept.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, int):
        return str(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        # Spreadsheets keep 15 digits. A longer number is shown as the rounded value that it is.
        return str(int(value)) if abs(value) < 1e15 else f"{value:.14E}"
    if isinstance(value, list | dict | Votes):
        return as_text(json.dumps(value, ensure_ascii=False, default=str))
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


@dataclass(frozen=True)
class Table:
    """A header and its columns. `file` is the name by which messages point at them."""

    file: str
    header: Sequence[str]
    # Tuples of strings, NumPy arrays of JSON values, or Arrow arrays. Only the columns in use are ever converted.
    # None is a list, which the garbage collector would walk again and again as a large file is read.
    values: Sequence[Any]
    # Where each row starts, as an editor or a spreadsheet counts.
    positions: Sequence[int]
    unit: str = "line"
    # The language of the rows that name none, from --language or the layout.
    language: str = UNKNOWN_LANGUAGE
    # What the integers in a Hub dataset's ClassLabel columns stand for.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # What the file's pieces have shown so far, such as that a path exists. They share it, and so are read alike.
    seen: dict[tuple[str, str], bool] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.positions)

    def find(self, name: str) -> str | None:
        """The header's spelling of a name, or the name itself if it is a dotted path into a column."""
        wanted = canonical(name)
        matches = [cell for cell in self.header if cell == name] or [c for c in self.header if canonical(c) == wanted]
        if len(matches) > 1:
            raise UserError(f"{self.file} has {len(matches)} columns named {name!r}. Rename all but one.")
        if not matches and "." in name and self._has_path(name):
            return name
        return matches[0] if matches else None

    def require(self, name: str, remedy: str) -> str:
        column = self.find(name)
        if column is None:
            # In a wide file, the column that was meant must not be among those left unlisted.
            paths = self.paths()
            shown = listing(dict.fromkeys([*difflib.get_close_matches(name, paths, cutoff=0.5), *paths]))
            raise UserError(f"{self.file} has no column {name!r}. Its columns are: {shown}. {remedy}")
        return column

    def paths(self) -> list[str]:
        """The header, with the paths inside a nested column in that column's place."""
        paths: list[str] = []
        for column in self.header:
            inner = dict.fromkeys(path for value in self.stored(column)[:20] for path in paths_in(value, column))
            paths += [path for path in inner if path != column] or [column]
        return paths

    def fields_of(self, path: str) -> set[str]:
        """The keys of the objects at a path, or with no path, the header."""
        if not path:
            return set(self.header)
        objects = (structure(value) if isinstance(value, str) else value for value in self.objects(path))
        return {key for own in objects if isinstance(own, dict) for key in own}

    def stored(self, column: str) -> Sequence[Any]:
        """The values of one of the header's columns."""
        values = self.values[self.header.index(column)]
        return values if isinstance(values, tuple) else values.tolist()

    def objects(self, column: str) -> Sequence[Any]:
        """The values of a column or a path, in their own types."""
        if column in self.header:
            return self.stored(column)
        head, keys = self._split_path(column)
        return [follow(value, keys) for value in self.stored(head)] if head else [None] * len(self)

    def cells(self, column: str) -> Sequence[str]:
        array = self._arrow(column)
        if array is not None and (pa.types.is_integer(array.type) or array.type in (pa.string(), pa.large_string())):
            return array.cast(pa.large_string()).fill_null("").tolist()
        values = self.objects(column)
        return values if isinstance(values, tuple) else [as_text(value) for value in values]

    def array(self, column: str) -> pa.Array:
        """The cells for Arrow to compute on: numbers and times as they are stored, and anything else as strings."""
        array = self._stored_array(column)
        if array is not None and pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        plain = (pa.types.is_integer, pa.types.is_floating, pa.types.is_timestamp, pa.types.is_large_string)
        if array is not None and (array.type == pa.string() or any(holds(array.type) for holds in plain)):
            return array
        return pa.array(self.cells(column), pa.string())

    def _stored_array(self, column: str) -> pa.Array | None:
        return self._arrow(column)

    def class_named(self, column: str, cells: Sequence[str]) -> Sequence[str]:
        """Cells of a column, with a ClassLabel's names in the place of its numbers."""
        if not (coded := self.class_names.get(column)):
            return cells
        return [coded[int(cell)] if cell.isdecimal() and int(cell) < len(coded) else "" for cell in cells]

    def label_cells(self, column: str) -> Sequence[LabelCell]:
        values = () if self._arrow(column) is not None else self.objects(column)
        if isinstance(values, tuple) or Votes not in set(map(type, values)):
            return self.cells(column)
        return [value if isinstance(value, Votes) else as_text(value) for value in values]

    def texts(self, column: str) -> Sequence[str]:
        """The cells of the column that holds the posts. JSON source is never one."""
        cells = self.cells(column)
        bracketed = compress(count(), map(str.startswith, cells, repeat(("[", "{"))))
        suspects = (row for row in bracketed if cells[row][:2] in STRUCTURE_STARTS)
        found = {row: own for row in suspects if (own := structure(cells[row])) is not None}
        # Someone may post JSON, but not most of the people in a file.
        is_usual = not self.has_shown("plain texts", column, lambda: 2 * len(found) < sum(map(bool, cells)))
        if not found:
            return cells
        values, texts = self.objects(column), list(cells)
        for row, own in found.items():
            if is_usual or not isinstance(values[row], str):
                texts[row] = self._text_of(own, row, column)
        return texts

    def has_shown(self, fact: str, column: str, holds_here: Callable[[], bool]) -> bool:
        """Whether something holds in this piece of the file, or did in an earlier one."""
        self.seen[fact, column] = self.seen.get((fact, column)) or holds_here()
        return self.seen[fact, column]

    def with_columns(self, columns: Mapping[str, Sequence[Any]]) -> "Table":
        """A copy in which these columns are added, or replace those of the same name."""
        kept = [(name, own) for name, own in zip(self.header, self.values, strict=True) if name not in columns]
        added = [(name, np.fromiter(own, object, len(self))) for name, own in columns.items()]
        header, values = zip(*kept, *added, strict=True)
        return replace(self, header=header, values=values)

    def _arrow(self, column: str) -> pa.Array | None:
        values = self.values[self.header.index(column)] if column in self.header else None
        return values if isinstance(values, pa.Array) else None

    def _text_of(self, value: list | dict, row: int, column: str) -> str:
        text = joined_text(value)
        if text is None:
            raise UserError(
                f"{self.place(row, column)} holds JSON, not a text. "
                f"Give --text_column the path of the text, one of: {listing(paths_in(value, column))}."
            )
        return as_text(text)

    def _split_path(self, path: str) -> tuple[str | None, list[str]]:
        """The column that a path begins with, which may have dots in its own name, and the keys after that."""
        keys = path.split(".")
        for length in range(len(keys) - 1, 0, -1):
            if (head := ".".join(keys[:length])) in self.header:
                return head, keys[length:]
        return None, []

    def _has_path(self, path: str) -> bool:
        def is_here() -> bool:
            head, keys = self._split_path(path)
            return head is not None and any(follow(value, keys) not in (None, []) for value in self.stored(head))

        return self.has_shown("path", path, is_here)

    def typed(self, column: str) -> pa.Array:
        """A column to carry through, in its own type where the format has types and the values agree on one."""
        if (array := self._arrow(column)) is not None:
            return array
        values = self.objects(column)
        if {type(value) for value in values} - {type(None)} in ({bool}, {int}, {float}, {int, float}, {list}):
            try:
                return pa.array(values)
            except (pa.ArrowException, OverflowError, UnicodeError):
                pass
        return pa.array(self.cells(column), pa.string(), mask=pa.array([v is None for v in values], pa.bool_()))

    def place(self, row: int, column: str | None = None) -> str:
        return f"{self.file}, {self.unit} {self.positions[row]}" + (f", column {column!r}" if column else "")
