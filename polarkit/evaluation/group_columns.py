"""score.py --by: each scored row's group, from columns of the gold file or, failing that, of the predictions."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from polarkit.data.grouping import BLANK, MISSING_COLUMN, Grouping, Groups
from polarkit.data.headers import LANGUAGE_NAMES
from polarkit.data.posts import UNKNOWN_LANGUAGE, language_codes
from polarkit.data.tables import Table, canonical, listing
from polarkit.errors import UserError
from polarkit.evaluation.joining import ABSENT

# Each group is a line to read for each label. This leaves room for every day of a year.
MAX_GROUPS = 500
# Above this many rows, a column in which no value recurs holds ids or texts, which a report must not show.
FEW_ROWS = 20

# Tables, each with the place of each of its rows among the gold rows.
Placed = list[tuple[Table, np.ndarray]]


def read_groups(
    specs: Sequence[str], scored: np.ndarray, langs: np.ndarray, gold: Placed, predictions: Callable[[], Placed]
) -> Groups:
    """The groups of the gold rows that `scored` marks. The predictions are joined only if a column needs them."""
    predictions = functools.cache(predictions)
    keys: list[tuple[str, ...]] = [()]
    codes = np.zeros(scored.sum(), np.int64)
    # The columns may lie in two files, whose rows differ in order. So each is grouped alone, and they are crossed here.
    for spec, name in zip(specs, Grouping.parse(specs).names, strict=True):
        values, indices = _column(spec, name, scored, langs, gold, predictions)
        pairs, codes = np.unique(codes * len(values) + indices, return_inverse=True)
        if len(pairs) > MAX_GROUPS or FEW_ROWS < len(codes) == len(np.unique(indices)):
            raise UserError(
                f"--by {','.join(specs[: len(keys[0]) + 1])} makes {len(pairs):,} groups of {len(codes):,} rows. "
                f"Rates need groups of several rows, and at most {MAX_GROUPS} groups. Name fewer columns, or one with "
                "fewer values. Dates can be grouped by a period, as in --by date:month."
            )
        keys = [(*keys[pair // len(values)], values[pair % len(values)]) for pair in pairs.tolist()]
    return Groups(keys, codes)


def _column(
    spec: str, name: str, scored: np.ndarray, langs: np.ndarray, gold: Placed, predictions: Callable[[], Placed]
) -> tuple[list[str], np.ndarray]:
    """One column's values in order, and each scored row's index among them."""
    if pieces := _having(name, gold) or _having(name, predictions()):
        return _grouped(spec, pieces, scored)
    if canonical(name) in LANGUAGE_NAMES and (langs != UNKNOWN_LANGUAGE).any():
        # A folder with a file for each language has no such column.
        return language_codes(langs[scored])
    first = gold[0][0]
    in_predictions = f", and those of the predictions: {listing(predictions()[0][0].paths())}" if predictions() else ""
    raise UserError(
        f"Neither {first.file} nor the predictions have a column {name!r}. "
        f"The gold's columns are: {listing(first.paths())}{in_predictions}. {MISSING_COLUMN}"
    )


def _having(name: str, pieces: Placed) -> Placed:
    # What stands before a colon counts too, so that `Grouping` gets to say that it knows no such period.
    names = list(filter(None, (name, name.rpartition(":")[0])))
    return [(table, places) for table, places in pieces if any(map(table.find, names))]


def _grouped(spec: str, pieces: Placed, scored: np.ndarray) -> tuple[list[str], np.ndarray]:
    grouping, waiting, order = Grouping.parse([spec]), scored.copy(), []
    for table, places in pieces:
        # A row may stand in a file for each subtask. The first one counts.
        rows = np.flatnonzero((places != ABSENT) & waiting[places])
        grouping.add(table, rows)
        waiting[places[rows]] = False
        order.append(places[rows])
    groups = grouping.finish()
    values = list(dict.fromkeys([*(value for (value,) in groups.keys), BLANK]))
    # The rows of a file that lacks the column are blank.
    indices = np.full(len(scored), values.index(BLANK))
    # A cell that spells out the blank group's name joins it, so that no two groups share a name.
    merged = {value: index for index, value in enumerate(values)}
    indices[np.concatenate(order)] = np.array([merged[value] for (value,) in groups.keys], int)[groups.codes]
    return values, indices[scored]
