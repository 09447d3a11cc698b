"""How the reader knows label_errors.csv when a user passes it back, and undoes what was done for spreadsheets."""

import re
from collections.abc import Sequence
from dataclasses import replace

from polarkit.data.tables import FORMULA_START, Table
from polarkit.settings.config import ReadOptions
from polarkit.tasks import Task

# The column of the model's suggestions marks the table. Its name also tells the shape of the labels, which their cells
# may not: classes can be named 0 and 1, and columns of shares may or may not exclude each other.
SUGGESTS_VALUES = "model_suggests"
SUGGESTS_CLASS = "model_suggests_class"
SUGGESTS_LIST = "model_suggests_in_list"
SUGGESTS_COLUMN = "model_suggests_column"
_MARKS = frozenset((SUGGESTS_VALUES, SUGGESTS_CLASS, SUGGESTS_LIST, SUGGESTS_COLUMN))

# What a spreadsheet would run, or would rob of digits. A cell that has apostrophes before that already gets one more,
# so that taking one off is never a guess.
_AT_RISK = re.compile(rf"'*(?:[\t\r]|\s*{FORMULA_START}|(?:0\d+|\d{{12,}})$)")


def suggestion_column(task: Task) -> str:
    if task.column:
        return SUGGESTS_CLASS if task.label_type == "exclusive" else SUGGESTS_LIST
    return SUGGESTS_COLUMN if task.label_type == "exclusive" and not task.shared_task else SUGGESTS_VALUES


def escaped(cell: str) -> str:
    return f"'{cell}" if _AT_RISK.match(cell) else cell


def unescaped(table: Table) -> Table:
    """In any other table, an apostrophe before a text may be its author's."""
    if _MARKS.isdisjoint(table.header):
        return table
    columns = {name: table.cells(name) for name in table.header}
    return table.with_columns(
        {
            name: [cell[1:] if cell.startswith("'") and _AT_RISK.match(cell) else cell for cell in cells]
            for name, cells in columns.items()
            if any(cell.startswith("'") for cell in cells)
        }
    )


def with_stated_format(options: ReadOptions, table: Table, names: Sequence[str]) -> ReadOptions:
    """The options for the label columns `names`. Flags for the cells of the first data do not describe this table's."""
    if _MARKS.isdisjoint(table.header):
        return options
    formats = {SUGGESTS_COLUMN: "classes"} if len(names) > 1 else {SUGGESTS_CLASS: "classes", SUGGESTS_LIST: "lists"}
    stated = next((formats[name] for name in table.header if name in formats), None)
    return replace(options, label_format=stated, label_separator=None, votes_out_of=None)
