"""The labelled rows of all splits, each with its text and with how much a model doubts its labels."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from polarkit.data.posts import Posts, concatenate, given_labels
from polarkit.data.probabilities import Probabilities
from polarkit.errors import UserError
from polarkit.evaluation.doubt import label_doubt, most_doubtful_first, row_doubt
from polarkit.evaluation.metrics import decisions_of
from polarkit.tasks import Task


@dataclass(frozen=True)
class Ranking:
    """Parallel arrays, the most doubtful row first. Rows that no model held out come last, with NaN for a doubt."""

    task: Task
    posts: Posts
    splits: np.ndarray
    doubt: np.ndarray
    # These are shaped (rows, labels).
    prob: np.ndarray
    label_doubt: np.ndarray
    decisions: np.ndarray

    @property
    def disputed(self) -> np.ndarray:
        """The ranked cells in which the decision is not the gold label. Tied classes have none, and so are disputed."""
        return ~np.isnan(self.label_doubt) & (self.decisions != self.posts.gold)


def rank_rows(task: Task, posts: Mapping[str, Posts], scored: Mapping[str, Probabilities]) -> Ranking:
    """Both are by split, and are joined by id within it. `posts` gives the texts and the labels."""
    whole = concatenate(list(posts.values()))
    splits = np.repeat(np.array(list(posts), object), [len(own) for own in posts.values()])
    prob, decisions = np.full(whole.gold.shape, np.nan, np.float32), np.zeros(whole.gold.shape, bool)
    for name in posts.keys() & scored.keys():
        rows = np.flatnonzero(splits == name)[places(scored[name].ids, posts[name])]
        prob[rows], decisions[rows] = scored[name].prob, decisions_of(task, scored[name])
    given = given_labels(whole.gold, whole.soft)
    by_label = label_doubt(task, given, prob, whole.langs)
    doubt = row_doubt(by_label)
    order = most_doubtful_first(doubt)
    order = order[~np.isnan(given).all(axis=1)[order]]
    return Ranking(task, whole.take(order), *(own[order] for own in (splits, doubt, prob, by_label, decisions)))


def places(ids: np.ndarray, posts: Posts) -> np.ndarray:
    """The row of `posts` that has each id."""
    place = {id_: row for row, id_ in enumerate(posts.ids)}
    if absent := [id_ for id_ in ids if id_ not in place]:
        raise UserError(f"The data has no text for id {absent[0]!r}. Pass the data that these rows were scored on.")
    return np.fromiter(map(place.__getitem__, ids), np.intp, len(ids))
