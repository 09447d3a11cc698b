"""The official scores. Training, ensembling, reports, score.py and the `evaluate` metric all get them here."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from polarkit.data.posts import language_rows
from polarkit.data.probabilities import Probabilities
from polarkit.evaluation.icm import cross_entropy, icm, icm_soft
from polarkit.tasks import Task

Scores = dict[str, dict[str, Any]]
# Resampling works on this many rows at a time, so that its memory does not grow with the split.
RESAMPLED_ROWS = 2048


class Counts(NamedTuple):
    """For each label (the last axis), over the rows whose gold is known. Every hard score follows from these."""

    hits: np.ndarray
    predicted: np.ndarray
    positives: np.ndarray
    known: np.ndarray

    def take(self, labels: list[int]) -> "Counts":
        return Counts(*(count[..., labels] for count in self))

    def pooled(self) -> "Counts":
        return Counts(*(count.sum(axis=0, keepdims=True) for count in self))

    def with_negative_class(self) -> "Counts":
        """A binary label's counts, as those of two exclusive classes."""
        hits, predicted, positives, known = self
        negative = (known - predicted - positives + hits, known - predicted, known - positives, known)
        return Counts(*(np.concatenate(pair, axis=-1) for pair in zip(negative, self, strict=True)))

    def share_of(self, total: np.ndarray) -> np.ndarray:
        """Hits over a total: 0 where that is undefined, as officially, and NaN where there is no gold."""
        return np.where(self.known > 0, self.hits / np.where(total > 0, total, 1), np.nan)

    @property
    def f1(self) -> np.ndarray:
        return self.share_of((self.predicted + self.positives) / 2)

    @property
    def precision(self) -> np.ndarray:
        return self.share_of(self.predicted)

    @property
    def recall(self) -> np.ndarray:
        return self.share_of(self.positives)


def mean_of_known(values: np.ndarray, axis: int) -> np.ndarray:
    """np.nanmean, without its warning for a slice that is all NaN."""
    known = (~np.isnan(values)).sum(axis=axis)
    return np.nansum(values, axis=axis) / np.where(known > 0, known, np.nan)


def decisions_of(task: Task, split: Probabilities) -> np.ndarray:
    return task.decide(split.prob) if split.pred is None else split.pred.astype(bool)


def count_by_language(gold: np.ndarray, decisions: np.ndarray, languages: Collection[np.ndarray]) -> Counts:
    """Counts shaped (languages, labels), given the rows of each language."""
    known, positives = ~np.isnan(gold), gold >= 0.5
    marks = (positives & decisions, known & decisions, positives, known)
    return Counts(*(np.array([mark[rows].sum(axis=0) for rows in languages]) for mark in marks))


def metric_name(subtask: Task) -> str:
    if subtask.metric == "icm":
        return "ICM"
    return "F1" if subtask.metric == "macro_f1" and subtask.label_type == "binary" else "Macro-F1"


def score_counts(subtask: Task, counts: Counts) -> np.ndarray:
    """The subtask's metric for each set of counts, NaN for a set without gold."""
    if subtask.metric == "icm":
        return icm(counts.hits, counts.predicted, counts.positives)
    if subtask.metric == "two_class_f1":
        counts = counts.with_negative_class()
    elif subtask.label_type != "exclusive":
        return mean_of_known(counts.f1, axis=-1)
    # Like scikit-learn, average over the classes that occur in gold or in the predictions.
    return mean_of_known(np.where(counts.predicted + counts.positives > 0, counts.f1, np.nan), axis=-1)


def overall_score(subtask: Task, counts: Counts) -> np.ndarray:
    """The official score, from counts whose first axis is the language."""
    return mean_of_known(score_counts(subtask, counts.pooled() if subtask.rules.pools_languages else counts), axis=0)


def class_shares(subtask: Task, values: np.ndarray) -> np.ndarray:
    """Probabilities or votes in float64, a column for each of `subtask.classes`."""
    values = values.astype(np.float64)
    return np.hstack([1 - values, values]) if subtask.label_type == "binary" else values


