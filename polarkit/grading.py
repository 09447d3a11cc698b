"""From a gold file and a prediction file to the official scores, joined by id and never by position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from polarkit.answers import Answers, answer_tables, in_organisers_form, read_answers, tables_of
from polarkit.data.flags import Columns
from polarkit.data.labels import in_order, infer_task
from polarkit.data.languages import normalise
from polarkit.data.posts import UNKNOWN_LANGUAGE, Posts
from polarkit.data.sources import in_languages, label_names, no_rows, read_posts, read_tables
from polarkit.data.tables import Table, listing, plain
from polarkit.errors import UserError
from polarkit.intervals import estimate_split, soft_intervals
from polarkit.metrics import Scores, class_shares, score_soft
from polarkit.probabilities import Probabilities
from polarkit.submissions import zip_path
from polarkit.tasks import Task


@dataclass(frozen=True)
class Gold:
    """One part's gold. A row that is all NaN needs no prediction, and may have one."""

    source: str
    ids: np.ndarray
    langs: np.ndarray
    hard: np.ndarray
    # A share for each of the part's classes.
    votes: np.ndarray


def own_task(names: Sequence[str], label_format: str | None, gold: str, pred: Path, columns: Columns) -> Task:
    """The task that --labels describes, with the classes that only the predictions have."""
    predicted = [table for _, table in answer_tables(pred, columns)]
    task = infer_task(names, [*read_tables(gold, columns, names), *predicted], label_format)
    if task.column is None:
        return task
    labels = {plain(label): label for label in task.labels}
    for name in (name for table in predicted for name in table.header if name.startswith("prob_")):
        labels.setdefault(plain(name.removeprefix("prob_")), name.removeprefix("prob_"))
    return replace(task, labels=in_order(labels.values()))


def grade(task: Task, gold_source: str, pred: Path, columns: Columns) -> Scores:
    """The scores of each part that has gold, as in one split of metrics.json."""
    golds = _read_gold(task, gold_source, columns)
    # predict.py turns --output x.zip into a zip for each part, so --pred x.zip means those.
    beside = {part: zip_path(pred, task, part) for part in golds}
    paths = beside if not pred.exists() and any(map(Path.exists, beside.values())) else dict.fromkeys(golds, pred)
    tables = {path: answer_tables(path, columns) for path in dict.fromkeys(paths.values())}
    wanted = {UNKNOWN_LANGUAGE, *map(normalise, columns.languages or ())}
    scores = {}
    for part, gold in golds.items():
        own = [t for t in tables_of(part, tables[paths[part]]) if not columns.languages or t.language in wanted]
        answers = [found for table in own for found in read_answers(part, table, columns)]
        if not answers:
            raise UserError(
                f"{paths[part]} has no predictions for {part.name}, whose labels are: {listing(part.labels)}. "
                + (f"Its columns are: {listing(own[0].header)}. " if own else "")
                + ("Add them, or name one subtask with --task." if task.subtasks else "Check --task or --labels.")
            )
        scores[part.name] = _score_part(part, gold, answers, paths[part])
    return scores


def _read_gold(task: Task, source: str, columns: Columns) -> dict[Task, Gold]:
    if task.campaign == "detests":
        tables = list(read_tables(source, replace(columns, languages=None), label_names(task)))
        if tables and in_organisers_form(task, tables[0]):
            return {task: _organisers_gold(task, source, tables, columns)}
    # Rows outside --languages stay, without gold, so that their predictions are not taken for strays.
    posts = read_posts(source, task, replace(columns, languages=None), need_text=False)
    outside = np.ones(len(posts), bool)
    outside[in_languages(posts, columns)] = False
    if outside.all():
        raise no_rows(source, columns)
    _check_gold(task, source, posts)
    hard = np.where(outside[:, None], np.nan, posts.gold)
    votes = np.where(outside[:, None], np.nan, posts.gold * np.nan if posts.soft is None else posts.soft)
    golds = {}
    for part in task.parts:
        own = task.columns(part.labels)
        if not np.isnan(hard[:, own]).all():
            golds[part] = Gold(source, posts.ids, posts.langs, hard[:, own], class_shares(part, votes[:, own]))
    if not golds:
        raise UserError(f"{source} has no values in {listing(label_names(task))}. Give --gold a labelled split.")
    return golds


