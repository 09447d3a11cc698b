"""A column of plain numbers, such as probabilities."""

import numpy as np
import pyarrow as pa

from polarkit.data.label_cells import number
from polarkit.data.tables import Table


def numbers_in(table: Table, column: str) -> np.ndarray:
    """NaN for a cell that is no number. A spreadsheet's decimal commas and percentages are understood."""
    try:
        return table.array(column).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        cells = table.cells(column)
        values = {cell: _number(cell.strip()) for cell in set(cells)}
        return np.fromiter(map(values.__getitem__, cells), np.float64, len(cells))


def _number(cell: str) -> float:
    value = number(cell.removesuffix("%"))
    return np.nan if value is None else value / 100 if cell.endswith("%") else value
