"""Putting predictions in the order of the gold rows, by id and never by position."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from polarkit.errors import UserError
from polarkit.evaluation.predictions import Predictions

ABSENT = -1


def rows_in(ids: np.ndarray, pieces: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """For each piece of a file, where each of its ids stands in `ids`, or ABSENT."""
    # All pieces in one call, since each call indexes `ids` anew.
    sought = pa.array(list(chain(*pieces)), pa.large_string())
    rows = pc.index_in(sought, pa.array(ids, pa.large_string())).fill_null(ABSENT).to_numpy()
    return np.split(rows, np.cumsum([len(piece) for piece in pieces], dtype=int))[:-1]


def in_gold_order(source: str, ids: np.ndarray, predictions: Sequence[Predictions], width: int) -> np.ndarray:
    """The values in the order of `ids`, and NaN where there are none."""
    values = np.full((len(ids), width), np.nan)
    if predictions:
        rows = np.concatenate(rows_in(ids, [found.ids for found in predictions]))
        if rows.min() == ABSENT or np.bincount(rows).max() > 1:
            _refuse_first_fault(source, set(ids), predictions)
        values[rows] = np.concatenate([found.values for found in predictions])
    return values


def _refuse_first_fault(source: str, known: set[str], predictions: Sequence[Predictions]) -> None:
    seen: dict[str, tuple[Predictions, int]] = {}
    for found in predictions:
        for row, id_ in enumerate(found.ids):
            if id_ in seen:
                first = seen[id_][0].table.place(seen[id_][1])
                raise UserError(f"{found.table.place(row)}: duplicate id {id_!r}, first seen in {first}. Keep one.")
            if id_ not in known:
                raise UserError(
                    f"{found.table.place(row)}: the id {id_!r} is not in {source}. "
                    "Give --gold the split that was predicted, or remove the extra row."
                )
            seen[id_] = found, row
