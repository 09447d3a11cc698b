"""From a gold file and a prediction file to the official scores, joined by id and never by position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from polarkit.data.label_formats import in_order, infer_task
from polarkit.data.languages import normalise
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.data.probabilities import Probabilities
from polarkit.data.sources import in_languages, label_names, no_rows, read_posts, read_tables
from polarkit.data.tables import Table, canonical, listing
from polarkit.errors import UserError
from polarkit.evaluation.intervals import estimate_split, soft_intervals
from polarkit.evaluation.metrics import Scores, class_shares, score_soft
from polarkit.evaluation.predictions import Predictions, prediction_tables, read_predictions, tables_of
from polarkit.evaluation.submissions import zip_path
from polarkit.settings.config import ReadOptions
from polarkit.tasks import Task


@dataclass(frozen=True)
class Gold:
    """One subtask's gold. A row that is all NaN needs no prediction, and may have one."""

    source: str
    ids: np.ndarray
    langs: np.ndarray
    hard: np.ndarray
    # A share for each of the subtask's classes.
    votes: np.ndarray


def own_task(names: Sequence[str], gold: str, pred: Path, options: ReadOptions) -> tuple[Task, ReadOptions]:
    """`infer_task`, with the classes that only the predictions have."""
    predicted = [table for _, table in prediction_tables(pred, options)]
    task, options = infer_task(names, [*read_tables(gold, options, names), *predicted], options)
    if task.column is None:
        return task, options
    labels = {canonical(label): label for label in task.labels}
    for name in (name for table in predicted for name in table.header if name.startswith("prob_")):
        labels.setdefault(canonical(name.removeprefix("prob_")), name.removeprefix("prob_"))
    return msgspec.structs.replace(task, labels=in_order(labels.values())), options


def grade(task: Task, gold_source: str, pred: Path, options: ReadOptions) -> Scores:
    """The scores of each subtask that has gold, as in one split of metrics.json."""
    golds = _read_gold(task, gold_source, options)
    # predict.py turns --output x.zip into a zip for each subtask, so --pred x.zip means those.
    beside = {subtask: zip_path(pred, task, subtask) for subtask in golds}
    paths = beside if not pred.exists() and any(map(Path.exists, beside.values())) else dict.fromkeys(golds, pred)
    tables = {path: prediction_tables(path, options) for path in dict.fromkeys(paths.values())}
    wanted = {UNKNOWN_LANGUAGE, *map(normalise, options.languages or ())}
    scores = {}
    for subtask, gold in golds.items():
        own = [t for t in tables_of(subtask, tables[paths[subtask]]) if not options.languages or t.language in wanted]
        predictions = [found for table in own for found in read_predictions(subtask, table, options)]
        if not predictions:
            raise UserError(
                f"{paths[subtask]} has no predictions for {subtask.name}, whose labels are: {listing(subtask.labels)}. "
                + (f"Its columns are: {listing(own[0].header)}. " if own else "")
                + ("Add them, or name one subtask with --task." if task.is_joint else "Check --task or --labels.")
            )
        scores[subtask.name] = _score_subtask(subtask, gold, predictions, paths[subtask])
    return scores


def _read_gold(task: Task, source: str, options: ReadOptions) -> dict[Task, Gold]:
    if task.rules.has_own_format:
        tables = list(read_tables(source, replace(options, languages=None), label_names(task)))
        if tables and task.rules.is_in_own_format(tables[0]):
            return {task: _organisers_gold(task, source, tables, options)}
    # Rows outside --languages stay, without gold, so that their predictions are not taken for strays.
    posts = read_posts(source, task, replace(options, languages=None), need_text=False)
    outside = np.ones(len(posts), bool)
    outside[in_languages(posts, options)] = False
    if outside.all():
        raise no_rows(source, options)
    _check_gold(task, source, posts)
    hard = np.where(outside[:, None], np.nan, posts.gold)
    votes = np.where(outside[:, None], np.nan, posts.gold * np.nan if posts.soft is None else posts.soft)
    golds = {}
    for subtask in task.subtasks:
        own = task.columns(subtask.labels)
        if not np.isnan(hard[:, own]).all():
            golds[subtask] = Gold(source, posts.ids, posts.langs, hard[:, own], class_shares(subtask, votes[:, own]))
    if not golds:
        raise UserError(f"{source} has no values in {listing(label_names(task))}. Give --gold a labelled split.")
    return golds


