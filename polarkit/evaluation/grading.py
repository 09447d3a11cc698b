"""From a gold file and a prediction file to the official scores, joined by id and never by position."""

from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from polarkit.data.label_formats import in_order, infer_task
from polarkit.data.languages import normalise
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.data.probabilities import Probabilities
from polarkit.data.sources import in_languages, label_names, no_rows
from polarkit.data.tables import Table, canonical, listing
from polarkit.errors import UserError
from polarkit.evaluation.gold_files import GoldFiles
from polarkit.evaluation.grades import Gold, Graded, Grades
from polarkit.evaluation.intervals import estimate_split, soft_intervals
from polarkit.evaluation.joining import in_gold_order
from polarkit.evaluation.metrics import class_shares, score_soft
from polarkit.evaluation.predictions import PredictionFiles, Predictions, read_predictions, tables_of
from polarkit.evaluation.renaming import PREFIXES, model_labels, rename_advice
from polarkit.settings.config import ReadOptions
from polarkit.tasks import Task


def own_task(gold: GoldFiles, pred: PredictionFiles, options: ReadOptions) -> tuple[Task, ReadOptions]:
    """`infer_task`, with the classes that only the predictions have."""
    predicted = [table for _, table in pred.tables(pred.path)]
    task, options = infer_task(gold.labels, [*gold.tables, *predicted], options)
    if task.column is None:
        return task, options
    labels = {canonical(label): label for label in task.labels}
    for name in (name for table in predicted for name in model_labels(table)):
        labels.setdefault(canonical(name), name)
    return msgspec.structs.replace(task, labels=in_order(labels.values())), options


def grade(task: Task, files: GoldFiles, pred: PredictionFiles, options: ReadOptions) -> Grades:
    golds = _read_gold(task, files, options)
    wanted = {UNKNOWN_LANGUAGE, *map(normalise, options.languages or ())}
    graded = {}
    for subtask, path in pred.paths(task, list(golds)).items():
        own = [t for t in tables_of(subtask, pred.tables(path)) if not options.languages or t.language in wanted]
        predictions = [found for table in own for found in read_predictions(subtask, table, options)]
        if not predictions:
            raise UserError(
                f"{path} has no predictions for {subtask.name}, whose labels are: {listing(subtask.labels)}. "
                + (f"Its columns are: {listing(own[0].header)}. " if own else "")
                + ("Add them, or name one subtask with --task." if task.is_joint else "Check --task or --labels.")
                + (f" {rename_advice(own[0], subtask.labels[0], task.labels)}" if own else "")
            )
        graded[subtask] = _grade_subtask(subtask, golds[subtask], predictions, path)
    return Grades(task, files, graded)


def _read_gold(task: Task, files: GoldFiles, options: ReadOptions) -> dict[Task, Gold]:
    source = files.source
    if task.rules.is_in_own_format(files.tables[0]):
        return {task: _organisers_gold(task, source, files.tables, options)}
    # Rows outside --languages stay, without gold, so that their predictions are not taken for strays.
    posts = files.posts(task, options)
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
    track = [found for found in predictions if found.soft == soft]
    return in_gold_order(source, ids, track, len(subtask.classes if soft else subtask.labels))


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
            fault = f"{found.table.place(found.ids.index(id_))}: no value for {label!r}. Fill it in."
            if not any(found.table.find(prefix + label) for prefix in PREFIXES):
                fault += " " + rename_advice(found.table, label, _occurring(subtask, gold))
            raise UserError(fault)
    absent = sorted(set(gold.langs[rows]) - set(gold.langs[~np.isnan(values).all(axis=1)]) - {UNKNOWN_LANGUAGE})
    raise UserError(
        f"{pred} is missing {len(rows):,} of the ids in {gold.source} for {subtask.name}, such as {id_!r}. "
        "Every gold row needs a prediction."
        + (f" It has none in {listing(absent)}: to score some languages, name them with --languages." if absent else "")
    )


def _occurring(subtask: Task, gold: Gold) -> list[str]:
    """Without the classes that only the predictions have."""
    return list(compress(subtask.labels, (gold.hard == 1).any(axis=0))) if subtask.column else list(subtask.labels)


def _refuse_carried_gold(subtask: Task, gold: Gold, table: Table, decided: np.ndarray) -> None:
    """Gold that --keep_columns carried into the table of a model with other labels would get a perfect score."""
    copied = ((decided == gold.hard) | np.isnan(gold.hard)).all(axis=0)
    for label in compress(subtask.labels, copied) if model_labels(table) else ():
        if table.find(label) and not (table.find(f"prob_{label}") or table.find(f"pred_{label}")):
            raise UserError(
                f"{table.file}, column {label!r}: it equals the gold and has no probabilities, so it seems to have "
                f"been carried along, and not predicted. {rename_advice(table, label, subtask.labels)} "
                f"If it does hold predictions, name it pred_{label}."
            )


def _grade_subtask(subtask: Task, gold: Gold, predictions: list[Predictions], pred: Path) -> Graded:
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
        _refuse_carried_gold(subtask, gold, predictions[0].table, decided)
        split = Probabilities(subtask.labels, gold.ids, gold.langs, decided, gold.hard, pred=decided == 1)
        score = estimate_split(subtask, split)[subtask.name] | ({"soft": soft} if soft else {})
        return Graded(gold, pred, predictions, score, split.pred)
    if soft is None:
        ours, other = ("soft", "hard") if True in tracks else ("hard", "soft")
        raise UserError(f"{pred} holds {ours} values, but {gold.source} only {other} ones. Give --gold {ours} gold.")
    return Graded(gold, pred, predictions, soft, None)