def _check_gold(task: Task, source: str, posts: Posts) -> None:
    for part in task.parts:
        empty = [label for label in part.labels if np.isnan(posts.gold[:, task.labels.index(label)]).all()]
        if 0 < len(empty) < len(part.labels):
            raise UserError(f"{source} has no values in {listing(empty)}. Add them, or check --task and --labels.")
    if task.campaign == "polar" and len(cells := np.argwhere(posts.column("soft") % 1 > 0)):
        row, column = cells[0]
        raise UserError(f"{source}, id {posts.ids[row]!r}, column {task.labels[column]!r}: gold must be 0 or 1.")


def _organisers_gold(task: Task, source: str, tables: list[Table], columns: Columns) -> Gold:
    answers = [found for table in tables for found in read_answers(task, table, columns)]
    ids = np.array(list(dict.fromkeys(id_ for found in answers for id_ in found.ids)), object)
    hard, votes = (_joined(task, source, ids, answers, soft) for soft in (False, True))
    return Gold(source, ids, np.full(len(ids), UNKNOWN_LANGUAGE, object), hard, votes)


def _joined(part: Task, source: str, ids: np.ndarray, answers: list[Answers], soft: bool) -> np.ndarray:
    """One track's values in the order of `ids`, and NaN where there are none."""
    rows = {id_: row for row, id_ in enumerate(ids)}
    values = np.full((len(ids), len(part.classes if soft else part.labels)), np.nan)
    seen: dict[str, tuple[Table, int]] = {}
    for found in (found for found in answers if found.soft == soft):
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


def _complete(part: Task, gold: Gold, answers: list[Answers], pred: Path, soft: bool) -> np.ndarray:
    """One track's predictions, with a value wherever gold has one."""
    values = _joined(part, gold.source, gold.ids, answers, soft)
    lacking = np.isnan(values) & ~np.isnan(gold.votes if soft else gold.hard)
    if not len(rows := np.flatnonzero(lacking.any(axis=1))):
        return values
    id_ = gold.ids[rows[0]]
    for found in answers:
        if found.soft == soft and id_ in found.ids:
            label = part.labels[lacking[rows[0]].argmax()]
            raise UserError(f"{found.table.place(found.ids.index(id_))}: no value for {label!r}. Fill it in.")
    absent = sorted(set(gold.langs[rows]) - set(gold.langs[~np.isnan(values).all(axis=1)]) - {UNKNOWN_LANGUAGE})
    raise UserError(
        f"{pred} is missing {len(rows):,} of the ids in {gold.source} for {part.name}, such as {id_!r}. "
        "Every gold row needs a prediction."
        + (f" It has none in {listing(absent)}: to score some languages, name them with --languages." if absent else "")
    )


def _score_part(part: Task, gold: Gold, answers: list[Answers], pred: Path) -> dict[str, Any]:
    """The hard score, the soft one, or the hard one with the soft one inside it: whichever both files allow."""
    tracks = {found.soft for found in answers}
    soft = None
    if True in tracks and not np.isnan(gold.votes).all():
        shares = _complete(part, gold, answers, pred, soft=True)
        soft = score_soft(part, gold.votes, shares, gold.langs)
        if soft:
            soft |= soft_intervals(part, gold.votes, shares, gold.langs)
    if False in tracks and not np.isnan(gold.hard).all():
        decided = _complete(part, gold, answers, pred, soft=False)
        split = Probabilities(part.labels, gold.ids, gold.langs, decided, gold.hard, pred=decided == 1)
        return estimate_split(part, split)[part.name] | ({"soft": soft} if soft else {})
    if soft is None:
        ours, other = ("soft", "hard") if True in tracks else ("hard", "soft")
        raise UserError(f"{pred} holds {ours} values, but {gold.source} only {other} ones. Give --gold {ours} gold.")
    return soft
