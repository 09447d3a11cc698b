"""errors.html: the most confident errors, with their text. It is for this machine only, and is never pushed."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polarkit.data.posts import Posts, language_rows
from polarkit.data.probabilities import SPLITS, Probabilities
from polarkit.data.sources import label_names
from polarkit.data.tables import canonical
from polarkit.evaluation.doubt import most_doubtful_first
from polarkit.reports.label_columns import VOTES_SUFFIX
from polarkit.reports.label_errors import write_label_errors
from polarkit.reports.ranking import Ranking, rank_rows
from polarkit.reports.rendering import write_page
from polarkit.storage.output_folder import ERRORS_PAGE, ERRORS_TABLE
from polarkit.tasks import Task

SHOWN_OVERALL = 20
SHOWN_IN_GROUP = 15
SHOWN_CHARACTERS = 1500


@dataclass(frozen=True)
class Mistake:
    """A row with a wrong decision."""

    id: str
    lang: str
    split: str
    text: str
    before: str
    after: str
    # (label, probability) for each label that was predicted wrongly, and for each that was missed.
    false_alarms: list[tuple[str, float]]
    misses: list[tuple[str, float]]
    # The label that gave the row its rank, if that was decided rightly. A rare one can be, at a low probability.
    doubted: list[tuple[str, float]]
    gold: list[str]


@dataclass(frozen=True)
class Group:
    """The worst of the mistakes in one label or one language, and how many there are in all."""

    name: str
    total: int
    worst: list[Mistake]


def write_errors(
    folder: Path, task: Task, posts: Mapping[str, Posts], scored: Mapping[str, Probabilities], group_column: str | None
) -> None:
    """The page and the table that it points to, from one ranking. `posts` and `scored` are by split."""
    ranking = rank_rows(task, posts, scored)
    # Threads that were found from references are groups too, though no column named them.
    named = group_column if group_column and canonical(group_column) != "none" else "thread"
    group_column = None if ranking.posts.groups is None else named
    write_label_errors(folder / ERRORS_TABLE, ranking, group_column)
    write_mistakes(folder / ERRORS_PAGE, ranking, group_column)


def write_mistakes(path: Path, ranking: Ranking, group_column: str | None = None) -> None:
    task, posts, disputed = ranking.task, ranking.posts, ranking.disputed
    false_alarms, misses = disputed & (posts.gold == 0), disputed & (posts.gold == 1)
    is_wrong = (false_alarms | misses).any(axis=1)
    pieces = [posts.column(name) for name in ("texts", "before", "after")]

    def mistake(row: int) -> Mistake:
        def labels(mask: np.ndarray) -> list[tuple[str, float]]:
            return [(task.labels[column], float(ranking.prob[row, column])) for column in np.flatnonzero(mask)]

        text, before, after = (_shortened(piece[row]) for piece in pieces)
        gold = [label for label, _ in labels(posts.gold[row] == 1)]
        doubted = (ranking.label_doubt[row] == ranking.doubt[row]) & ~disputed[row]
        shown = labels(false_alarms[row]), labels(misses[row]), labels(doubted)
        return Mistake(posts.ids[row], posts.langs[row], ranking.splits[row], text, before, after, *shown, gold)

    def group(name: str, rows: np.ndarray, doubt: np.ndarray, limit: int = SHOWN_IN_GROUP) -> Group:
        rows = rows[is_wrong[rows]]
        return Group(name, len(rows), [mistake(row) for row in rows[most_doubtful_first(doubt[rows])[:limit]]])

    by_label = [
        group(f"{label}: {kind}", np.flatnonzero(wrong[:, column]), ranking.label_doubt[:, column])
        for column, label in enumerate(task.labels)
        for kind, wrong in (("wrongly predicted", false_alarms), ("missed", misses))
    ]
    is_ranked = ~np.isnan(ranking.doubt)
    flags = ["--task", task.name] if task.shared_task else ["--labels", ",".join(label_names(task))]
    flags += ["--group_column", group_column] if group_column else []
    write_page(
        path,
        "errors.html",
        title="The most confident errors",
        task=task,
        table=ERRORS_TABLE,
        flags=shlex.join(flags),
        rows=int(is_ranked.sum()),
        ranked_splits=[name for name in SPLITS if (ranking.splits[is_ranked] == name).any()],
        not_held_out=int(np.isnan(ranking.prob).all(axis=1).sum()),
        has_context=posts.before is not None,
        has_votes=posts.soft is not None,
        votes_suffix=VOTES_SUFFIX,
        overall=group("", np.arange(len(posts)), ranking.doubt, SHOWN_OVERALL),
        by_label=by_label,
        by_language=[group(lang, rows, ranking.doubt) for lang, rows in language_rows(posts.langs).items()],
    )


def _shortened(text: str) -> str:
    hidden = len(text) - SHOWN_CHARACTERS
    return f"{text[:SHOWN_CHARACTERS]} … [{hidden:,} more characters]" if hidden > 0 else text
