"""The reverse of reading labels: the columns from which train.py gets the same gold and soft labels again."""

import functools
import json

import numpy as np

from polarkit.data.labels import majority, positional_labels
from polarkit.data.posts import Posts, given_labels
from polarkit.tasks import Task

# The reader takes a column with this ending for an annotator's, and so for the soft label beside a stated gold one.
VOTES_SUFFIX = "_a1"


def label_columns(task: Task, posts: Posts) -> dict[str, np.ndarray]:
    """Numbers with NaN, or strings with "", where a label is unknown.

    A cell holds the soft label, so that there is one cell to correct. Only where the gold label does not follow from
    that, as when a judge overruled the votes, does it hold the gold label, with the soft one in a column beside it.
    """
    given = given_labels(posts.gold, posts.soft)
    exclusive = task.label_type == "exclusive"
    blank: float | str
    if task.column:
        implied = majority(given) if exclusive else np.floor(given + 0.5)
        overruled = {task.column: _differ(implied, posts.gold).any(axis=1)}
        soft, gold = ({task.column: _named_cells(task, own)} for own in (given, posts.gold))
        blank = ""
    else:
        soft, gold = (task.rules.label_cells(task, own) for own in (given, posts.gold))
        # Where each class has its own column, the gold is always the class with the largest share.
        if exclusive and tuple(soft) == task.labels:
            return soft
        overruled = {name: _differ(np.floor(soft[name] + 0.5), gold[name]) for name in soft}
        blank = np.nan
    columns = {}
    for name, rows in overruled.items():
        columns[name] = np.where(rows, gold[name], soft[name])
        if rows.any():
            columns[name + VOTES_SUFFIX] = np.where(rows, soft[name], blank)
    return columns


def _differ(implied: np.ndarray, gold: np.ndarray) -> np.ndarray:
    return (implied != gold) & ~np.isnan(gold)


def _named_cells(task: Task, values: np.ndarray) -> np.ndarray:
    # Most columns have few distinct cells.
    cell = functools.cache(lambda row: _named_cell(task, np.frombuffer(row, values.dtype)))
    return np.fromiter((cell(row.tobytes()) for row in values), object, len(values))


def _named_cell(task: Task, row: np.ndarray) -> str:
    """A class, a list of labels or of flags, or else an object with the share of each label that is known."""
    # Going through text turns 0.30000001192 back into 0.3.
    shares = {
        label: int(value) if value in (0, 1) else float(str(value))
        for label, value in zip(task.labels, row, strict=True)
        if not np.isnan(value)
    }
    if not shares:
        return ""
    positions = positional_labels(str(task.column), len(row))
    if task.label_type != "exclusive" and set(positions) == set(task.labels):
        return json.dumps([shares.get(label) for label in positions])
    if not np.isin(row, (0, 1)).all():
        return json.dumps(shares, ensure_ascii=False)
    held = [label for label, share in shares.items() if share]
    return held[0] if task.label_type == "exclusive" else json.dumps(held, ensure_ascii=False)
