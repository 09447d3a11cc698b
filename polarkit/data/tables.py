"""Some rows of one file, whatever its format, with what a message needs to point at a cell."""

import datetime
import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from polarkit.data.posts import UNKNOWN_LANGUAGE
from polarkit.errors import UserError

FORMULA_START = r"[=+\-@]"
# The apostrophe that a table's writer, or a spreadsheet's user, puts before what would otherwise be run.
ESCAPED = re.compile(f"^'(?={FORMULA_START})")
# Marks between two letters, or one between a letter and a digit. Others have a meaning: "-" is not "--", nor
# "score -1" "score 1", nor "1/2" "1-2".
_LETTER, _MARK = r"[^\s\d_/-]", "(?: [/-] |[ /-])"
_SEPARATOR = re.compile(rf"(?<={_LETTER})(?:[ _/-]+(?={_LETTER})|{_MARK}(?=\d))|(?<=\d){_MARK}(?={_LETTER})")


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
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str):
        # JSON can hold half of an emoji, which neither tokenizers nor Arrow accept.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        # Spreadsheets keep 15 digits. A longer number is shown as the rounded value that it is.
        return str(int(value)) if abs(value) < 1e15 else f"{value:.14E}"
    if isinstance(value, list | dict):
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

    def __len__(self) -> int:
        return len(self.positions)

    def find(self, name: str) -> str | None:
        """The header's spelling of a name."""
        wanted = canonical(name)
        matches = [cell for cell in self.header if cell == name] or [c for c in self.header if canonical(c) == wanted]
        if len(matches) > 1:
            raise UserError(f"{self.file} has {len(matches)} columns named {name!r}. Rename all but one.")
        return matches[0] if matches else None

    def require(self, name: str, remedy: str) -> str:
        column = self.find(name)
        if column is None:
            # In a wide file, the column that was meant must not be among those left unlisted.
            near = difflib.get_close_matches(name, self.header, cutoff=0.5)
            shown = listing(dict.fromkeys([*near, *self.header]))
            raise UserError(f"{self.file} has no column {name!r}. Its columns are: {shown}. {remedy}")
        return column

    def cells(self, column: str) -> Sequence[str]:
        values = self.values[self.header.index(column)]
        if isinstance(values, tuple):
            return values
        return [as_text(value) for value in values.tolist()]

    def texts(self, column: str) -> Sequence[str]:
        """The cells of the column that holds the posts."""
        return self.cells(column)

    def typed(self, column: str) -> pa.Array:
        """A column to carry through, in its own type where the format has types and the values agree on one."""
        values = self.values[self.header.index(column)]
        if isinstance(values, pa.Array):
            return values
        if {type(value) for value in values} - {type(None)} in ({bool}, {int}, {float}, {int, float}, {list}):
            try:
                return pa.array(values.tolist())
            except (pa.ArrowException, OverflowError, UnicodeError):
                pass
        return pa.array(self.cells(column), pa.string(), mask=pa.array([v is None for v in values], pa.bool_()))

    def place(self, row: int, column: str | None = None) -> str:
        return f"{self.file}, {self.unit} {self.positions[row]}" + (f", column {column!r}" if column else "")