def soft_by_row(subtask: Task, votes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return (icm_soft if subtask.metric == "icm" else cross_entropy)(votes, shares)


def score_soft(subtask: Task, votes: np.ndarray, shares: np.ndarray, langs: np.ndarray) -> dict[str, Any] | None:
    """DETESTS-Dis's soft track, from two matrices of class shares. None where no row has votes."""
    name = "ICM-Soft" if subtask.metric == "icm" else "cross-entropy"

    def measure(votes: np.ndarray, shares: np.ndarray) -> float:
        return float(soft_by_row(subtask, votes, shares).mean())

    known = ~np.isnan(votes).any(axis=1)
    if not known.any():
        return None
    votes, shares = votes[known], shares[known]
    by_language = {lang: measure(votes[rows], shares[rows]) for lang, rows in language_rows(langs[known]).items()}
    return {"score": measure(votes, shares), "by_language": by_language, "metric": name, "rows": len(votes)}


def score_split(task: Task, split: Probabilities) -> Scores:
    """Each subtask's ungated scores. Unknown gold is left out, and so is a subtask without gold or probabilities."""
    if not len(split):
        return {}
    languages = language_rows(split.langs)
    all_counts = count_by_language(split.gold, decisions_of(task, split), languages.values())
    scores = score_subtasks(task, list(languages), all_counts.take([split.labels.index(name) for name in task.labels]))
    for subtask in (subtask for subtask in task.subtasks if subtask.name in scores):
        columns = [split.labels.index(label) for label in subtask.labels]
        prob = split.prob[:, columns]
        if np.isnan(prob).all(axis=0).any():
            del scores[subtask.name]
            continue
        scores[subtask.name]["rows"] = int((~np.isnan(split.gold[:, columns])).any(axis=1).sum())
        if subtask.rules.has_soft_track and split.soft is not None:
            soft = score_soft(
                subtask, class_shares(subtask, split.soft[:, columns]), class_shares(subtask, prob), split.langs
            )
            scores[subtask.name].update({"soft": soft} if soft else {})
    return scores


def score_subtasks(task: Task, langs: Sequence[str], all_counts: Counts) -> Scores:
    """The hard scores of each subtask that has gold, from counts shaped (languages, labels)."""
    by_subtask = {subtask: all_counts.take(task.columns(subtask.labels)) for subtask in task.subtasks}
    return {
        subtask.name: {
            "score": float(overall_score(subtask, counts)),
            "by_language": _named(langs, score_counts(subtask, counts)),
            "f1_by_label": _named(
                subtask.labels, mean_of_known((counts.pooled() if subtask.rules.pools_languages else counts).f1, 0)
            ),
            "metric": metric_name(subtask),
        }
        for subtask, counts in by_subtask.items()
        if counts.known.any()
    }


def _named(names: Sequence[str], values: np.ndarray) -> dict[str, float]:
    return {name: float(value) for name, value in zip(names, values, strict=True) if not np.isnan(value)}


def headline(scores: Scores) -> float:
    """The mean over subtasks, or NaN where there is none."""
    return float(mean_of_known(np.array([subtask["score"] for subtask in scores.values()]), axis=0))


def summary(task: Task, scores: Scores) -> dict[str, Any]:
    """One {"score", "by_language"} for a task. A joint task gives the means over its subtasks, then each subtask."""
    if not task.is_joint:
        return scores[task.name]
    tables = [subtask["by_language"] for subtask in scores.values()]
    langs = sorted({lang for table in tables for lang in table})
    by_language = {lang: float(np.mean([table[lang] for table in tables if lang in table])) for lang in langs}
    return {"score": headline(scores), "by_language": by_language, **scores}


def bootstrap_scores(
    task: Task, split: Probabilities, decisions: list[np.ndarray], rounds: int, seed: int
) -> np.ndarray:
    """Scores shaped (decisions, rounds, subtasks), NaN for a subtask without gold.

    All decisions meet the same resamples, so differences are paired. A mean over languages resamples within each.
    """
    if not len(split):
        return np.full((len(decisions), rounds, len(task.subtasks)), np.nan)
    random = np.random.default_rng(seed)
    known, positives = ~np.isnan(split.gold), split.gold >= 0.5
    chosen = np.stack(decisions, axis=1).astype(bool)
    shared = np.stack([positives, known], axis=1)
    marks = np.concatenate([chosen & positives[:, None], chosen & known[:, None], shared], axis=1)
    columns = [[split.labels.index(label) for label in subtask.labels] for subtask in task.subtasks]
    n = len(decisions)
    scores = []
    for rows in [np.arange(len(split))] if task.rules.pools_languages else language_rows(split.langs).values():
        sums = _resampled_sums(marks[rows], rounds, random).swapaxes(0, 1)
        counts = Counts(*np.broadcast_arrays(*np.split(sums, [n, 2 * n, 2 * n + 1])))
        scores.append(
            [score_counts(subtask, counts.take(own)) for subtask, own in zip(task.subtasks, columns, strict=True)]
        )
    return np.moveaxis(mean_of_known(np.array(scores), axis=0), 0, -1)


def _resampled_sums(marks: np.ndarray, rounds: int, random: np.random.Generator) -> np.ndarray:
    """Sum `marks` over each of `rounds` resamples of its rows, as a product with how often each row was drawn."""
    blocks = np.array_split(marks.reshape(len(marks), -1), -(-len(marks) // RESAMPLED_ROWS))
    draws = random.multinomial(len(marks), [len(block) / len(marks) for block in blocks], size=rounds)
    sums = np.zeros((rounds, marks[0].size))
    for block, drawn in zip(blocks, draws.T, strict=True):
        cells = np.repeat(np.arange(rounds) * len(block), drawn) + random.integers(len(block), size=drawn.sum())
        weights = np.bincount(cells, minlength=rounds * len(block)).reshape(rounds, -1)
        sums += weights.astype(np.float32) @ block.astype(np.float32)
    return sums.reshape(rounds, *marks.shape[1:])