def _check_gold(task: Task, source: str, posts: Posts) -> None:
    for subtask in task.subtasks:
        empty = [label for label in subtask.labels if np.isnan(posts.gold[:, task.labels.index(label)]).all()]
        if 0 < len(empty) < len(subtask.labels):
            raise UserError(f"{source} has no values in {listing(empty)}. Add them, or check --task and --labels.")
    if task.rules.hard_labels_only and len(cells := np.argwhere(posts.column("soft") % 1 > 0)):
        row, column = cells[0]
        raise UserError(f"{source}, id {posts.ids[row]!r}, column {task.labels[column]!r}: gold must be 0 or 1.")


def _organisers_gold(task: Task, source: str, tables: list[Table], options: ReadOptions) -> Gold:
    predictions = [found for table in tables for found in read_predictions(task, table, options)]
    ids = np.array(list(dict.fromkeys(id_ for found in predictions for id_ in found.ids)), object)
    hard, votes = (_joined(task, source, ids, predictions, soft) for soft in (False, True))
    return Gold(source, ids, np.full(len(ids), UNKNOWN_LANGUAGE, object), hard, votes)


def _joined(subtask: Task, source: str, ids: np.ndarray, predictions: list[Predictions], soft: bool) -> np.ndarray:
    """One track's values in the order of `ids`, and NaN where there are none."""
    rows = {id_: row for row, id_ in enumerate(ids)}
    values = np.full((len(ids), len(subtask.classes if soft else subtask.labels)), np.nan)
    seen: dict[str, tuple[Table, int]] = {}
    for found in (found for found in predictions if found.soft == soft):
        for row, id_ in enumerate(found.ids):
            if id_ in seen:
                first = Table.place(*seen[id_])
                raise UserError(f"{found.table.place(row)}: duplicate id {id_!r}, first seen in {first}. Keep one.")
            if id_ not in rows:
                raise UserError(
                    f"{found.table.place(row)}: the id {id_!r} is not in {source}. "
                    "Give --gold the split that was predicted, or remove the extra row."
                )
            seen[id_] = found.table, row
        values[[rows[id_] for id_ in found.ids]] = found.values
    return values


def _complete(subtask: Task, gold: Gold, predictions: list[Predictions], pred: Path, soft: bool) -> np.ndarray:
    """One track's predictions, with a value wherever gold has one."""
    values = _joined(subtask, gold.source, gold.ids, predictions, soft)
    lacking = np.isnan(values) & ~np.isnan(gold.votes if soft else gold.hard)
    if not len(rows := np.flatnonzero(lacking.any(axis=1))):
        return values
    id_ = gold.ids[rows[0]]
    for found in predictions:
        if found.soft == soft and id_ in found.ids:
            label = subtask.labels[lacking[rows[0]].argmax()]
            raise UserError(f"{found.table.place(found.ids.index(id_))}: no value for {label!r}. Fill it in.")
    absent = sorted(set(gold.langs[rows]) - set(gold.langs[~np.isnan(values).all(axis=1)]) - {UNKNOWN_LANGUAGE})
    raise UserError(
        f"{pred} is missing {len(rows):,} of the ids in {gold.source} for {subtask.name}, such as {id_!r}. "
        "Every gold row needs a prediction."
        + (f" It has none in {listing(absent)}: to score some languages, name them with --languages." if absent else "")
    )


def _score_subtask(subtask: Task, gold: Gold, predictions: list[Predictions], pred: Path) -> dict[str, Any]:
    """The hard score, the soft one, or the hard one with the soft one inside it: whichever both files allow."""
    tracks = {found.soft for found in predictions}
    soft = None
    if True in tracks and not np.isnan(gold.votes).all():
        shares = _complete(subtask, gold, predictions, pred, soft=True)
        soft = score_soft(subtask, gold.votes, shares, gold.langs)
        if soft:
            soft |= soft_intervals(subtask, gold.votes, shares, gold.langs)
    if False in tracks and not np.isnan(gold.hard).all():
        decided = _complete(subtask, gold, predictions, pred, soft=False)
        split = Probabilities(subtask.labels, gold.ids, gold.langs, decided, gold.hard, pred=decided == 1)
        return estimate_split(subtask, split)[subtask.name] | ({"soft": soft} if soft else {})
    if soft is None:
        ours, other = ("soft", "hard") if True in tracks else ("hard", "soft")
        raise UserError(f"{pred} holds {ours} values, but {gold.source} only {other} ones. Give --gold {ours} gold.")
    return soft
