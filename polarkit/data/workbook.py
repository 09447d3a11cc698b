"""A table as an Excel workbook, in which ids and texts stay text."""

from collections.abc import Collection
from pathlib import Path

import pyarrow as pa

from polarkit.errors import UserError
from polarkit.storage.files import atomic_file

MAX_ROWS = 1_048_575
# In characters.
TEXT_WIDTH, OTHER_WIDTH = 90, 20


def write_workbook(path: Path, table: pa.Table, answers: Collection[str]) -> None:
    """The columns in `answers` accept only numbers from 0 to 1. A cell keeps a text's first 32,767 characters."""
    from xlsxwriter import Workbook

    if len(table) > MAX_ROWS:
        raise UserError(f"A workbook holds {MAX_ROWS:,} rows, and this table has {len(table):,}. Write .csv instead.")
    with atomic_file(path) as draft, draft.open("wb") as file, Workbook(file, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        heading, plain = workbook.add_format({"bold": True}), workbook.add_format({"valign": "top"})
        wrapped = workbook.add_format({"valign": "top", "text_wrap": True})
        sheet.freeze_panes(1, 0)
        for place, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            is_text = name == "text"
            sheet.set_column(place, place, TEXT_WIDTH if is_text else OTHER_WIDTH, wrapped if is_text else plain)
            sheet.write_string(0, place, name, heading)
            # A spreadsheet would round a long id if it were a number.
            column = column.cast(pa.string()) if name == "id" else column
            for row, value in enumerate(column.to_pylist(), 1):
                if isinstance(value, str):
                    sheet.write_string(row, place, value)
                elif value is not None:
                    sheet.write_number(row, place, value)
            if name in answers:
                rule = {"validate": "decimal", "criteria": "between", "minimum": 0, "maximum": 1}
                sheet.data_validation(1, place, len(table), place, rule | {"error_message": "Put 1 or 0."})
