"""errors.html: the most confident errors, with their text. It is for this machine only, and is never pushed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polarkit.data.posts import Posts, language_rows
from polarkit.data.probabilities import Probabilities
from polarkit.errors import UserError
from polarkit.evaluation.metrics import decisions_of
from polarkit.reports.rendering import write_page
from polarkit.tasks import Task

SHOWN_OVERALL = 20
SHOWN_IN_GROUP = 15
SHOWN_CHARACTERS = 1500


@dataclass(frozen=True)
class Mistake:
    """A row with a wrong decision."""

    id: str
    lang: str
    text: str
    before: str
    after: str
    # (label, probability) for each label that was predicted wrongly, and for each that was missed.
    false_alarms: list[tuple[str, float]]
    misses: list[tuple[str, float]]
    gold: list[str]


@dataclass(frozen=True)
class Group:
    """The worst of the mistakes in one label or one language, and how many there are in all."""

    name: str
    total: int
    worst: list[Mistake]


def write_mistakes(path: Path, task: Task, split: Probabilities, posts: Posts) -> None:
    """`posts` gives the texts, and is joined to `split` by id."""
    place = {id_: row for row, id_ in enumerate(posts.ids)}
    if absent := [id_ for id_ in split.ids if id_ not in place]:
        raise UserError(f"The data has no text for id {absent[0]!r}. Pass the data that these rows were scored on.")
    decisions = decisions_of(task, split)
    false_alarms, misses = decisions & (split.gold < 0.5), ~decisions & (split.gold >= 0.5)
    # The probability that was given to the wrong answer, and -1 where there is no error.
    confidence = np.where(false_alarms | misses, np.abs(split.gold - split.prob), -1)
    by_row = confidence.max(axis=1)
    pieces = [posts.column(name) for name in ("texts", "before", "after")]

    def mistake(row: int) -> Mistake:
        def labels(mask: np.ndarray) -> list[tuple[str, float]]:
            return [(split.labels[column], float(split.prob[row, column])) for column in np.flatnonzero(mask)]

        text, before, after = (_shortened(piece[place[split.ids[row]]]) for piece in pieces)
        gold = [label for label, _ in labels(split.gold[row] >= 0.5)]
        wrong = labels(false_alarms[row]), labels(misses[row])
        return Mistake(split.ids[row], split.langs[row], text, before, after, *wrong, gold)

    def group(name: str, rows: np.ndarray, rank: np.ndarray, limit: int = SHOWN_IN_GROUP) -> Group:
        rows = rows[rank[rows] >= 0]
        return Group(name, len(rows), [mistake(row) for row in rows[np.argsort(-rank[rows], kind="stable")[:limit]]])

    by_label = [
        group(f"{label}: {kind}", np.flatnonzero(wrong[:, column]), confidence[:, column])
        for column, label in enumerate(split.labels)
        for kind, wrong in (("wrongly predicted", false_alarms), ("missed", misses))
    ]
    write_page(
        path,
        "errors.html",
        title="The most confident errors",
        task=task,
        rows=int((~np.isnan(split.gold)).any(axis=1).sum()),
        overall=group("", np.arange(len(split)), by_row, SHOWN_OVERALL),
        by_label=by_label,
        by_language=[group(lang, rows, by_row) for lang, rows in language_rows(split.langs).items()],
    )


def _shortened(text: str) -> str:
    hidden = len(text) - SHOWN_CHARACTERS
    return f"{text[:SHOWN_CHARACTERS]} … [{hidden:,} more characters]" if hidden > 0 else text
