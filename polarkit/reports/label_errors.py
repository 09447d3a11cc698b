"""label_errors.csv: the labelled rows, the most doubtful first, in a table that can be corrected and trained on.

It holds text, so it is for this machine only, and is never pushed.
"""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa

from polarkit.data.corrections import escaped, suggestion_column
from polarkit.data.formats import ROWS_PER_CHUNK
from polarkit.data.headers import DRAWN_FOR
from polarkit.data.tables import canonical
from polarkit.data.writer import table_writer
from polarkit.reports.label_columns import label_columns
from polarkit.reports.ranking import Ranking
from polarkit.settings.config import FOR_TRAINING

# Other names that the reader knows, for data in which a label or the group has the usual one.
SPARE_NAMES = {"id": "row_id", "lang": "language", "text": "post"}


def write_label_errors(path: Path, ranking: Ranking, group_column: str | None) -> None:
    """`group_column` is the name to give the posts' groups, or None to leave them out."""
    columns = _columns(ranking, group_column)
    first, *others = columns
    # Without a byte-order mark, Excel takes UTF-8 for the system's code page.
    names = [f"\ufeff{first}", *others]
    with table_writer(path) as write:
        for start in range(0, max(len(ranking.posts), 1), ROWS_PER_CHUNK):
            write(pa.table([_cells(own[start : start + ROWS_PER_CHUNK]) for own in columns.values()], names))


def _columns(ranking: Ranking, group_column: str | None) -> dict[str, np.ndarray]:
    task, posts = ranking.task, ranking.posts
    labels = label_columns(task, posts)
    taken = set(map(canonical, labels))
    groups = {}
    if group_column and canonical(group_column) not in taken:
        groups[group_column] = posts.column("groups")
        taken.add(canonical(group_column))

    def named(**columns: np.ndarray) -> dict[str, np.ndarray]:
        return {_free_name(name, taken): values for name, values in columns.items()}

    verdict = {suggestion_column(task): _suggestions(ranking), "doubt": ranking.doubt.round(4)}
    if task.label_type == "independent":
        worst = np.array(task.labels, object)[np.nan_to_num(ranking.label_doubt, nan=-1).argmax(axis=1)]
        verdict["doubted_label"] = np.where(np.isnan(ranking.doubt), "", worst)
    where = named(id=posts.ids, lang=posts.langs, split=ranking.splits)
    if posts.column("picked").any():
        verdict[DRAWN_FOR] = np.where(posts.column("picked"), FOR_TRAINING, "").astype(object)
    return where | groups | named(text=posts.texts) | labels | named(**verdict)


def _free_name(name: str, taken: set[str]) -> str:
    names = itertools.chain([name, SPARE_NAMES.get(name, name)], (name + "_" * count for count in itertools.count(1)))
    return next(own for own in names if own not in taken)


def _suggestions(ranking: Ranking) -> np.ndarray:
    """The model's class, or its value for each label that it disputes. A row that it agrees with gets none."""
    task, disputed = ranking.task, ranking.disputed
    suggestions = np.full(len(disputed), "", object)
    for row in np.flatnonzero(disputed.any(axis=1)):
        said = ranking.decisions[row]
        if task.label_type == "exclusive":
            suggestions[row] = task.labels[said.argmax()]
        else:
            suggestions[row] = ", ".join(
                f"{task.labels[own]}={int(said[own])}" for own in np.flatnonzero(disputed[row])
            )
    return suggestions


def _cells(values: np.ndarray) -> pa.Array:
    if values.dtype == object:
        return pa.array([escaped(cell) or None for cell in values], pa.string())
    return pa.array(values, from_pandas=True)
